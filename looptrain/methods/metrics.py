"""Averaging a method's metrics, with the same result for any ranks and micro-batches."""

import math
from collections.abc import Sequence

from looptrain.batching.collators import Batch
from looptrain.methods.method import GroupMetrics, Loss, Method


def metrics_by_group(batch: Batch, loss: Loss) -> list[GroupMetrics]:
    """Copy a loss's metrics to the host, which waits for the device. A filler batch has none."""
    if batch.is_filler:
        return []
    columns, counts = {name: values.tolist() for name, values in loss.metrics.items()}, loss.counts
    return [
        GroupMetrics(
            group[0].source,
            group[0].row,
            counts[at] if counts else 1,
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
    return math.fsum(sums) / max(count, 1) if all(map(math.isfinite, sums)) else None


def logged_means(
    prefix: str, groups: Sequence[GroupMetrics], method: Method, sources: Sequence[str]
) -> dict[str, float | None]:
    """Every metric under its logged name, such as `train/loss`. A mixture also gets each source's loss."""
    means = {"loss": mean(groups, "loss")}
    means |= method.derived_metrics(means["loss"])
    for index in sorted({group.source for group in groups}) if len(sources) > 1 else ():
        means[f"loss/{sources[index]}"] = mean([group for group in groups if group.source == index], "loss")
    means |= {
        name: mean(groups, name) for name in dict.fromkeys(name for group in groups for name in group.sums)
    }
    return {f"{prefix}/{name}": value for name, value in means.items()}
