"""A step's metrics, added up over its micro-batches and ranks."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Step
from looptrain.methods.loss import GroupMetrics, Loss, mean, metrics_by_group
from looptrain.methods.method import Method, logged_means
from looptrain.runtime.memory import memory_in_use
from looptrain.runtime.processes import Processes


@dataclass(frozen=True)
class StepMetrics:
    """A step's totals. All but `started` are equal on all ranks, so they skip or repeat a step together."""

    step: Step
    groups: list[GroupMetrics]
    grad_norm: float
    computed_tokens: int
    micro_batches: int  # how many each rank ran
    seconds: float  # how long the slowest rank took to compute the gradient
    started: float

    @property
    def loss_is_finite(self) -> bool:
        return mean(self.groups, "loss") is not None

    @property
    def is_finite(self) -> bool:
        return self.loss_is_finite and math.isfinite(self.grad_norm)

    def to_log(
        self, learning_rate: float, method: Method, sources: Sequence[str], device: torch.device
    ) -> dict[str, Any]:
        """The step's line of metrics.jsonl. Its speed counts the time up to this call."""
        means, (current, peak) = logged_means("train", self.groups, method, sources), memory_in_use(device)
        if means["train/loss"]:  # examples that the method left out of the step count with a loss of zero
            means["train/loss"] *= sum(group.count for group in self.groups) / self.step.denominator
        means |= {f"train/{name}": value for name, value in self.step.metrics.items()}
        return {
            "step": self.step.number,
            "epoch": self.step.epoch,
            **(means if self.is_finite else dict.fromkeys(means) | {"train/skipped": 1}),
            "train/lr": learning_rate,
            "train/grad_norm": self.grad_norm if self.is_finite else None,
            "train/tokens": self.step.tokens,
            "train/computed_tokens": self.computed_tokens,
            "train/targets": self.step.targets,
            "train/passes": self.micro_batches,
            "train/tokens_per_second": self.step.tokens / (time.perf_counter() - self.started),
            "memory/current_gb": current / 1e9,
            "memory/peak_gb": peak / 1e9,
        }


def gather_step_metrics(
    step: Step,
    batches: Sequence[Batch],
    losses: Sequence[Loss],
    grad_norm: float,
    started: float,
    processes: Processes,
) -> StepMetrics:
    """Combine every rank's results. Call it on every rank."""
    own = [group for each in map(metrics_by_group, batches, losses) for group in each]
    computed = sum(batch.size for batch in batches if not batch.is_filler)
    gathered = processes.all_gather((own, computed, time.perf_counter() - started))
    of_ranks, tokens, seconds = zip(*gathered, strict=True)
    groups = [group for of_rank in of_ranks for group in of_rank]
    return StepMetrics(step, groups, grad_norm, sum(tokens), len(batches), max(seconds), started)
