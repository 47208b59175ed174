"""A run's scores, built-in and the user's own, applied to a set of answers."""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from looptrain.compat import require
from looptrain.config.fields import short_name
from looptrain.data.prepare import PreparedData
from looptrain.data.row_columns import held_out_columns
from looptrain.data.store.split import RowKey
from looptrain.errors import InputError
from looptrain.evaluation import intervals
from looptrain.evaluation.answers import questions
from looptrain.evaluation.classes import are_classes, are_short, macro_f1
from looptrain.evaluation.intervals import Estimate
from looptrain.scoring.scores import JUDGES, TOOL_SCORES, Answer, class_name, wants_a_call
from looptrain.user_code import UserFunction, load_function, shown_name

Answers = Mapping[RowKey, Answer]
_FIRST_LOOK, _MOST_ROWS = 200, 20_000  # training rows that are read to find the classes


class Scorer:
    def __init__(self, scores: Sequence[str], data: PreparedData) -> None:
        self._names, self._data = list(dict.fromkeys(map(short_name, scores))), data
        if "rouge_l" in self._names:
            require("The score rouge_l", "rapidfuzz")
        self._functions = {
            short_name(each): load_function(each, "eval.scores") for each in scores if ":" in each
        }
        self._columns: dict[tuple[int, int], dict[str, Any]] = {}
        self._known: dict[tuple[str, RowKey, Answer], float | None] = {}  # the user's may be slow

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
        return trained_classes(self._data)

    @cached_property
    def prompts(self) -> dict[RowKey, int]:
        return dict(
            zip(self._data.eval.row_keys(), self._data.eval.row_field("prompt").tolist(), strict=True)
        )

    def has_classes(self, answers: Answers, are_rewarded: bool = False) -> bool:
        """Whether these rows ask for the classes that were trained, or are classes by themselves."""
        distinct = {self.prompts[key]: answer for key, answer in answers.items()}.values()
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
        """Those that were asked for, and those without which they could flatter."""
        lacks_f1 = self.has_classes(answers) and not {"f1", "macro_f1"} & set(self._names)
        lacks_invented = "tool_call" in self._names and "tool_invented" not in self._names
        return self._names + ["macro_f1"] * lacks_f1 + ["tool_invented"] * lacks_invented

    def is_macro_f1(self, name: str, answers: Answers) -> bool:
        return name == "macro_f1" or (name == "f1" and self.has_classes(answers))

    def by_row(self, name: str, answers: Answers) -> dict[RowKey, float]:
        """The score of each row that it covers. For macro F1, whether the row's class is right."""
        values: list[float | None]
        if name in self._functions:
            values = self._of_the_user(name, answers)
        elif name in TOOL_SCORES and not self._has_tools(answers):
            return {}
        else:
            judge = "accuracy" if self.is_macro_f1(name, answers) else "token_f1" if name == "f1" else name
            values = list(map(JUDGES[judge], answers.values()))
        return {key: float(value) for key, value in zip(answers, values, strict=True) if value is not None}

    def estimate(self, name: str, answers: Answers, groups: Sequence[Sequence[RowKey]] = ()) -> Estimate:
        """The rows in each of `groups` count as one. Without any, each row counts."""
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

    def _of_the_user(self, name: str, answers: Answers) -> list[float | None]:
        function = self._functions[name]
        parameters = list(inspect.signature(function.function).parameters.values())
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        positional, named = ({each.name for each in part} for part in (parameters[:2], parameters[2:]))
        if named and (missing := {key[:2] for key in answers} - self._columns.keys()):
            self._columns |= dict.fromkeys(missing, {}) | held_out_columns(self._data, missing)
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
    """Whether there are held-out rows, and the trained answers are classes."""
    return bool(len(data.eval) and trained_classes(data))


def trained_classes(data: PreparedData) -> set[str]:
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
