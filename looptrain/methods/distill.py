"""Distillation: at each target, learn the teacher's probabilities for all tokens, and not only the one token.

The forward KL makes the student cover all that the teacher might say. The reverse KL makes it keep to what
the teacher finds likely. On its own answers, the student also learns to recover from its own mistakes.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Step, by_rows, ungrouped
from looptrain.errors import InputError
from looptrain.methods.context import Context
from looptrain.methods.method import Loss, Method
from looptrain.methods.teacher import load_teacher
from looptrain.model.load import known_stop_ids
from looptrain.model.policy import Policy
from looptrain.rollouts.episodes import with_own_answers


class Distillation(Method):
    figure = "agreement"

    def __init__(self, context: Context) -> None:
        self._context, self._settings = context, context.config.method
        if context.config.eval.scores and context.data.train.examples(0)[-1].row_json:
            raise InputError("eval.scores compares answers, and the rows have no answers. Remove it.")
        self._teacher = load_teacher(context.config, context.data, context.processes)
        self._stop_ids = context.data.prompting.stop_token_ids

    def prepare(self, step: Step, policy: Policy) -> Step:
        if self._settings.on_policy:
            step = self._with_students_answers(step)
        return replace(step, denominator=step.targets)

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        known = {*self._stop_ids, *known_stop_ids(policy.model)}
        foreign = [each for each in known_stop_ids(self._teacher.model) if each not in known]
        adapt = partial(_with_one_stop, self._stop_ids[0], foreign)
        result = policy.divergence(batch, self._settings.divergence or "", self._teacher, adapt)
        metrics = {"loss": batch.sum_by_example(result.losses)}
        if result.correct is not None:
            metrics["agreement"] = batch.sum_by_example(result.correct)
        return Loss(result.total, metrics, counts=[example.targets for example in batch.examples])

    def _with_students_answers(self, step: Step) -> Step:
        rows, seed = by_rows(step.examples), self._context.config.train.seed
        draws = np.random.default_rng([seed, step.number]).random(len(rows))
        own = np.flatnonzero(draws < (self._settings.on_policy or 0)).tolist()
        if not step.number:  # held-out rows keep their own answers, and a prompt alone gets a greedy one
            own = [at for at, row in enumerate(rows) if row[-1].row_json]
            if not own:
                return step
        seeds = [(seed, step.number, at) for at in own] if step.number else None
        highest = self._teacher.model.get_input_embeddings().weight.shape[0] - 1
        for at, each in zip(
            own, with_own_answers(self._context, [rows[at][-1] for at in own], seeds), strict=True
        ):
            # A student may sample an id from the padding of its vocabulary, which the teacher's lacks.
            ids, start = each.input_ids.clip(max=highest), each.prompt_length
            is_target = np.r_[rows[at][-1].is_target[:start], each.is_target[start:]]  # earlier answers stay
            rows[at] = [*rows[at][:-1], replace(each, input_ids=ids, is_target=is_target)]
        groups = ungrouped(example for row in rows for example in row)
        return replace(step, groups=groups, metrics={"on_policy": len(own) / len(rows)})


def _with_one_stop(own: int, foreign: list[int], logits: Tensor) -> Tensor:
    """Move the probability of the teacher's own stop tokens to the student's, which then learns to stop."""
    for token in foreign:
        if token < logits.shape[1]:
            logits[:, own] = torch.logaddexp(logits[:, own], logits[:, token])
            logits[:, token] = logits.amin(1)  # minus infinity would make the reverse KL infinite
    return logits
