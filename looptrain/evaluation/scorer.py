"""A run's scores, built-in and the user's own, applied to a set of answers."""

import inspect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from looptrain.compat import require
from looptrain.config.fields import short_name
from looptrain.data.prepare import PreparedData
from looptrain.data.source_records import columns_of_rows
from looptrain.data.store.split import RowKey
from looptrain.errors import InputError
from looptrain.evaluation import intervals
from looptrain.evaluation.answers import questions
from looptrain.evaluation.classes import are_classes, are_short, macro_f1
from looptrain.evaluation.intervals import Estimate
from looptrain.evaluation.measurement import RowId
from looptrain.methods.metric import Metric
from looptrain.scoring.scores import JUDGES, TOOL_SCORES, Answer, class_name, wants_a_call
from looptrain.user_code import UserFunction, load_function, shown_name

Answers = Mapping[RowKey, Answer]
Key = TypeVar("Key", RowId, RowKey)
_FIRST_LOOK, _MOST_ROWS = 200, 20_000  # training rows that are read to find the classes


@dataclass(frozen=True)
class EvalRows:
    """Which eval rows share a prompt or their images. A verdict counts those as one."""

    prompts: dict[RowId, int]  # the hash of each row's prompt, or of its images
    labels: dict[RowId, bool] = field(default_factory=dict)  # for a row with one labelled answer: is it good?
    are_plain_text: bool = False
    are_weighted: bool = False

    @classmethod
    def of(cls, data: PreparedData) -> "EvalRows":
        ids = [key[:2] for key in data.eval.row_keys()]
        sides = zip(ids, (data.eval.by_side("targets") > 0).tolist(), strict=True)
        images, prompts = data.eval.row_field("image_set"), data.eval.row_field("prompt")
        if len(np.unique(images[images > 0])) > 1:
            prompts = np.where(images > 0, images, prompts)
        return cls(
            dict(zip(ids, prompts.tolist(), strict=True)),
            {row: has_chosen for row, (has_chosen, has_rejected) in sides if has_chosen != has_rejected},
            data.prompting.style == "text",
            bool(data.eval.row_field("is_weighted").any()),
        )

    def by_prompt(self, keys: Iterable[Key]) -> list[list[Key]]:
        groups = defaultdict(list)
        for key in keys:
            groups[self.prompts[key[0], key[1]]].append(key)
        return list(groups.values())

    def one_per_prompt(self, answers: Answers) -> list[Answer]:
        return [answers[group[0]] for group in self.by_prompt(answers)]


