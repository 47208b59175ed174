"""Averaging a method's metrics, with the same result for any ranks and micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from looptrain.batching.collators import Batch
from looptrain.methods.method import Loss, Method


@dataclass(frozen=True)
class GroupMetrics:
    """One group's sums as plain numbers, which can be sent between ranks."""

    source: int
    row: int
    count: int
    sums: dict[str, float]


def metrics_by_group(batch: Batch, loss: Loss) -> list[GroupMetrics]:
    """Copy a loss's metrics to the host, which waits for the device. A filler batch has none."""
    if batch.is_filler:
        return []
    columns = [values.tolist() for values in loss.metrics.values()]
    return [
        GroupMetrics(group[0].source, group[0].row, count, dict(zip(loss.metrics, sums, strict=True)))
        for group, count, *sums in zip(
            batch.groups, loss.counts or [1] * len(batch.groups), *columns, strict=True
        )
    ]


def mean(groups: Sequence[GroupMetrics], name: str) -> float | None:
    """A metric's mean, or None where it is NaN or infinite, which JSON cannot hold."""
    sums = [group.sums[name] for group in groups]
    return math.fsum(sums) / sum(group.count for group in groups) if all(map(math.isfinite, sums)) else None


def logged_means(
    prefix: str, groups: Sequence[GroupMetrics], method: Method, sources: Sequence[str]
) -> dict[str, float | None]:
    """Every metric under its logged name, such as `train/loss`. A mixture also gets each source's loss."""
    means = {"loss": mean(groups, "loss")}
    means |= method.derived_metrics(means["loss"])
    for index in sorted({group.source for group in groups}) if len(sources) > 1 else ():
        means[f"loss/{sources[index]}"] = mean([group for group in groups if group.source == index], "loss")
    means |= {name: mean(groups, name) for name in groups[0].sums}
    return {f"{prefix}/{name}": value for name, value in means.items()}
