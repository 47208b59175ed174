"""Distillation: at each target, learn the teacher's probabilities for all tokens, and not only the one token.

The forward KL makes the student cover all that the teacher might say. The reverse KL makes it keep to what
the teacher finds likely. On its own answers, the student also learns to recover from its own mistakes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from transformers import AutoTokenizer

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Step, by_rows, ungrouped
from looptrain.config.fields import MayBePath, SameWeights
from looptrain.config.schema import Config, ModelConfig, Quantization, RowKind
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError, cause_of
from looptrain.methods.loss import Loss
from looptrain.methods.method import SamplingMethod
from looptrain.methods.metric import LOSS, Metric
from looptrain.model.base import Base, find_base
from looptrain.model.load import known_stop_ids, usable_attention
from looptrain.model.load_shards import can_be_divided, frozen_shards, load_frozen
from looptrain.model.policy import Policy
from looptrain.model.probes import frozen_policy, use_savings
from looptrain.runs.stored import StoredRun
from looptrain.runtime.processes import Processes
from looptrain.terminal import quoted, say

AGREEMENT = Metric("agreement", "agreement with the teacher", is_share=True)  # on the likeliest token


class Distillation(SamplingMethod):
    class Settings(SamplingMethod.Settings):
        teacher: SameWeights[MayBePath[str]] = ""
        """A model with the same tokenizer, named as in `model.name`. Required."""
        teacher_quantization: Quantization = "none"
        """How the teacher's weights are stored."""
        divergence: Literal["forward_kl", "reverse_kl", "jensen_shannon"] = "forward_kl"
        """The loss."""
        on_policy: Annotated[float, Field(ge=0, le=1)] = 0.0
        """The share of rows that the student answers itself."""

        cost_per_token: ClassVar[float] = 2.5

        @property
        def row_kind(self) -> RowKind:
            return "answers_or_prompts" if self.on_policy == 1 else "answers"

        @property
        def sampled_tokens(self) -> int:
            return self.max_new_tokens if self.on_policy else 0

        @property
        def learns_answers(self) -> bool:
            return False

        @model_validator(mode="after")
        def _has_a_teacher(self) -> Self:
            if not self.teacher:
                raise ValueError("distill needs method.teacher: name a larger model with the same tokenizer")
            return self

    metric = AGREEMENT
    loss_metric = replace(LOSS, label="divergence from the teacher")

    def setup(self, config: Config, data: PreparedData) -> None:
        if config.eval.scores and data.train.examples(0)[-1].row_json:
            raise InputError("eval.scores compares answers, and the rows have no answers. Remove it.")
        if data.report.images:
            raise InputError(
                "distill cannot show images to a teacher. Write the teacher's answers with `looptrain "
                "predict`, and train on those."
            )
        self._config, self._data = config, data
        self._base = find_teacher(config)
        _refuse_other_tokenizer(self._base, data.tokenizer, config)

    def load_models(self, processes: Processes) -> None:
        """Load the teacher. It is sharded or offloaded if the student is."""
        settings, base, placement = _teacher_settings(self._config), self._base, processes.placement
        longest, max_length = self._data.train.longest(), self._data.max_length
        needed = min(len(longest) + self.settings.sampled_tokens, max_length)
        if base.max_positions and base.max_positions < needed:
            raise InputError(
                f"method.teacher: {settings.name} takes {base.max_positions:,} tokens. Lower data.max_length."
            )
        with _naming_the_setting():
            attention = usable_attention(base, settings, placement).value
            shards = frozen_shards(processes) if can_be_divided(base.config, settings.quantization) else None
            model = load_frozen(base, settings, attention, placement.dtype, processes.device, shards)
            self._teacher = frozen_policy(
                model, placement.dtype, shards, longest, max_length, processes.any_rank
            )
        self._any_rank = processes.any_rank if processes.is_sharded else bool
        self._teacher.temperature = self.temperature
        say(f"Teacher: {settings.name}; {model.num_parameters():,} weights")

    def trial_loss(self, policy: Policy, batch: Batch) -> Tensor:
        return self.loss(policy, batch).total

    def prepare(self, step: Step, policy: Policy) -> Step:
        return super().prepare(self._with_students_answers(step) if self.settings.on_policy else step, policy)

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        if (tiling := policy.layers.tiles.is_on) != self._teacher.layers.tiles.is_on:
            with torch.enable_grad():
                use_savings(self._teacher, tiling, False, False, self._data.train.longest(), self._any_rank)
        stop_ids = self._data.prompting.stop_token_ids
        known = {*stop_ids, *known_stop_ids(policy.model)}
        foreign = [each for each in known_stop_ids(self._teacher.model) if each not in known]
        adapt = partial(_with_one_stop, stop_ids[0], foreign)
        total, losses, agrees = policy.divergence(batch, self.settings.divergence, self._teacher, adapt)
        return Loss.per_token(batch, losses, {} if agrees is None else {AGREEMENT.name: agrees}, total=total)

    def _with_students_answers(self, step: Step) -> Step:
        rows, seed = by_rows(step.examples), self._config.train.seed
        if step.number:
            draws = np.random.default_rng([seed, step.number]).random(len(rows))
            sampled = np.flatnonzero(draws < self.settings.on_policy).tolist()
        else:  # eval rows keep their own answers, and a prompt without one gets a greedy answer
            sampled = [at for at, row in enumerate(rows) if row[-1].row_json]
            if not sampled:
                return step
        seeds = [(seed, step.number, at) for at in sampled] if step.number else None
        highest_id = self._teacher.model.get_input_embeddings().weight.shape[0] - 1
        for at, sample in zip(sampled, self.sample([rows[at][-1] for at in sampled], seeds), strict=True):
            *earlier, own = rows[at]
            # The row's earlier answers stay targets.
            is_target = np.r_[own.is_target[: sample.first_target], sample.is_target[sample.first_target :]]
            weights = None
            if own.weights is not None and sample.weights is not None:
                weights = np.r_[own.weights[: is_target.sum() - sample.targets], sample.weights]
            # A student may sample an id from the padding of its vocabulary, which the teacher's lacks.
            ids = sample.input_ids.clip(max=highest_id)
            rows[at] = [*earlier, replace(sample, input_ids=ids, is_target=is_target, weights=weights)]
        groups = ungrouped(example for row in rows for example in row)
        return replace(step, groups=groups, metrics={"on_policy": len(sampled) / len(rows)})


