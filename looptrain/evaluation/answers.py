"""Generating answers to held-out prompts, to show as samples and to score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from looptrain.data.example import Example
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import Split
from looptrain.evaluation.retry_smaller import retry_smaller
from looptrain.evaluation.scores import Answer
from looptrain.inference.generate import generate
from looptrain.model.policy import Policy
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import staying_gathered

_MAX_BATCH_PROMPTS, _MAX_BATCH_TOKENS = 32, 8192
_REMEDY = "Lower eval.max_new_tokens, eval.samples or eval.score_rows, and run the command again."


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    reference: list[int]


def questions(split: Split, count: int) -> list[Question]:
    """Up to `count` rows as questions, spread evenly over the split so that every source has its share."""
    rows = np.linspace(0, len(split), min(count, len(split)), endpoint=False).astype(int)
    return [_question(split.examples(row)[-1]) for row in rows.tolist()]


def _question(example: Example) -> Question:
    """Cut an example before its last answer. Plain text, where every token is a target, is cut in half."""
    end = int(np.flatnonzero(example.is_target)[-1]) + 1
    start = int(np.flatnonzero(~example.is_target[:end])[-1]) + 1
    start = start if start > 1 else max(1, end // 2)
    return Question(example.input_ids[:start].tolist(), example.input_ids[start:end].tolist())


def generate_answers(
    policy: Policy,
    asked: Sequence[Question],
    data: PreparedData,
    max_new_tokens: int | str,
    processes: Processes,
    check_for_stop: Callable[[], None] = lambda: None,
) -> list[Answer]:
    """A greedy answer to each question, on every rank. A collective."""
    if not asked:
        return []
    stop_ids = data.prompting.stop_token_ids
    usual_limit = min(512, max([32, *(2 * len(question.reference) for question in asked)]))
    limit = max_new_tokens if isinstance(max_new_tokens, int) else usual_limit

    def answer(prompts: Sequence[list[int]]) -> list[list[int]]:
        return policy.call_model(lambda model: generate(model, prompts, stop_ids, limit))

    # Ranks take different batches, except under FSDP, where all must run every forward pass together.
    batches, workers = _batches_by_length(asked), 1 if processes.is_sharded else processes.world_size
    model_bytes = sum(weight.numel() for weight in policy.parameters()) * policy.dtype.itemsize
    own: dict[int, list[int]] = {}
    with staying_gathered(policy.layers.modules, model_bytes, policy.device, processes.any_rank):
        for start in range(0, len(batches), workers):
            check_for_stop()
            for batch in batches[start + processes.rank % workers :][:1]:
                prompts = [asked[index].prompt for index in batch]
                own |= zip(batch, retry_smaller(answer, prompts, processes, _REMEDY), strict=True)
    generated = {index: tokens for of_rank in processes.all_gather(own) for index, tokens in of_rank.items()}

    def text(tokens: list[int]) -> str:
        return str(data.tokenizer.decode(tokens[:-1] if tokens[-1] in stop_ids else tokens))

    return [
        Answer(text(generated[index]), text(question.reference), stopped=generated[index][-1] in stop_ids)
        for index, question in enumerate(asked)
    ]


def _batches_by_length(asked: Sequence[Question]) -> list[list[int]]:
    """The questions' indices, in batches of prompts of similar length."""
    batches: list[list[int]] = []
    for index in sorted(range(len(asked)), key=lambda index: len(asked[index].prompt)):
        size = len(batches[-1]) + 1 if batches else _MAX_BATCH_PROMPTS + 1
        if size > _MAX_BATCH_PROMPTS or size * len(asked[index].prompt) > _MAX_BATCH_TOKENS:
            batches.append([])
        batches[-1].append(index)
    return batches
