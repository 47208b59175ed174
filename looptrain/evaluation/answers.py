"""Answers to held-out prompts: shown at each evaluation, and scored."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch.distributed.fsdp import FSDPModule

from looptrain.data.example import Example
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import Split
from looptrain.evaluation.retry_smaller import in_halves
from looptrain.evaluation.scores import Answer
from looptrain.model.policy import Policy
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import staying_gathered

_MOST_PROMPTS, _MOST_PROMPT_TOKENS = 32, 8192  # in one batch
_TO_FIT = "Lower eval.max_new_tokens, eval.samples or eval.score_rows, and run the command again."


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    reference: list[int]


def questions(split: Split, count: int) -> list[Question]:
    """Spread evenly over the split, so that every source has its part."""
    rows = np.linspace(0, len(split), min(count, len(split)), endpoint=False).astype(int)
    return [_question(split.examples(row)[-1]) for row in rows.tolist()]


def _question(example: Example) -> Question:
    """The last answer and all before it. Where everything is a target, the first half asks for the rest."""
    end = int(np.flatnonzero(example.is_target)[-1]) + 1
    start = int(np.flatnonzero(~example.is_target[:end])[-1]) + 1
    start = start if start > 1 else max(1, end // 2)
    return Question(example.input_ids[:start].tolist(), example.input_ids[start:end].tolist())


def answer(
    policy: Policy,
    asked: Sequence[Question],
    data: PreparedData,
    max_new_tokens: int | str,
    processes: Processes,
    vote: Callable[[], None],
) -> list[Answer]:
    """A collective. Ranks share the batches out, unless each needs the others' weights at every token."""
    stop_token_ids = data.prompting.stop_token_ids
    if not isinstance(max_new_tokens, int):
        max_new_tokens = min(512, max([32, *(2 * len(question.reference) for question in asked)]))
    batches, workers = _batches(asked), 1 if isinstance(policy, FSDPModule) else processes.world_size
    generate = partial(policy.generate, stop_token_ids=stop_token_ids, max_new_tokens=max_new_tokens)
    own: dict[int, list[int]] = {}
    with staying_gathered(policy, processes.any_rank) if batches else nullcontext():
        for start in range(0, len(batches), workers):
            vote()
            for batch in batches[start + processes.rank % workers :][:1]:
                prompts = [asked[index].prompt for index in batch]
                own |= zip(batch, in_halves(policy, generate, prompts, _TO_FIT), strict=True)
    generated = {index: tokens for of_rank in processes.all_gather(own) for index, tokens in of_rank.items()}

    def text(tokens: list[int]) -> str:
        return str(data.tokenizer.decode(tokens[:-1] if tokens[-1] in stop_token_ids else tokens))

    return [
        Answer(text(generated[index]), text(question.reference), generated[index][-1] in stop_token_ids)
        for index, question in enumerate(asked)
    ]


def _batches(asked: Sequence[Question]) -> list[list[int]]:
    batches: list[list[int]] = []
    for index in sorted(range(len(asked)), key=lambda index: len(asked[index].prompt)):
        size = len(batches[-1]) + 1 if batches else _MOST_PROMPTS + 1
        if size > _MOST_PROMPTS or size * len(asked[index].prompt) > _MOST_PROMPT_TOKENS:
            batches.append([])
        batches[-1].append(index)
    return batches
