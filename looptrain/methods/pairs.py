"""What the methods on pairs share. Each of them adds only its formula."""

from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from looptrain.batching.collators import Batch, to_device
from looptrain.batching.plan import Group, Step, by_rows
from looptrain.methods.context import Context, Rows
from looptrain.methods.method import Loss, Method
from looptrain.methods.reference import Reference
from looptrain.model.policy import Policy

RANKED_RIGHTLY = "ranked_rightly"
# Margins within these bands, in nats, are ties: an update too small to change any answer still has a sign.
TIE, _TIE_A_TOKEN = 0.05, 0.005
_ROUNDING = 1e-6


class Answers(NamedTuple):
    """One side of each pair in a batch."""

    log_prob: Tensor  # summed over the answer
    tokens: Tensor
    reference: Tensor  # the reference model's `log_prob`

    @property
    def log_ratio(self) -> Tensor:
        return self.log_prob - self.reference

    @property
    def mean_log_prob(self) -> Tensor:
        return self.log_prob / self.tokens


class PairMethod(Method):
    """The loss is a mean over the step's pairs. A pair is one group, so its prompt is computed once."""

    figure = RANKED_RIGHTLY
    uses_reference = False

    def __init__(self, context: Context) -> None:
        self.settings, self._reference = context.config.method, Reference(context)
        self.beta = self.settings.beta or 0.0

    @abstractmethod
    def reward(self, answers: Answers) -> Tensor:
        """How much the model likes each answer, in the method's own terms."""

    @abstractmethod
    def pair_loss(self, chosen: Answers, rejected: Answers, batch: Batch) -> Tensor:
        """Each pair's loss."""

    def begin(self, policy: Policy) -> None:
        if self.uses_reference:
            self._reference.fill(policy, _pairs)

    def prepare(self, step: Step, policy: Policy) -> Step:
        pairs = by_rows(step.examples)
        return replace(step, groups=pairs, denominator=len(pairs))

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        chosen, rejected = self._sides(batch, batch.sum_by_example(policy.log_probs(batch)))
        losses, margins = self.pair_loss(chosen, rejected, batch), self.reward(chosen) - self.reward(rejected)
        band = self.beta * (TIE if self.uses_reference else _TIE_A_TOKEN)
        metrics = {
            "loss": losses,
            RANKED_RIGHTLY: is_ahead(margins, band),
            "rewards/accuracies": (margins > _ROUNDING).float(),
            "rewards/margins": margins,
            "rewards/chosen": self.reward(chosen),
            "rewards/rejected": self.reward(rejected),
            "logps/chosen": chosen.log_prob,
            "logps/rejected": rejected.log_prob,
        }
        return Loss(losses.sum(), metrics)

    def _sides(self, batch: Batch, log_probs: Tensor) -> tuple[Answers, Answers]:
        """A side is usually one example. A template that rewrites earlier turns makes it several."""
        known = [
            (each.targets, self._reference[each] if self.uses_reference else 0) for each in batch.examples
        ]
        places = [2 * at + (each.side == "rejected") for at, pair in enumerate(batch.groups) for each in pair]
        values = torch.cat([log_probs[:, None], like(log_probs, known)], 1)
        sums = values.new_zeros(2 * len(batch.groups), 3)
        sums = sums.index_add(0, to_device(torch.tensor(places), values.device), values)
        return Answers(*sums[0::2].T), Answers(*sums[1::2].T)


def is_ahead(margins: Tensor, band: float) -> Tensor:
    """1 for a margin above the band, and a half for one within it. So an untrained model starts at chance."""
    return (1 + margins.detach().sign() * (margins.abs() > band)) / 2


def like(tensor: Tensor, values: object) -> Tensor:
    """Numbers from the host, with this tensor's type and device."""
    return to_device(torch.tensor(values, dtype=tensor.dtype), tensor.device)


def _pairs(rows: Rows) -> list[Group]:
    return [rows.split.examples(index) for index in rows.indices]
