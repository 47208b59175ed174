"""Rollouts: examples whose answers the policy samples itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from looptrain.data.example import Example, PlacedImages, images_within
from looptrain.rollouts.sampling import GREEDY, Dialogue, Sampling, Seed

REMEDY = "Start a new run with a lower method.max_new_tokens."


class TokenSampler(Protocol):
    """All that a method needs of a sampler: tokens in, tokens out. An inference server could offer this."""

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer."""

    def sample(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        sampling: Sampling,
        seeds: Sequence[Seed],
        *,
        images: Sequence[PlacedImages],
        remedy: str,
    ) -> Sequence[tuple[list[int], list[float]]]:
        """Each prompt's answer and its tokens' log-probabilities. Call it on every rank; all get the same.

        `images` has those of each prompt. `remedy` is the advice to give if memory runs out.
        """

    def token_budget(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        """How many tokens the prompt's answer may have. Raises if the prompt fills the context."""

    def converse(self, dialogues: Sequence[Dialogue], sampling: Sampling, *, remedy: str) -> None:
        """Answer this rank's own dialogues until all have ended. Call it on every rank."""


def with_sampled_answers(
    sampler: TokenSampler,
    examples: Sequence[Example],
    max_new_tokens: int,
    temperature: float,
    seeds: Sequence[Seed] | None,
) -> list[Example]:
    """Each example's prompt with a sampled answer, or without `seeds` a greedy one. Call it on every rank.

    The sampled ids become the targets, since their text might tokenize differently. `extras` gets the
    sampler's log-probability of each, and whether the answer stopped.
    """
    prompts = [example.prompt.tolist() for example in examples]
    sampling = GREEDY if seeds is None else Sampling(temperature)
    images = [images_within(example.images, len(example.prompt)) for example in examples]
    answers = sampler.sample(prompts, max_new_tokens, sampling, seeds or (), images=images, remedy=REMEDY)
    return [
        replace(
            example.with_answer(tokens),
            extras={"sampler": np.array(log_probs), "stopped": tokens[-1] in sampler.stop_ids},
        )
        for example, (tokens, log_probs) in zip(examples, answers, strict=True)
    ]
