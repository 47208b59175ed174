"""What the training answers show of the task: that they are classes, or JSON objects of some schema."""

from collections import Counter
from dataclasses import replace

import numpy as np

from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.prompting import Task
from looptrain.data.store.split import Split
from looptrain.errors import InputError
from looptrain.evaluation.answers import all_turns, last_turn, without_stop
from looptrain.evaluation.classes import are_classes, are_short
from looptrain.scoring.json_answers import json_object, schema_of
from looptrain.scoring.scores import class_name, conclusion

_FIRST_LOOK, _MOST_ROWS = 200, 20_000  # training rows that are read
_USUAL = 0.9  # the share of the answers that must be of the kind
_MOST_LABELS = 10_000


def find_task(config: Config, data: PreparedData) -> Task:
    if not config.method.learns_answers or data.prompting.style == "text":
        return Task()
    task = Task(schema=answers_schema(data, data.train))
    if config.eval.classes is True or (config.eval.classes and not task.schema):
        task = replace(task, labels=_labels(data, is_sure=config.eval.classes is True))
    return task


def trained_classes(data: PreparedData) -> set[str]:
    """The training rows' answers, if they are two classes or more. A prompt's first row stands for it."""
    prompts = _one_per_prompt(data.train)
    if data.prompting.style == "text" or not are_short(_texts(data, prompts, _FIRST_LOOK)):
        return set()
    texts = _texts(data, prompts, _MOST_ROWS)
    names = set(map(class_name, texts))
    # Holding out by class can leave a single row of each class to train on.
    held_out = [each for each in _texts(data, _held_out(data), _MOST_ROWS) if class_name(each) in names]
    return names if len(names) > 1 and are_classes(texts + held_out) else set()


def _labels(data: PreparedData, is_sure: bool) -> dict[str, list[int]]:
    """Each class in its commonest spelling, with its tokens. Empty if new rows may have other answers."""
    if not (is_sure or trained_classes(data)):
        return {}
    spellings: dict[str, tuple[str, tuple[int, ...]]] = {}
    # A sample would miss a rare class, so the first row of each distinct answer is read too.
    firsts = np.unique(data.train.row_field("answer"), return_index=True)[1][: 10 * _MOST_LABELS]
    rows = np.union1d(firsts, data.train.spread(_MOST_ROWS)).tolist()
    counts = Counter(tuple(turn.reference) for row in rows for turn in all_turns(data.train, row))
    for tokens, _ in counts.most_common():
        if tokens[-1] in data.prompting.stop_token_ids:  # it was not cut
            text = data.tokenizer.decode(tokens[:-1], clean_up_tokenization_spaces=False)
            spellings.setdefault(class_name(text), (conclusion(text), tokens))
    if is_sure and not 2 <= len(spellings) <= _MOST_LABELS:
        raise InputError(
            f"eval.classes is true, which takes 2 to {_MOST_LABELS:,} classes, and the rows have "
            f"{len(spellings):,}. Remove the setting."
        )
    # The share of answers that occur only once estimates how often a new row has an unknown one.
    held_out = set(map(class_name, _texts(data, _held_out(data), _MOST_ROWS)))
    rare = [name for name, (_, tokens) in spellings.items() if counts[tokens] == 1 and name not in held_out]
    repeated = sum(counts[tokens] for _, tokens in spellings.values()) - len(rare)
    prose = sum(counts[tokens] for name, (_, tokens) in spellings.items() if not are_short([name]))
    rare_prose, total = sum(not are_short([name]) for name in rare), counts.total()
    is_closed = min(repeated, total - prose) >= _USUAL * total and rare_prose <= total / 100
    if not (is_sure or (is_closed and len(spellings) <= _MOST_LABELS)):
        return {}
    return {text: list(tokens) for text, tokens in spellings.values()}


def answers_schema(data: PreparedData, split: Split) -> dict[str, object] | None:
    """The schema of the split's answers, if nearly all are JSON objects."""
    for count in _FIRST_LOOK, _MOST_ROWS:
        found = [json_object(conclusion(text)) for text in _texts(data, split, count)]
        if len(objects := [each for each in found if each is not None]) < _USUAL * len(found):
            return None
    return schema_of(objects)


def _texts(data: PreparedData, split: Split, count: int) -> list[str]:
    references = [last_turn(split, row).reference for row in split.spread(count).tolist()]
    return [data.tokenizer.decode(without_stop(each, data.prompting.stop_token_ids)) for each in references]


def _held_out(data: PreparedData) -> Split:
    """One eval row for each prompt that training lacks."""
    rows = _one_per_prompt(data.eval) if len(data.eval) else data.eval
    is_new = ~np.isin(rows.row_field("prompt"), data.train.row_field("prompt"))
    return rows.only(np.flatnonzero(is_new).tolist())


def _one_per_prompt(split: Split) -> Split:
    return split.only(np.sort(np.unique(split.row_field("prompt"), return_index=True)[1]).tolist())
