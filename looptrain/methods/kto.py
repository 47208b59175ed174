"""KTO: learn from single answers that are labelled good or bad.

With no second answer to beat, each is compared with a baseline: how much likelier the model has made answers
to other prompts, which estimates its KL divergence from the reference. Good answers are pushed above that
baseline, and bad ones below it.
"""

from collections import Counter
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from looptrain.batching.collators import Batch, to_device
from looptrain.batching.plan import Group, Step, by_rows, ungrouped
from looptrain.data.example import Example
from looptrain.data.store.split import Split
from looptrain.methods.context import Context, Rows
from looptrain.methods.method import Loss, Method
from looptrain.methods.pairs import RANKED_RIGHTLY, TIE, is_ahead, like
from looptrain.methods.reference import Reference, key_of
from looptrain.model.policy import Policy


class Kto(Method):
    figure = RANKED_RIGHTLY

    def __init__(self, context: Context) -> None:
        self._context, self._reference = context, Reference(context)
        # For each answer, the row whose answer is used for the KL baseline. It never changes.
        self._partners: dict[int, tuple[Split, int]] = {}

    def begin(self, policy: Policy) -> None:
        def groups_of(rows: Rows) -> list[Group]:
            answers = []
            for index, before in zip(rows.indices, np.roll(rows.indices, 1).tolist(), strict=True):
                partner = before if before != index else (index - 1) % len(rows.split)
                for answer in _answers(rows.split.examples(index)):
                    self._partners.setdefault(key_of(answer[-1]), (rows.split, partner))
                    answers.append(answer)
            return [*answers, *ungrouped(map(self._mismatched, answers))]

        self._reference.fill(policy, groups_of)

    def prepare(self, step: Step, policy: Policy) -> Step:
        answers = [answer for row in by_rows(step.examples) for answer in _answers(row)]
        mismatched = list(map(self._mismatched, answers))
        log_probs = self._context.log_probs(policy, ungrouped(mismatched))
        ratios = [own.sum() - self._reference[each] for own, each in zip(log_probs, mismatched, strict=True)]
        extras = {"baseline": max(float(np.mean(ratios)), 0)}
        # Both labels count equally in the share that is ranked rightly, or calling all bad could win it.
        counts = Counter(answer[0].side for answer in answers)
        shares = {side: len(answers) / (len(counts) * count) for side, count in counts.items()}
        groups = [
            [replace(each, extras=extras | {"share": shares[each.side]}) for each in one] for one in answers
        ]
        return replace(step, groups=groups, denominator=len(groups), metrics={"kl": extras["baseline"]})

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        settings, beta = self._context.config.method, self._context.config.method.beta or 0
        log_probs = batch.sum_by_example(policy.log_probs(batch))
        by_example = log_probs - like(log_probs, [self._reference[each] for each in batch.examples])
        places = torch.tensor([at for at, answer in enumerate(batch.groups) for _ in answer])
        ratios = by_example.new_zeros(len(batch.groups))
        ratios = ratios.index_add(0, to_device(places, ratios.device), by_example)

        is_good = [answer[0].side == "chosen" for answer in batch.groups]
        signs = like(ratios, [1 if good else -1 for good in is_good])
        weights = [settings.desirable_weight if good else settings.undesirable_weight for good in is_good]
        margins = beta * signs * (ratios - batch.examples[0].extras["baseline"])
        losses = like(ratios, weights) * (1 - margins.sigmoid())
        ranked = 0.5 + (is_ahead(margins, beta * TIE) - 0.5) * like(
            ratios, [one[0].extras["share"] for one in batch.groups]
        )
        rewards = {"rewards/chosen": beta * ratios, "rewards/rejected": beta * ratios}
        covered = {"rewards/chosen": is_good, "rewards/rejected": [not good for good in is_good]}
        return Loss(losses.sum(), {"loss": losses, RANKED_RIGHTLY: ranked, **rewards}, covered=covered)

    def _mismatched(self, answer: Group) -> Example:
        """This answer's prompt, followed by its partner's answer."""
        split, index = self._partners[key_of(answer[-1])]
        own, others = answer[0], _answers(split.examples(index))
        other = others[-1 if own.side == "rejected" else 0][0]
        ids, is_target = (
            np.r_[getattr(own, name)[: own.prompt_length], getattr(other, name)[other.prompt_length :]]
            for name in ("input_ids", "is_target")
        )
        return Example(ids[: self._context.data.max_length], is_target[: self._context.data.max_length])


def _answers(row: Group) -> list[Group]:
    """A labelled row has one answer, and a pair has two."""
    return [list(examples) for _, examples in groupby(row, key=lambda example: example.side)]
