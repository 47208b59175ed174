"""Reading a file of prompts to answer. Its rows need no answers, and any that they have are set aside."""

import json
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

from looptrain.config.schema import SourceSettings, SystemByColumn
from looptrain.data.formats.chats import chat
from looptrain.data.formats.columns.leftovers import why_not_left_out
from looptrain.data.formats.columns.mappings import ColumnMapping, Sample, check_settings, fitting_mappings
from looptrain.data.formats.columns.paths import ABSENT, lookup
from looptrain.data.formats.columns.templates import ColumnTemplate
from looptrain.data.formats.convert import SAMPLE_ROWS
from looptrain.data.formats.converter import RowConverter, unconverted
from looptrain.data.formats.known_formats import FORMATS
from looptrain.data.formats.records import ChatRecord, Record
from looptrain.data.formats.texts import text
from looptrain.data.formats.transform import transformed
from looptrain.data.prompt_files import PROMPT_FIELDS, Blank, TrainedSource, every_prompt_had, is_empty
from looptrain.data.read.cells import excerpt
from looptrain.data.read.known_columns import normalized
from looptrain.data.read.row import Row, RowError
from looptrain.errors import InputError
from looptrain.terminal import quoted, say
from looptrain.user_code import UserFunction, is_loadable, load_function, shown_name