class Scorer:
    def __init__(self, scores: Sequence[str], data: PreparedData) -> None:
        self._names, self._data = list(dict.fromkeys(map(short_name, scores))), data
        if "rouge_l" in self._names:
            require("The score rouge_l", "rapidfuzz")
        self._functions = {
            short_name(each): load_function(each, "eval.scores") for each in scores if ":" in each
        }
        self._columns: dict[RowId, dict[str, Any]] = {}
        self._known: dict[tuple[str, RowKey, Answer], float | None] = {}  # a user's score may be slow

    @property
    def digests(self) -> dict[str, str]:
        """A hash of the code of each of the user's scores."""
        return {name: function.digest for name, function in self._functions.items()}

    @property
    def needs_calls(self) -> bool:
        return any(name in TOOL_SCORES for name in self._names)

    @property
    def is_empty(self) -> bool:
        return not self._names

    @cached_property
    def classes(self) -> set[str]:
        """The classes that the training rows have as answers, if they have any."""
        return _trained_classes(self._data)

    @cached_property
    def rows(self) -> EvalRows:
        return EvalRows.of(self._data)

    def refuse_same_name(self, metric: Metric | None) -> None:
        """Refuse a method's metric that has a score's name, since both would be logged under one key."""
        if metric and self._names and metric.name in (*self._names, "macro_f1", "tool_invented"):
            raise InputError(f"method.name: its metric {metric.name} has a score's name. Rename the metric.")

    def has_classes(self, answers: Answers, are_rewarded: bool = False) -> bool:
        """Whether these rows' references are the trained classes, or look like classes themselves."""
        distinct = self.rows.one_per_prompt(answers)
        references = [answer.reference for answer in distinct]
        if are_rewarded:  # such answers often reason their way to a short reference, and are then no classes
            names = set(map(class_name, references))
            named = sum(class_name(answer.text) in names for answer in distinct)
            return len(names) > 1 and 2 * named > len(distinct) and are_classes(references)
        if self.is_empty:
            return False
        were_named = bool({"accuracy", "macro_f1"} & set(self._names))
        were_trained = 2 * sum(class_name(each) in self.classes for each in references) > len(references)
        return were_trained or (len(set(references)) > 1 and are_classes(references, may_be_long=were_named))

    def names(self, answers: Answers) -> list[str]:
        """The scores that were asked for. Macro F1 and `tool_invented` are added where they are needed."""
        names = list(self._names)
        if self.has_classes(answers) and not {"f1", "macro_f1"} & set(names):
            names.append("macro_f1")  # accuracy alone hides always predicting the majority class
        if "tool_call" in names and "tool_invented" not in names:
            names.append("tool_invented")
        return names

    def is_macro_f1(self, name: str, answers: Answers) -> bool:
        return name == "macro_f1" or (name == "f1" and self.has_classes(answers))

    def by_row(self, name: str, answers: Answers) -> dict[RowKey, float]:
        """The score of each row that it covers. For macro F1, whether the row's class is right."""
        values: list[float | None]
        if name in self._functions:
            values = self._call_users_score(name, answers)
        elif name in TOOL_SCORES and not self._has_tools(answers):
            return {}
        else:
            judge = "accuracy" if self.is_macro_f1(name, answers) else "token_f1" if name == "f1" else name
            values = list(map(JUDGES[judge], answers.values()))
        return {key: float(value) for key, value in zip(answers, values, strict=True) if value is not None}

    def estimate(self, name: str, answers: Answers, groups: Sequence[Sequence[RowKey]] = ()) -> Estimate:
        """A score's mean and interval. Rows in one of `groups` count as a single observation."""
        groups = groups or [[key] for key in answers]
        if answers and self.is_macro_f1(name, answers):
            return intervals.jackknife(*macro_f1([answers[group[0]] for group in groups])).within(0, 1)
        values = self.by_row(name, answers)
        covered = ([values[key] for key in group if key in values] for group in groups)
        estimate = intervals.mean([fmean(each) for each in covered if each])
        return estimate if name in self._functions else estimate.within(0, 1)

    def _has_tools(self, answers: Answers) -> bool:
        turns = (answer.at_call or answer for answer in answers.values())
        return bool(self._data.prompting.tools) or any(wants_a_call(turn.reference) for turn in turns)

    def _call_users_score(self, name: str, answers: Answers) -> list[float | None]:
        function = self._functions[name]
        parameters = list(inspect.signature(function.function).parameters.values())
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        positional, named = ({each.name for each in part} for part in (parameters[:2], parameters[2:]))
        if named and (missing := {key[:2] for key in answers} - self._columns.keys()):
            self._columns |= dict.fromkeys(missing, {}) | _eval_columns(self._data, missing)
        for key, answer in answers.items():
            if (name, key, answer) not in self._known:
                columns = {
                    column: value
                    for column, value in self._columns.get(key[:2], {}).items()
                    if column not in positional and (takes_any or column in named)
                }
                place = f"{self._data.sources[key[0]]}, row {key[1]}"
                self._known[name, key, answer] = _call(function, answer, columns, place)
        return [self._known[name, key, answer] for key, answer in answers.items()]


def holds_classes(data: PreparedData) -> bool:
    """Whether there are eval rows, and the trained answers are classes."""
    return bool(len(data.eval) and _trained_classes(data))


def _trained_classes(data: PreparedData) -> set[str]:
    """The training rows' answers, if they are two classes or more. A prompt's first row stands for it."""
    if data.prompting.style == "text":
        return set()
    prompts = data.train.only(
        np.sort(np.unique(data.train.row_field("prompt"), return_index=True)[1]).tolist()
    )

    def references(count: int) -> list[str]:
        return [data.tokenizer.decode(each.reference[:-1]) for each in questions(prompts, count)]

    if not are_short(references(_FIRST_LOOK)):
        return set()
    texts = references(_MOST_ROWS)
    names = set(map(class_name, texts))
    return names if len(names) > 1 and are_classes(texts) else set()


def _eval_columns(data: PreparedData, wanted: Collection[RowId]) -> dict[RowId, dict[str, Any]]:
    """The columns of these eval rows, read again from their sources since the cache has only tokens."""
    found: dict[RowId, dict[str, Any]] = {}
    for index, store in {part.source: part.store for part in data.eval.parts}.items():
        config = next(each.config for each in data.loaded if each.store is store)
        numbers = {number for source, number in wanted if source == index}
        rows = columns_of_rows(config, store.summary.commit, data.stored_format, numbers)
        found |= {(index, number): row for number, row in rows.items()}
    return found


def _call(function: UserFunction, answer: Answer, columns: dict[str, Any], place: str) -> float | None:
    opening = f"eval.scores: on {place}, {shown_name(function.name)}"
    try:
        value = function(answer.text, answer.reference, **columns)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{opening} raised {function.explain(error)}. It is called with the answer, the reference, and "
            "the row's columns as keywords. Correct it, and run the same command again."
        ) from None
    try:
        if value is None or (not isinstance(value, str) and math.isfinite(value)):
            return None if value is None else float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{opening} returned {value!r:.60}. Return a finite number, or None to leave the row out."
    )
