"""What the preference methods share. A method on pairs subclasses `PairMethod` and adds its loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import PositiveFloat
from torch import Tensor

from looptrain.batching.collators import Batch, to_device
from looptrain.batching.plan import Step, by_rows
from looptrain.config.schema import RowKind
from looptrain.data.store.split import Split
from looptrain.errors import InputError
from looptrain.methods.loss import Loss, like, refuse_mixing, weight_of
from looptrain.methods.method import Method
from looptrain.methods.metric import Metric
from looptrain.methods.reference import NO_REFERENCE
from looptrain.model.policy import Policy

# Its name is the one that metrics.jsonl has always stored.
PREFERENCE_ACCURACY = Metric("ranked_rightly", "preference accuracy", is_share=True, chance=0.5)
# Margins within these bands, in nats, are ties: an update too small to change any answer still has a sign.
TIE, _TIE_PER_TOKEN = 0.05, 0.005
_ROUNDING = 1e-6


class Answers(NamedTuple):
    """The chosen answers of a batch's pairs, or the rejected ones."""

    log_prob: Tensor  # summed over the answer
    tokens: Tensor
    reference: Tensor | None  # the reference model's `log_prob`, with `uses_reference`

    @property
    def log_ratio(self) -> Tensor:
        if self.reference is None:
            raise InputError(NO_REFERENCE)
        return self.log_prob - self.reference

    @property
    def mean_log_prob(self) -> Tensor:
        return self.log_prob / self.tokens


class PairMethod(Method):
    """The loss is a mean over the step's pairs. A pair is one group, so its prompt is computed once."""

    class Settings(Method.Settings):
        beta: PositiveFloat = 0.1
        """Scales the rewards. With a reference, a larger value keeps the model nearer its start."""

        learning_rate_share: ClassVar[float] = 0.1

        @property
        def row_kind(self) -> RowKind:
            return "pairs"

    metric = PREFERENCE_ACCURACY

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        """Each pair's loss."""
        raise NotImplementedError(f"{type(self).__name__} must define pair_loss(self, chosen, rejected)")

    def reward(self, answers: Answers) -> Tensor:
        """Each answer's implicit reward. The answer with the higher one counts as preferred."""
        return self.settings.beta * (answers.log_ratio if self.uses_reference else answers.mean_log_prob)

    def trial_loss(self, policy: Policy, batch: Batch) -> Tensor:
        log_probs = batch.sum_by_example(policy.log_probs(batch))
        tokens = like(log_probs, [each.targets for each in batch.examples])
        answers = self._answers(log_probs, tokens, log_probs.detach())
        return self.pair_loss(answers, answers).sum()

    def begin(self, policy: Policy) -> None:
        def of_made_up_pairs(log_probs: Tensor) -> Tensor:
            chosen = self._answers(log_probs, 1 - log_probs.floor(), log_probs / 2)
            return self.pair_loss(chosen, self._answers(3 * log_probs, chosen.tokens + 1, 4 * log_probs))

        refuse_mixing(of_made_up_pairs, "pair", policy.device)

    def prepare(self, step: Step, policy: Policy) -> Step:
        pairs = by_rows(step.examples)
        return replace(step, groups=pairs, denominator=sum(map(weight_of, pairs)))

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        chosen, rejected = self._sides(batch, batch.sum_by_example(policy.log_probs(batch)))
        margins = self.reward(chosen) - self.reward(rejected)
        band = self.settings.beta * (TIE if self.uses_reference else _TIE_PER_TOKEN)
        metrics = {
            PREFERENCE_ACCURACY.name: is_ahead(margins, band),
            "rewards/accuracies": (margins > _ROUNDING).float(),
            "rewards/margins": margins,
            "rewards/chosen": self.reward(chosen),
            "rewards/rejected": self.reward(rejected),
            "logps/chosen": chosen.log_prob,
            "logps/rejected": rejected.log_prob,
        }
        return Loss.per_group(batch, self.pair_loss(chosen, rejected), metrics)

    def chosen_drop(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> float:
        return drop_per_chosen_token("eval/logps/chosen", before, after, self.context.data.eval)

    def _sides(self, batch: Batch, log_probs: Tensor) -> tuple[Answers, Answers]:
        """The chosen and the rejected answers. Each is one example, unless the template rewrites turns."""
        known = [
            (each.targets, self.reference[each] if self.uses_reference else 0) for each in batch.examples
        ]
        places = [2 * at + (each.side == "rejected") for at, pair in enumerate(batch.groups) for each in pair]
        values = torch.cat([log_probs[:, None], like(log_probs, known)], 1)
        sums = values.new_zeros(2 * len(batch.groups), 3)
        sums = sums.index_add(0, to_device(torch.tensor(places), values.device), values)
        return self._answers(*sums[0::2].T), self._answers(*sums[1::2].T)

    def _answers(self, log_prob: Tensor, tokens: Tensor, reference: Tensor) -> Answers:
        return Answers(log_prob, tokens, reference if self.uses_reference else None)


def is_ahead(margins: Tensor, band: float) -> Tensor:
    """1 for a margin above the tie band and 0.5 within it, so that an untrained model starts at 50%."""
    return (1 + margins.detach().sign() * (margins.abs() > band)) / 2


def drop_per_chosen_token(
    key: str, before: Mapping[str, Any], after: Mapping[str, Any], rows: Split
) -> float:
    """How far a sum over the chosen answer fell between two evaluations of `rows`, for each of its tokens."""
    if before.get(key) is None or after.get(key) is None:
        return 0.0
    tokens = rows.by_side("targets")[:, 0]
    return float((before[key] - after[key]) / tokens[tokens > 0].mean())
