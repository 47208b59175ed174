"""Supervised fine-tuning: the mean cross-entropy over all of a step's target tokens."""

import math
from dataclasses import replace

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Step
from looptrain.methods.method import Loss, Method
from looptrain.model.policy import Policy


class SupervisedTuning(Method):
    def prepare(self, step: Step, policy: Policy) -> Step:
        # Dividing by the step's number of targets weights each token equally, whatever its micro-batch.
        return replace(step, denominator=step.targets)

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        result = policy.cross_entropy(batch)
        metrics = {"loss": batch.sum_by_example(result.losses)}
        if result.correct is not None:
            metrics["token_accuracy"] = batch.sum_by_example(result.correct)
        return Loss(result.total, metrics, counts=[example.targets for example in batch.examples])

    def derived_metrics(self, loss: float | None) -> dict[str, float | None]:
        return {"perplexity": perplexity(loss)}


def perplexity(loss: float | None) -> float | None:
    return None if loss is None else math.exp(min(loss, 700))  # a larger exponent would overflow
