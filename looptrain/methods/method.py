"""The interface between the loop and a training method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.batching.step import Step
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
