"""Making sure that the two sides of a pair differ in their answers, and in nothing else."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from looptrain.data.example import Example

_MOVED = "the template prompts the two answers differently, so both are trained from where they part"
_MOST_MOVED = 8  # tokens; more might reach back into what the user wrote


def with_one_prompt(
    chosen: Sequence[Example], rejected: Sequence[Example], was_cut: bool
) -> tuple[list[Example], set[str], str | None]:
    """The examples of both sides, any change that they needed, and the reason if the pair must be dropped."""
    examples = [*chosen, *rejected]
    if [each.input_ids.tobytes() for each in chosen] == [each.input_ids.tobytes() for each in rejected]:
        return examples, set(), "the two answers are the same" + " within max_length" * was_cut
    first, second = chosen[0], rejected[0]
    length = min(first.prompt_length, second.prompt_length)
    same = first.input_ids[:length] == second.input_ids[:length]
    shared = length if same.all() else int(same.argmin())
    if not shared or max(first.prompt_length, second.prompt_length) - shared > _MOST_MOVED:
        return examples, set(), "the two answers have different prompts once they are tokenized"
    if first.prompt_length == second.prompt_length == shared:
        return examples, set(), None
    # As where only one side has reasoning, and the other's prompt holds an empty <think> block.
    for at in 0, len(chosen):
        places = np.arange(len(examples[at]))
        between = (places >= shared) & (places < examples[at].prompt_length)
        examples[at] = replace(examples[at], is_target=examples[at].is_target | between)
    return examples, {_MOVED}, None