# Formats are built around an answer, so each row gets this one. Only what comes before it is used.
_STAND_IN, _STAND_IN_TEXT = "\0answer", '["a"]'
_ANSWER_FIELDS = {"completion", "chosen", "rejected", "answers", "tool_calls", "reasoning", "label"}
_ANSWER_FIELDS |= {"answer_a", "answer_b", "winner"}
# Fields that add to a prompt, each with the columns that can stand for it in rows of another format.
_PARTS_OF_PROMPTS = {
    "context": ("context", "passage", "input", "messages", "conversations"),
    "system": ("system", "system_prompt", "messages", "conversations"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "options": ("options", "choices"),
}
_FORMATS = {form.name: form for form in FORMATS}


@dataclass(frozen=True)
class _Reading:
    mapping: ColumnMapping
    settings: SourceSettings
    transform: UserFunction | None = None
    trained: TrainedSource | None = None  # the source that these rows are read like


def whole_prompt(row: Row) -> Record:
    """The record for a text, or for a list of messages."""
    if not isinstance(row.value, str | list):
        problem = "it is neither a text nor a list of messages. Give only those, or only rows"
        return unconverted(0, row._replace(value=RowError(problem)))
    try:
        record = chat({"messages": row.value}) if isinstance(row.value, list) else text({"text": row.value})
    except RowError as error:
        return unconverted(0, row._replace(value=error))
    if isinstance(record, ChatRecord) and record.messages and record.messages[0]["role"] == "system":
        record = replace(record, system=record.messages[0]["content"], messages=record.messages[1:])
    return replace(record, place=row.place)


def names_its_prompt(given: SourceSettings) -> bool:
    """Whether the user's own settings say how prompts are made, so that the run's play no part."""
    return bool(given.columns or given.prompt or given.transform)


class PromptReader:
    """Gives each row's own columns with its record."""

    def __init__(
        self,
        open_rows: Callable[[], Iterator[Row]],
        trained: Sequence[TrainedSource],
        given: SourceSettings,
        has_title: bool = False,
    ) -> None:
        """`given` has the user's own settings, which replace the run's. `has_title` is for a table's."""
        head = list(islice((row for row in open_rows() if not isinstance(row.value, Blank)), SAMPLE_ROWS))
        with_values = [row for row in head if isinstance(row.value, dict)]
        if not with_values:
            raise InputError(
                f"{head[0].place}: {head[0].value}." if head else "The data has no rows to answer."
            )
        reading = _choose_reading(with_values, trained, given, has_title)
        sample = _sample(with_values, reading.transform)
        settings = _with_fillable_system(reading.settings, sample)
        self._trained = reading.trained
        self._is_needed = cache(partial(every_prompt_had, reading.trained))
        self._open_rows, self._transform = open_rows, reading.transform
        self._keeps_broken = given.bad_rows == "skip"
        is_format_1 = trained[0].stored_format == 1
        self._converter = RowConverter(
            reading.mapping, settings, sample.values, False, "answers", is_format_1
        )
        # All that decides the prompts, apart from the rows.
        self.key = repr(
            [settings, given, reading.mapping.columns, reading.transform and reading.transform.digest]
        )

    def __iter__(self) -> Iterator[tuple[dict[str, Any], Record]]:
        # Loaded afresh, since it may keep state from the sample.
        function = self._transform and load_function(self._transform.name, "data.transform")
        for number, row in enumerate(self._open_rows(), 1):
            if isinstance(row.value, RowError) and not self._keeps_broken:
                raise InputError(
                    f"{row.place}: {row.value}. Or add --data.bad_rows skip, which leaves that row empty."
                )
            if isinstance(row.value, Blank):
                yield row.value.columns, unconverted(number, row._replace(value=RowError("it is blank")))
                continue
            own = row.value if isinstance(row.value, dict) else {}
            made = _transformed(row, function)
            for each in made:
                if isinstance(each.value, dict):
                    record = self._record(number, each)
                    added = {name: cell for name, cell in each.value.items() if name not in own}
                    yield own | added if len(made) > 1 else own, record
                else:
                    yield own, unconverted(number, each)

    def _record(self, number: int, row: Row) -> Record:
        column = self._trained.columns.get("context") if self._trained else None
        if column and is_empty(row.value, column) and self._is_needed(column):
            problem = RowError(f"it has no {excerpt(column)}, which every trained prompt had")
            return unconverted(number, row._replace(value=problem))
        return self._converter.record(number, row._replace(value=_with_stand_in(row.value)))


def _with_stand_in(row: dict[str, Any]) -> dict[str, Any]:
    return row | {_STAND_IN: _STAND_IN_TEXT}


class _AnyColumn(dict[str, Any]):
    """A row in which a column that is missing reads as a NUL character."""

    def __missing__(self, _: str) -> str:
        return "\0"


def _transformed(row: Row, function: UserFunction | None) -> list[Row]:
    """The function gets a copy, since the row's own columns are written out as they were."""
    if not function:
        return [row]
    made = transformed(row._replace(value=deepcopy(row.value)), function)
    if isinstance(row.value, dict) and isinstance(made[0].value, RowError):
        # It may only lack the answer. Whatever it makes of a column that is not there is taken out again.
        again = transformed(row._replace(value=_AnyColumn(deepcopy(row.value))), function)
        if isinstance(again[0].value, dict):
            return [each._replace(value=_without_nul(each.value)) for each in again]
    return made


def _without_nul(row: dict[str, Any]) -> dict[str, Any]:
    """Without each column that holds a NUL. A chat loses only its last message, if that is the one."""

    def holds_nul(value: Any) -> bool:
        return "\\u0000" in json.dumps(value, default=str)

    cut = {name: cell[:-1] for name, cell in row.items() if isinstance(cell, list) and holds_nul(cell[-1:])}
    return {name: cell for name, cell in (row | cut).items() if cell != [] and not holds_nul(cell)}


def _sample(rows: list[Row], function: UserFunction | None) -> Sample:
    made = [each for row in rows for each in _transformed(row, function)]
    if not (usable := [row for row in made if isinstance(row.value, dict)]):
        raise RowError(f"{made[0].place}: {getattr(made[0].value, 'reason', made[0].value)}")
    return Sample([row._replace(value=_with_stand_in(row.value)) for row in usable])


def _choose_reading(
    rows: list[Row], trained: Sequence[TrainedSource], given: SourceSettings, has_title: bool
) -> _Reading:
    """The run's own columns where the rows have them, and else whatever column is known to hold a prompt."""
    settings = given if given.system else given.model_copy(update={"system": trained[0].settings.system})
    why_not = ""
    for source in () if names_its_prompt(given) else trained:
        try:
            function = _transform_of(source.settings)
            sample = _sample(rows, function)
        except RowError as error:
            why_not = why_not or f"the run's transform fails on these rows ({error})"
            continue
        mapping = _trained_mapping(source, sample)
        if lacking := _lacking_column(source, sample, given, is_read_alike=bool(mapping)):
            why_not = why_not or f"the rows have no {excerpt(lacking)}, which every trained prompt had"
        elif mapping:
            system = {"system": given.system} if given.system else {}
            return _Reading(mapping, source.settings.model_copy(update=system), function, source)
        elif source.settings.prompt or function:
            why_not = why_not or "these rows lack the columns that the run made its prompts from"
    try:
        function = _transform_of(given)
        mapping = _known_mapping(_sample(rows, function), given, why_not, has_title)
    except RowError as error:
        raise InputError(f"{error}.") from None
    if why_not:
        used = next(
            mapping.columns[field] for field in (*PROMPT_FIELDS, "chosen") if field in mapping.columns
        )
        flag = quoted(f"{'messages' if 'messages' in mapping.columns else 'prompt'}={used}")
        # Python's `predict` takes a text as the whole prompt only where there is no form to put it into.
        has_form = all(source.settings.prompt for source in trained)
        in_python = "" if has_form else " (in Python, give its values in place of the rows)"
        raise InputError(
            f"{rows[0].place}: {why_not}. Add what is missing. Or, if the column {excerpt(used)} holds the "
            f"whole prompt, add --columns {flag}{in_python}."
        )
    return _Reading(mapping, settings, function)


def _lacking_column(
    source: TrainedSource, sample: Sample, given: SourceSettings, is_read_alike: bool
) -> str | None:
    """A column that every trained prompt had, and that these rows have nothing in place of."""
    names = set(map(normalized, sample.names))
    for field, others in _PARTS_OF_PROMPTS.items():
        column = source.columns.get(field)
        if not column or any(lookup(row, column) is not ABSENT for row in sample.values):
            continue
        if not is_read_alike and not names.isdisjoint(others):  # the rows are read by their own format
            continue
        if field == "system" and (given.system or source.settings.system):
            continue
        # A system prompt that all rows share is saved with the model, and needs no column.
        if every_prompt_had(source, column, must_vary=field == "system", if_unknown=field == "context"):
            return column
    return None


def _transform_of(settings: SourceSettings) -> UserFunction | None:
    if not settings.transform:
        return None
    if not is_loadable(settings.transform):
        raise RowError("it was given as a Python function, which only that process had")
    say(f"Reading the rows runs {shown_name(settings.transform)}, which data.transform names.")
    return load_function(settings.transform, "data.transform")


def _trained_mapping(source: TrainedSource, sample: Sample) -> ColumnMapping | None:
    def is_there(path: str) -> bool:
        return any(lookup(row, path) is not ABSENT for row in sample.values)

    form, template = _FORMATS.get(source.format.partition(", ")[0]), source.settings.prompt
    if form is None or form.name.startswith("oasst"):
        return None
    templates = {"prompt": ColumnTemplate(template, "prompt", sample.values)} if template else {}
    columns = {field: column for field, column in source.columns.items() if field not in templates}
    needed = [column for field, column in columns.items() if field in PROMPT_FIELDS]
    needed += [path for each in templates.values() for path in each.paths]
    needed = needed or [columns[field] for field in ("context", "chosen") if field in columns][:1]
    if not all(map(is_there, needed)):
        return None
    return _without_answers(ColumnMapping(form, columns, templates))


def _known_mapping(sample: Sample, given: SourceSettings, why_not: str, has_title: bool) -> ColumnMapping:
    """A format that the rows fit, as they are or with an answer added. Or else their only column."""
    check_settings(given)
    if given.prompt:
        ColumnTemplate(given.prompt, "prompt", sample.values).refuse_mistakes(
            sample.values, sample.usual.place
        )
    answered = given.model_copy(update={"columns": given.columns | {"completion": _STAND_IN}})
    found = fitting_mappings(sample, given)
    if not found or found[0].format.name == "text":
        found = fitting_mappings(sample, answered) or found
    first, *others = map(_without_answers, found) if found else [None]
    names = [name for name in sample.names if name != _STAND_IN]
    if first and all(other and other.columns == first.columns for other in others):
        if not (problem := why_not_left_out(names, first.columns.values(), first, sample, given, "prompts")):
            return first
        why_not = problem
    if absent := [name for name in given.columns.values() if name and name not in names]:
        why_not = f"no column is named {excerpt(absent[0])}"
    elif has_title:  # in a list of texts, the first one with a comma passes for the header
        why_not = why_not or "the header is unclear. If each line is one prompt, save the file as .txt"
    elif len(names) == 1 and not (given.columns or why_not):
        return ColumnMapping(_FORMATS["prompt_completion"], {"prompt": names[0], "completion": _STAND_IN})
    listed = ", ".join(excerpt(name, 30) for name in names[:30])
    raise InputError(
        f"{sample.usual.place}: {why_not or 'it is not clear which column is the prompt'}. The columns are "
        f"{listed}. Name the prompt's with --columns prompt=NAME, or join some with --prompt '{{a}} {{b}}'."
    )


def _without_answers(mapping: ColumnMapping) -> ColumnMapping:
    """The same prompts, with the stand-in as every answer."""
    form, columns = mapping.format, mapping.columns
    kept = {field: column for field, column in columns.items() if field not in _ANSWER_FIELDS}
    kept |= {"label": "", "reasoning": ""}
    if form.name == "preference" and not kept.keys() & {"prompt", "context"} and not mapping.templates:
        return ColumnMapping(_FORMATS["messages"], kept | {"messages": columns["chosen"]})
    answers = dict.fromkeys((field for field in form.required if field in _ANSWER_FIELDS), _STAND_IN)
    if form.name in ("tool_calls", "comparison"):
        form, answers = _FORMATS["prompt_completion"], {"completion": _STAND_IN}
    return replace(mapping, format=form, columns=kept | answers)


def _with_fillable_system(settings: SourceSettings, sample: Sample) -> SourceSettings:
    """Refuse a system prompt that needs a column which the rows lack, unless it has a default."""
    system = settings.system
    if isinstance(system, SystemByColumn):
        paths = [system.column]
    else:
        paths = ColumnTemplate(system, "system", sample.values).paths if system else []
    for path in paths:
        if all(lookup(row, path) is ABSENT for row in sample.values):
            if isinstance(system, SystemByColumn) and system.default is not None:
                return settings.model_copy(update={"system": None})  # the Prompter adds the default
            raise InputError(
                f"{sample.usual.place}: the rows have no {excerpt(path)}, which the system prompt is made "
                "from. Add that column, or give one system prompt for all rows with --data.system TEXT."
            )
    return settings
