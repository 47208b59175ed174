"""What a method returns for a micro-batch, and how its metrics are averaged over any layout."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from looptrain.batching.collators import Batch, to_device
from looptrain.batching.plan import Group
from looptrain.errors import InputError


@dataclass(frozen=True)
class Loss:
    """A method's result for one micro-batch. Everything in it is a sum, so that micro-batches add up.

    `per_token` and `per_group` build one, and apply the rows' weights.
    """

    total: Tensor  # the loop divides this by the step's denominator, and differentiates it
    metrics: dict[str, Tensor]  # one sum for each group of the batch; "loss" must be among them
    counts: Sequence[float]  # the total weight of the terms in each group's sums, such as its target tokens
    covered: Mapping[str, Sequence[bool]] = field(default_factory=dict)  # for a metric of only some groups

    @classmethod
    def per_token(
        cls, batch: Batch, losses: Tensor, metrics: Mapping[str, Tensor] = {}, *, total: Tensor | None = None
    ) -> "Loss":
        """Build it from a loss and metrics for each target token. `total` is their weighted sum, if known."""
        values = _checked({"loss": losses, **metrics}, len(batch.weights), "target token")
        if any(example.weights is not None for example in batch.examples):
            weights = to_device(batch.weights, losses.device)
            values = {name: weights * each for name, each in values.items()}
        sums = {
            name: sum_by_group(batch, batch.sum_by_example(each.detach())) for name, each in values.items()
        }
        counts = [sum(example.total_weight for example in group) for group in batch.groups]
        return cls(values["loss"].sum() if total is None else total, sums, counts)

    @classmethod
    def per_group(cls, batch: Batch, losses: Tensor, metrics: Mapping[str, Tensor] = {}) -> "Loss":
        """Build it from a loss and metrics for each group, such as a pair."""
        values = _checked({"loss": losses, **metrics}, len(batch.groups), "pair or group")
        counts = [weight_of(group) for group in batch.groups]
        if set(counts) != {1}:
            weights = like(losses, counts)
            values = {name: weights * each for name, each in values.items()}
        return cls(values["loss"].sum(), values, counts)

    def detach(self) -> "Loss":
        metrics = {name: values.detach() for name, values in self.metrics.items()}
        return replace(self, total=self.total.detach(), metrics=metrics)


@dataclass(frozen=True)
class GroupMetrics:
    """One group's sums as plain numbers, which can be sent between ranks."""

    source: int
    row: int
    count: float
    sums: dict[str, float]
    sample: dict[str, Any] | None = None  # the answer that was measured, where the method generated one


def weight_of(group: Group) -> float:
    """A group's weight in the loss: the mean weight of its targets."""
    return sum(example.total_weight for example in group) / sum(example.targets for example in group)


def like(tensor: Tensor, values: object) -> Tensor:
    """Make a tensor of these numbers, with the given tensor's dtype and device."""
    return to_device(torch.tensor(values, dtype=tensor.dtype), tensor.device)


def sum_by_group(batch: Batch, values: Tensor) -> Tensor:
    """Sum a value per example into a value per group."""
    if len(values) == len(batch.groups):
        return values
    owners = torch.tensor([at for at, group in enumerate(batch.groups) for _ in group])
    return values.new_zeros(len(batch.groups)).index_add(0, to_device(owners, values.device), values)


def metrics_by_group(batch: Batch, loss: Loss) -> list[GroupMetrics]:
    """Copy a loss's metrics to the host, which waits for the device. A filler batch has none."""
    if batch.is_filler:
        return []
    columns = {name: values.tolist() for name, values in loss.metrics.items()}
    return [
        GroupMetrics(
            group[0].source,
            group[0].row,
            loss.counts[at],
            {
                name: sums[at]
                for name, sums in columns.items()
                if name not in loss.covered or loss.covered[name][at]
            },
        )
        for at, group in enumerate(batch.groups)
    ]


def mean(groups: Sequence[GroupMetrics], name: str) -> float | None:
    """A metric's mean over the groups that have it. None for NaN or infinity, which JSON cannot hold."""
    sums = [group.sums[name] for group in groups if name in group.sums]
    count = sum(group.count for group in groups if name in group.sums)
    return math.fsum(sums) / (count or 1) if all(map(math.isfinite, sums)) else None


@torch.no_grad()
def refuse_mixing(losses_of: Callable[[Tensor], Tensor], unit: str, device: torch.device) -> None:
    """Refuse a function from log-probabilities to losses in which one token or pair affects another."""
    log_probs = -torch.linspace(0.1, 4, 8, device=device)
    whole = _checked({"loss": losses_of(log_probs)}, len(log_probs), unit)["loss"]
    in_parts = torch.cat([losses_of(part) for part in log_probs.split([3, 5])])
    if not torch.allclose(whole, in_parts, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise InputError(
            f"method.name: a {unit}'s loss depends on the other {unit}s in its micro-batch, so the update "
            f"would depend on the hardware. Use each {unit} alone. What needs the whole step belongs in the "
            "`prepare` of a looptrain.Method."
        )


def _checked(values: dict[str, Any], count: int, unit: str) -> dict[str, Tensor]:
    for name, each in values.items():
        if not isinstance(each, Tensor) or each.shape != (count,):
            found = f"has the shape {list(each.shape)}" if isinstance(each, Tensor) else f"is {each!r:.40}"
            raise InputError(
                f"method.name: its {name} {found}. Return a tensor with one value for each {unit} (here "
                f"{count}). Take no sum or mean: looptrain averages over the whole step."
            )
    return values
