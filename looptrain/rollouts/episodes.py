"""Examples whose answers the policy samples itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from looptrain.data.example import Example
from looptrain.methods.context import Context
from looptrain.rollouts.sampling import GREEDY, Sampling, Seed

_REMEDY = "Start a new run with a lower method.max_new_tokens."


def with_own_answers(
    context: Context, examples: Sequence[Example], seeds: Sequence[Seed] | None
) -> list[Example]:
    """Each example with its last answer replaced by a sampled one, or without `seeds` a greedy one.

    The sampled ids become the targets, since their text might tokenize otherwise. `extras` gets the sampler's
    log-probability of each, and whether the answer stopped. A collective.
    """
    settings, sampler = context.config.method, context.sampler()
    temperature, prompts = settings.temperature or 1.0, list(map(_prompt, examples))
    sampling = GREEDY if seeds is None else Sampling(temperature)
    answers = sampler.sample(prompts, settings.max_new_tokens or 1, sampling, seeds or (), remedy=_REMEDY)
    return [
        replace(
            example,
            input_ids=np.array(prompt + tokens, np.int32),
            is_target=np.arange(len(prompt) + len(tokens)) >= len(prompt),
            extras={"sampler": np.array(log_probs), "stopped": tokens[-1] in sampler.stop_ids},
        )
        for example, prompt, (tokens, log_probs) in zip(examples, prompts, answers, strict=True)
    ]


def _prompt(example: Example) -> list[int]:
    """All before the last answer. Plain text, which is all targets, gives its first half."""
    start = int(np.flatnonzero(example.is_target[1:] & ~example.is_target[:-1])[-1]) + 1
    return list(example.input_ids[: start if start > 1 else max(1, len(example) // 2)].tolist())
