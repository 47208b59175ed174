"""Supervised fine-tuning: the mean cross-entropy over all of a step's target tokens."""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.config.schema import MethodConfig
from looptrain.methods.loss import Loss
from looptrain.methods.method import Method
from looptrain.methods.metric import LOSS, Metric
from looptrain.model.policy import Policy

TOKEN_ACCURACY = Metric("token_accuracy", "token accuracy", is_share=True, decides=False)


class SupervisedTuning(Method):
    Settings = MethodConfig  # type: ignore[assignment]
    metric = TOKEN_ACCURACY
    loss_metric = replace(LOSS, is_cross_entropy=True)

    def trial_loss(self, policy: Policy, batch: Batch) -> Tensor:
        return policy.cross_entropy(batch).total

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        total, losses, correct = policy.cross_entropy(batch)
        metrics = {} if correct is None else {TOKEN_ACCURACY.name: correct}
        return Loss.per_token(batch, losses, metrics, total=total)

    def derived_metrics(self, means: Mapping[str, float | None]) -> dict[str, float | None]:
        return {"perplexity": perplexity(means["loss"])}


def perplexity(loss: float | None) -> float | None:
    return None if loss is None else math.exp(min(loss, 700))  # a larger exponent would overflow
