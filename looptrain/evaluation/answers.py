"""Generating answers to the eval rows' prompts, to show as samples and to score."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from looptrain.batching.layout import Layout
from looptrain.data.example import Example, PlacedImages, abridged, images_within, without_targets
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import RowKey, Split
from looptrain.model.log_probs import class_probabilities
from looptrain.rollouts.sampler import Sampler
from looptrain.scoring.scores import Answer, wants_a_call

_PROMPTS_FOR_EXPORT_CHECKS = 8
_CLASSIFIED_AT_ONCE = 32  # rows for each rank, between two looks for a request to stop
_REMEDY = "Lower eval.max_new_tokens, eval.samples or eval.score_rows, and run the command again."


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    reference: list[int]  # empty for a row that is only a prompt
    images: PlacedImages = ()  # those in the prompt

    def text(self, tokenizer: Any) -> str:
        """The prompt, to show to a reader."""
        return str(tokenizer.decode(abridged(self.prompt, self.images)))


def questions(split: Split, count: int) -> list[Question]:
    """The last turn of up to `count` rows."""
    return [last_turn(split, row) for row in split.spread(count).tolist()]


def rows_for_export_checks(data: PreparedData) -> tuple[Split, list[int]]:
    """A few rows, held out if any are. At least one has an image, if any row of their split has."""
    split = data.eval if len(data.eval) else data.train
    rows = split.spread(_PROMPTS_FOR_EXPORT_CHECKS).tolist()
    with_images = np.flatnonzero(split.row_field("images"))
    return split, rows if np.isin(rows, with_images).any() else [*rows, *with_images[:1].tolist()]


def questions_for_export_checks(data: PreparedData) -> list[Question]:
    split, rows = rows_for_export_checks(data)
    return [last_turn(split, row) for row in rows]


def last_turn(split: Split, row: int) -> Question:
    return _turns(_preferred(split.examples(row))[-1])[-1]


def all_turns(split: Split, row: int) -> list[Question]:
    return [turn for example in _preferred(split.examples(row)) for turn in _turns(example)]


def rows_to_answer(data: PreparedData, count: int) -> list[int]:
    """Up to `count` eval rows, without those whose reference was cut at `max_length`."""

    def is_cut(turn: Question) -> bool:
        is_full = len(turn.prompt) + len(turn.reference) == data.max_length
        return is_full and any(token not in data.prompting.stop_token_ids for token in turn.reference[-1:])

    rows = data.eval.spread(count).tolist()
    return [row for row in rows if data.prompting.style == "text" or not is_cut(last_turn(data.eval, row))]


def without_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    return tokens[:-1] if tokens and tokens[-1] in stop_ids else tokens


def _preferred(examples: list[Example]) -> list[Example]:
    """A row's examples. For a preference pair, only the chosen ones."""
    return [example for example in examples if example.side == examples[0].side]


def _turns(example: Example) -> list[Question]:
    tokens = example.input_ids
    return [
        Question(tokens[:start].tolist(), tokens[start:end].tolist(), images_within(example.images, start))
        for start, end in example.answer_spans
    ]


def answer_rows(
    sampler: Sampler,
    data: PreparedData,
    rows: list[int],
    max_new_tokens: int | str,
    with_calls: bool,
    check_for_stop: Callable[[], None] = lambda: None,
    lets_finish: bool = False,
) -> dict[RowKey, Answer]:
    """Generate greedy answers to these eval rows. Call it on every rank.

    `with_calls` also answers each row's last turn that calls a tool, where that is not its last turn.
    With `lets_finish`, an automatic limit is enough for a model that explains itself, however slow that is.
    """

    def text(tokens: list[int]) -> str:
        return str(data.tokenizer.decode(without_stop(tokens, sampler.stop_ids)))

    asked = [last_turn(data.eval, row) for row in rows]
    calling: dict[int, Question] = {}
    for index, row in enumerate(rows if with_calls else ()):
        turns = all_turns(data.eval, row)
        last_call = next((turn for turn in reversed(turns) if wants_a_call(text(turn.reference))), turns[-1])
        if last_call is not turns[-1]:
            calling[index] = last_call
    asked += calling.values()
    limit = max_new_tokens if isinstance(max_new_tokens, int) else _auto_limit(asked, lets_finish)
    prompts, images = [each.prompt for each in asked], [each.images for each in asked]
    generated = sampler.answer(prompts, limit, images=images, remedy=_REMEDY, before_batch=check_for_stop)
    answers = [
        Answer(text(tokens), text(question.reference), stopped=tokens[-1] in sampler.stop_ids)
        for question, tokens in zip(asked, generated, strict=True)
    ]
    at_calls, keys = dict(zip(calling, answers[len(rows) :], strict=True)), data.eval.row_keys()
    return {keys[row]: replace(answers[at], at_call=at_calls.get(at)) for at, row in enumerate(rows)}


def classify_rows(
    sampler: Sampler,
    data: PreparedData,
    rows: list[int],
    labels: dict[str, list[int]],
    layout: Layout,
    check_for_stop: Callable[[], None] = lambda: None,
) -> dict[RowKey, Answer]:
    """Answer each of these eval rows with its likeliest label. Call it on every rank."""
    keys, names, answers = data.eval.row_keys(), list(labels), {}
    at_once = _CLASSIFIED_AT_ONCE * sampler.processes.world_size
    for start in range(0, len(rows), at_once):
        check_for_stop()
        asked = {keys[row]: last_turn(data.eval, row) for row in rows[start : start + at_once]}
        prompts = [without_targets(each.prompt, each.images) for each in asked.values()]
        found = class_probabilities(sampler.policy, prompts, [*labels.values()], layout, sampler.processes)
        for (key, question), probabilities, mass in zip(asked.items(), *found, strict=True):
            reference = data.tokenizer.decode(without_stop(question.reference, sampler.stop_ids))
            best = int(probabilities.argmax())
            answers[key] = Answer(
                names[best], reference, True, probability=float(probabilities[best]), class_mass=float(mass)
            )
    return answers


def _auto_limit(asked: Sequence[Question], lets_finish: bool) -> int:
    limit = max([32, *(2 * len(question.reference) for question in asked)])
    return max(limit, 512) if lets_finish else min(limit, 512)