def has_teacher(config: Config) -> bool:
    return isinstance(config.method, Distillation.Settings)


def find_teacher(config: Config) -> Base:
    with _naming_the_setting():
        return find_base(_teacher_settings(config))


def _teacher_settings(config: Config) -> ModelConfig:
    """The teacher as a `[model]` table. A finished run stands for its final/."""
    assert isinstance(method := config.method, Distillation.Settings)
    name = method.teacher
    if run := StoredRun.at(Path(name).expanduser()):
        run.require_final()
        if run.config.lora:
            raise InputError(
                f"{name} trained an adapter. Run `looptrain export {quoted(run.path)} --format merged`, "
                f"and name {run.path / 'merged'}."
            )
        name = str(run.final)
    trust = config.model.trust_remote_code
    return ModelConfig(name=name, quantization=method.teacher_quantization, trust_remote_code=trust)


def _refuse_other_tokenizer(teacher: Base, tokenizer: Any, config: Config) -> None:
    """Each of the student's token ids must mean the same to the teacher."""
    try:
        theirs = AutoTokenizer.from_pretrained(teacher.location, **teacher.options).get_vocab()
    except (OSError, ValueError) as error:
        raise InputError(
            f"method.teacher: its tokenizer did not load ({cause_of(error)}). Name another."
        ) from None
    if differing := [token for token, number in tokenizer.get_vocab().items() if theirs.get(token) != number]:
        raise InputError(
            f"method.teacher: {teacher.location} has another tokenizer than {config.model.name}: "
            f"{len(differing):,} tokens differ, such as {min(differing)!r}. Name a teacher of the same "
            "family, or write its answers with `looptrain predict` and train on those."
        )


@contextmanager
def _naming_the_setting() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"method.teacher: {str(error).removeprefix('model.name: ')}") from None


def _with_one_stop(own: int, foreign: list[int], logits: Tensor) -> Tensor:
    """Move the probability of the teacher's own stop tokens to the student's, which then learns to stop."""
    for token in foreign:
        if token < logits.shape[1]:
            logits[:, own] = torch.logaddexp(logits[:, own], logits[:, token])
            logits[:, token] = logits.amin(1)  # minus infinity would make the reverse KL infinite
    return logits
