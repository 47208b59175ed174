"""The interface between the loop and a training method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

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

    def detach(self) -> "Loss":
        metrics = {name: values.detach() for name, values in self.metrics.items()}
        return replace(self, total=self.total.detach(), metrics=metrics)


class Method(Protocol):
    """Defines the loss, for training and evaluation. Under FSDP, all ranks must call the policy alike."""

    def prepare(self, step: Step, policy: Policy) -> Step:
        """Group the step's examples, set its denominator, and attach any numbers that `loss` needs.

        It runs once a step, on every rank and without gradients. All ranks must return the same step.
        """

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        """The loss of one micro-batch. It is called again if memory runs out or fp16 overflows."""

    def derived_metrics(self, loss: float | None) -> dict[str, float | None]:
        """Further metrics that follow from the mean loss, which is None where it is not finite."""
        return {}
