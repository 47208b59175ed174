"""KTO: learn from single answers that are labelled good or bad.

With no second answer to beat, each is compared with a baseline: how much likelier the model has made answers
to other prompts, which estimates its KL divergence from the reference. Good answers are pushed above that
baseline, and bad ones below it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveFloat
from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Group, Step, by_rows, ungrouped
from looptrain.config.schema import Config, RowKind
from looptrain.data.example import Example, images_within
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import Split
from looptrain.methods.context import Rows
from looptrain.methods.loss import Loss, like, sum_by_group, weight_of
from looptrain.methods.method import Method
from looptrain.methods.pairs import PREFERENCE_ACCURACY, TIE, PairMethod, drop_per_chosen_token, is_ahead
from looptrain.model.policy import Policy


class Kto(Method):
    class Settings(PairMethod.Settings):
        desirable_weight: PositiveFloat = 1.0
        """The weight of a good answer."""
        undesirable_weight: PositiveFloat = 1.0
        """The weight of a bad answer."""

        cost_per_token: ClassVar[float] = 2.2

        @property
        def row_kind(self) -> RowKind:
            return "labelled"

    metric = PREFERENCE_ACCURACY
    uses_reference = True

    def setup(self, config: Config, data: PreparedData) -> None:
        # For each answer, the row whose answer is used for the KL baseline. It never changes.
        self._partners: dict[int, tuple[Split, int]] = {}

    def trial_loss(self, policy: Policy, batch: Batch) -> Tensor:
        return policy.log_probs(batch).sum()

    def reference_groups(self, rows: Rows) -> list[Group]:
        answers = []
        for index, before in zip(rows.indices, np.roll(rows.indices, 1).tolist(), strict=True):
            partner = before if before != index else (index - 1) % len(rows.split)
            for answer in _answers(rows.split.examples(index)):
                self._partners.setdefault(answer[-1].key, (rows.split, partner))
                answers.append(answer)
        return [*answers, *ungrouped(map(self._mismatched, answers))]

    def prepare(self, step: Step, policy: Policy) -> Step:
        answers = [answer for row in by_rows(step.examples) for answer in _answers(row)]
        mismatched = list(map(self._mismatched, answers))
        log_probs = self.context.log_probs(policy, ungrouped(mismatched))
        ratios = [own.sum() - self.reference[each] for own, each in zip(log_probs, mismatched, strict=True)]
        baseline = max(float(np.mean(ratios)), 0)
        # Both labels count equally in the accuracy. Otherwise, calling every answer bad could score well.
        by_label = defaultdict[str | None, float](float)
        for answer in answers:
            by_label[answer[0].side] += weight_of(answer)
        total = sum(by_label.values())
        extras = {
            side: {"baseline": baseline, "balance": total / (len(by_label) * weight)}
            for side, weight in by_label.items()
        }
        groups = [[replace(each, extras=extras[each.side]) for each in answer] for answer in answers]
        return replace(step, groups=groups, denominator=total, metrics={"kl": baseline})

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        settings, beta = self.settings, self.settings.beta
        log_probs = batch.sum_by_example(policy.log_probs(batch))
        ratios = sum_by_group(batch, log_probs - like(log_probs, [self.reference[e] for e in batch.examples]))

        is_good = [answer[0].side == "chosen" for answer in batch.groups]
        signs = like(ratios, [1 if good else -1 for good in is_good])
        weights = [settings.desirable_weight if good else settings.undesirable_weight for good in is_good]
        margins = beta * signs * (ratios - batch.examples[0].extras["baseline"])
        balance = like(ratios, [answer[0].extras["balance"] for answer in batch.groups])
        metrics = {
            PREFERENCE_ACCURACY.name: 0.5 + (is_ahead(margins, beta * TIE) - 0.5) * balance,
            "rewards/chosen": beta * ratios,
            "rewards/rejected": beta * ratios,
        }
        loss = Loss.per_group(batch, like(ratios, weights) * (1 - margins.sigmoid()), metrics)
        is_bad = [not good for good in is_good]
        return replace(loss, covered={"rewards/chosen": is_good, "rewards/rejected": is_bad})

    def chosen_drop(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> float:
        # The reward is beta times the change in log-probability since the start.
        drop = drop_per_chosen_token("eval/rewards/chosen", before, after, self.context.data.eval)
        return drop / float(self.settings.beta)

    def _mismatched(self, answer: Group) -> Example:
        """This example's prompt, followed by another row's answer, for the KL baseline."""
        split, index = self._partners[answer[-1].key]
        own, others = answer[0], _answers(split.examples(index))
        other = others[-1 if own.side == "rejected" else 0][0]
        ids, is_target = (
            np.r_[getattr(own, name)[: own.first_target], getattr(other, name)[other.first_target :]]
            for name in ("input_ids", "is_target")
        )
        length = self.context.data.max_length
        return Example(ids[:length], is_target[:length], images=images_within(own.images, own.first_target))


def _answers(row: Group) -> list[Group]:
    """A row's answers: one for a labelled row, and two for a pair."""
    return [list(examples) for _, examples in groupby(row, key=lambda example: example.side)]
