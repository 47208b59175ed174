"""How a metric is judged and shown. It is public as `looptrain.Metric`.

This file needs no torch, since `looptrain report` reads a run's stored metrics with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Metric:
    """What a verdict needs to know about one of a method's metrics."""

    name: str  # its key in `Loss.metrics`
    label: str = ""  # its name in messages, if that differs from `name`
    higher_is_better: bool = True
    is_share: bool = False  # it lies between 0 and 1
    chance: float | None = None  # for an accuracy, what guessing scores; a lower loss must beat this too
    decides: bool = True  # False if it is only shown, and does not affect the verdict
    replaces_loss: bool = False  # it picks the best step, since the loss says nothing of quality
    is_cross_entropy: bool = False  # it is judged as a loss is, and its perplexity is shown

    def beats(self, evaluation: Mapping[str, Any], best: Mapping[str, Any] | None) -> bool:
        """Compare two evaluation lines of metrics.jsonl. A value that was not finite never wins."""
        value, sign = evaluation[f"eval/{self.name}"], 1 if self.higher_is_better else -1
        return value is not None and (best is None or sign * value > sign * best[f"eval/{self.name}"])


LOSS = Metric("loss", higher_is_better=False)
