"""A run's scores, built-in and the user's own, applied to a set of answers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from looptrain.compat import require
from looptrain.config.fields import short_name
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.prompting import Task
from looptrain.data.source_records import columns_of_rows
from looptrain.data.store.split import RowKey
from looptrain.errors import InputError
from looptrain.evaluation import intervals
from looptrain.evaluation.answers import last_turn
from looptrain.evaluation.classes import are_classes, macro_f1
from looptrain.evaluation.intervals import Estimate
from looptrain.evaluation.measurement import RowId
from looptrain.evaluation.task import answers_schema, trained_classes
from looptrain.evaluation.user_scores import ScoredRow, UserScore
from looptrain.methods.metric import Metric
from looptrain.scoring.json_answers import FIELD_SHARE, with_types_of
from looptrain.scoring.judge import Case, Grade, Judge
from looptrain.scoring.scores import (
    JSON_SCORES,
    SCORERS,
    TOOL_SCORES,
    Answer,
    Parts,
    class_name,
    conclusion,
    field_scores,
    wants_a_call,
)

Answers = Mapping[RowKey, Answer]
Key = TypeVar("Key", RowId, RowKey)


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
    def __init__(self, scores: Sequence[str], data: PreparedData, judge: Judge | None = None) -> None:
        self._names, self._data, self._judge = list(dict.fromkeys(map(short_name, scores))), data, judge
        if "rouge_l" in self._names:
            require("The score rouge_l", "rapidfuzz")
        self._functions = {
            short_name(each): UserScore(each, self._column_names) for each in scores if ":" in each
        }
        self._known: dict[tuple[str, RowKey, Answer], Parts] = {}  # a user's score may be slow

    @property
    def digests(self) -> dict[str, str]:
        """A hash of the code of each of the user's scores."""
        return {name: function.code.digest for name, function in self._functions.items()}

    @property
    def needs_calls(self) -> bool:
        return any(name in TOOL_SCORES for name in self._names)

    @property
    def has_judge(self) -> bool:
        return self._judge is not None

    @property
    def is_empty(self) -> bool:
        return not self._names

    @cached_property
    def classes(self) -> set[str]:
        """The classes that the training rows have as answers, if they have any."""
        return trained_classes(self._data)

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
        """The scores that were asked for, and those that they need. Their parts are named `score/part`."""
        names = list(self._names)
        if self.has_classes(answers) and not {"f1", "macro_f1"} & set(names):
            names.append("macro_f1")  # accuracy alone hides always predicting the majority class
        if "tool_call" in names and "tool_invented" not in names:
            names.append("tool_invented")
        if names and "fields" not in names and 2 * len(self.by_row("fields", answers)) > len(answers):
            names.append("fields")
        return [each for name in names for each in self._with_parts(name, answers)]

    def _with_parts(self, name: str, answers: Answers) -> list[str]:
        if name != "fields" and name not in self._functions:
            return [name]
        counts = Counter(part for parts in self._parts(name, answers) for part in parts)
        # A key that few references have is data and not a field, and must not reach a tracker as a name.
        least = max(2, FIELD_SHARE * counts[""]) if name == "fields" else 1
        parts = [f"{name}/{part}" for part, count in counts.items() if part and count >= least]
        return [name, *parts] if counts[""] or not parts else parts

    def is_macro_f1(self, name: str, answers: Answers) -> bool:
        return name == "macro_f1" or (name == "f1" and self.has_classes(answers))

    def by_row(self, name: str, answers: Answers) -> dict[RowKey, float]:
        """The score of each row that it covers. For macro F1, whether the row's class is right."""
        if self.is_macro_f1(name, answers):
            name = "accuracy"
        score, _, part = ("token_f1" if name == "f1" else name).partition("/")
        found = zip(answers, self._parts(score, answers), strict=True)
        return {key: float(parts[part]) for key, parts in found if part in parts}

    def with_trained_types(self, answers: Answers) -> Answers:
        """The answers, with each reference's fields typed as in training."""
        if not (schema := self._trained_types):
            return answers
        return {k: replace(a, reference=with_types_of(schema, a.reference)) for k, a in answers.items()}

    def grades(self, answers: Answers) -> list[Grade]:
        assert self._judge
        cases = (
            Case(self._prompt(key), conclusion(each.text), conclusion(each.reference))
            for key, each in answers.items()
        )
        return self._judge.grade(list(cases))

    def estimate(self, name: str, answers: Answers, groups: Sequence[Sequence[RowKey]] = ()) -> Estimate:
        """A score's mean and interval. Rows in one of `groups` count as a single observation."""
        groups = groups or [[key] for key in answers]
        if answers and self.is_macro_f1(name, answers):
            return intervals.jackknife(*macro_f1([answers[group[0]] for group in groups])).within(0, 1)
        values = self.by_row(name, answers)
        covered = ([values[key] for key in group if key in values] for group in groups)
        estimate = intervals.mean([fmean(each) for each in covered if each])
        return estimate if name.partition("/")[0] in self._functions else estimate.within(0, 1)

    def _has_tools(self, answers: Answers) -> bool:
        turns = (answer.at_call or answer for answer in answers.values())
        return bool(self._data.prompting.tools) or any(wants_a_call(turn.reference) for turn in turns)

    def _parts(self, score: str, answers: Answers) -> list[Parts]:
        if score in TOOL_SCORES and not self._has_tools(answers):
            return [{} for _ in answers]
        if new := {key: each for key, each in answers.items() if (score, key, each) not in self._known}:
            computed = zip(new.items(), self._compute(score, new), strict=True)
            self._known |= {(score, key, answer): parts for (key, answer), parts in computed}
        return [self._known[score, key, answer] for key, answer in answers.items()]

    def _compute(self, score: str, answers: Answers) -> list[Parts]:
        if function := self._functions.get(score):
            columns, sources = self._columns if function.needs_columns else {}, self._data.sources
            return function(
                [
                    ScoredRow(
                        f"{sources[key[0]]}, row {key[1]}", each, self._prompt(key), columns.get(key[:2], {})
                    )
                    for key, each in answers.items()
                ]
            )
        if score in ("fields", "exact_match"):
            answers = self.with_trained_types(answers)
        if score == "fields":
            return list(map(field_scores, answers.values()))
        if score == "judge":
            values = [grade.score for grade in self.grades(answers)]
        else:
            values = list(map(SCORERS[score], answers.values()))
        return [{} if value is None else {"": value} for value in values]

    @cached_property
    def _trained_types(self) -> dict[str, Any] | None:
        """The training answers' schema. `data.fields` types each file by itself, so eval rows may differ."""
        has_fields = self._data and self._data.loaded[-1].config.fields
        return answers_schema(self._data, self._data.train) if has_fields else None

    @cached_property
    def _indices(self) -> dict[RowKey, int]:
        return {key: index for index, key in enumerate(self._data.eval.row_keys())}

    def _prompt(self, key: RowKey) -> str:
        prompt = last_turn(self._data.eval, self._indices[key]).prompt
        return str(self._data.tokenizer.decode(prompt, skip_special_tokens=True))

    @cached_property
    def _columns(self) -> dict[RowId, dict[str, Any]]:
        return _eval_columns(self._data, {key[:2] for key in self._indices})

    def _column_names(self) -> Collection[str]:
        return dict.fromkeys(name for row in self._columns.values() for name in row)


def default_scores(config: Config, data: PreparedData, task: Task) -> list[str]:
    """The config's scores, or else those without which a verdict on this task would say little."""
    if config.eval.scores or not (config.method.learns_answers and config.eval.samples and len(data.eval)):
        return config.eval.scores
    # A classifier's loss falls even if it names one class for every row.
    of_classes = ["accuracy"] if task.labels or trained_classes(data) else []
    return of_classes + (JSON_SCORES if task.schema else [])


def _eval_columns(data: PreparedData, wanted: Collection[RowId]) -> dict[RowId, dict[str, Any]]:
    """The columns of these eval rows, read again from their sources since the cache has only tokens."""
    found: dict[RowId, dict[str, Any]] = {}
    for index, store in {part.source: part.store for part in data.eval.parts}.items():
        config = next(each.config for each in data.loaded if each.store is store)
        numbers = {number for source, number in wanted if source == index}
        rows = columns_of_rows(config, store.summary.commit, data.stored_format, numbers)
        found |= {(index, number): row for number, row in rows.items()}
    return found
