"""A step's figures, added up over its passes and ranks."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from looptrain.batching.collators import Batch
from looptrain.batching.step import Step
from looptrain.evaluation.held_out_loss import loss_metrics, tally
from looptrain.model.policy import CrossEntropy
from looptrain.runtime.memory import memory_in_use
from looptrain.training.run import Run


@dataclass(frozen=True)
class Totals:
    """The same on every rank, so that all decide alike."""

    step: Step
    losses: dict[str, float | None]
    grad_norm: float
    computed_tokens: int
    passes: int
    seconds: float  # of the slowest rank

    @property
    def loss_is_finite(self) -> bool:
        return self.losses["train/loss"] is not None

    @property
    def is_finite(self) -> bool:
        return self.loss_is_finite and math.isfinite(self.grad_norm)

    def line(self, rate: float, seconds: float, device: torch.device) -> dict[str, Any]:
        current, peak = memory_in_use(device)
        return {
            "step": self.step.number,
            "epoch": self.step.epoch,
            **(self.losses if self.is_finite else dict.fromkeys(self.losses) | {"train/skipped": 1}),
            "train/lr": rate,
            "train/grad_norm": self.grad_norm if self.is_finite else None,
            "train/tokens": self.step.tokens,
            "train/computed_tokens": self.computed_tokens,
            "train/targets": self.step.targets,
            "train/passes": self.passes,
            "train/tokens_per_second": self.step.tokens / seconds,
            "memory/current_gb": current / 1e9,
            "memory/peak_gb": peak / 1e9,
        }


def add_up(
    run: Run, step: Step, passes: Sequence[tuple[Batch, CrossEntropy]], grad_norm: float, started: float
) -> Totals:
    """A collective."""
    own = [each for batch, result in passes for each in tally(batch, result)]
    computed = sum(batch.size for batch, _ in passes if batch.examples)
    gathered = run.processes.all_gather((own, computed, time.perf_counter() - started))
    tallies, tokens, seconds = zip(*gathered, strict=True)
    losses = loss_metrics("train", [each for of_rank in tallies for each in of_rank], run.data.sources)
    return Totals(step, losses, grad_norm, sum(tokens), len(passes), max(seconds))
