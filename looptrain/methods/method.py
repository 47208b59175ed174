"""The interface between the loop and a training method."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Step
from looptrain.model.policy import Policy


@dataclass(frozen=True)
class Loss:
    """A method's result for one micro-batch. Everything in it is a sum, so that micro-batches add up."""

    total: Tensor  # the loop divides this by the step's denominator, and differentiates it
    metrics: dict[str, Tensor]  # one value for each group of the batch; "loss" must be among them
    # How many terms each group's metrics sum, such as its target tokens. None means 1 for each group.
    counts: Sequence[int] | None = None
    covered: Mapping[str, Sequence[bool]] = field(default_factory=dict)  # for a metric of only some groups

    def detach(self) -> "Loss":
        metrics = {name: values.detach() for name, values in self.metrics.items()}
        return replace(self, total=self.total.detach(), metrics=metrics)


@dataclass(frozen=True)
class GroupMetrics:
    """One group's sums as plain numbers, which can be sent between ranks."""

    source: int
    row: int
    count: int
    sums: dict[str, float]
    sample: dict[str, Any] | None = None  # the answer that was measured, where the method generated one


class Method(Protocol):
    """Defines the loss, for training and evaluation. Under FSDP, all ranks must call the policy alike."""

    figure: str = "token_accuracy"  # the held-out metric that stands beside the loss in a verdict

    def begin(self, policy: Policy) -> None:
        """Take what is needed from the model as the run began. It runs at every start, on every rank."""
        return None

    def prepare(self, step: Step, policy: Policy) -> Step:
        """Group the step's examples, set its denominator, and attach any numbers that `loss` needs.

        It runs once a step, on every rank and without gradients. All ranks must return the same step.
        """

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        """The loss of one micro-batch. It is called again if memory runs out or fp16 overflows."""

    def evaluate(self, step: Step, policy: Policy) -> list[GroupMetrics] | None:
        """The metrics of held-out rows, on every rank. None where `prepare` and `loss` give them."""
        return None

    def derived_metrics(self, loss: float | None) -> dict[str, float | None]:
        """Further metrics that follow from the mean loss, which is None where it is not finite."""
        return {}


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
