"""Reading rows to predict on. They need no answers, and are read like the training rows if possible."""

import json
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from looptrain.config.schema import SourceConfig, SourceSettings, SystemByColumn
from looptrain.data.formats.chats import chat, pair
from looptrain.data.formats.converter import RowConverter, unconverted
from looptrain.data.formats.detect import UnclearColumns, why_not_one
from looptrain.data.formats.images import has_images, with_images_placed
from looptrain.data.formats.known_formats import FORMATS, TREE_FORMATS
from looptrain.data.formats.leftovers import why_not_left_out
from looptrain.data.formats.mappings import (
    ColumnMapping,
    NoMapping,
    Sample,
    fitting_mappings,
    image_columns,
    with_column_names,
    with_images_named,
)
from looptrain.data.formats.records import ChatRecord, ErrorRecord, Record
from looptrain.data.formats.row_kinds import for_an_environment
from looptrain.data.formats.templates import ColumnTemplate
from looptrain.data.formats.texts import text
from looptrain.data.formats.transform import one_for_each_question, transformed, with_columns
from looptrain.data.read.cells import excerpt
from looptrain.data.read.known_columns import PROMPTS, KnownColumns, is_in, named_paths, normalized, values_at
from looptrain.data.read.row import Passage, Row, RowError
from looptrain.data.read.sources import Source, SourceFiles, find_source
from looptrain.data.source_records import DETECTION_ROWS, SAMPLE_ROWS, Format1Converter
from looptrain.errors import InputError
from looptrain.storage.tables import as_json
from looptrain.terminal import quoted, say
from looptrain.user_code import UserFunction, is_loadable, load_function, shown_name

_PROMPT_FIELDS = ("prompt", "messages", "text", "segments", "input_ids")
_ANSWER_FIELDS = {"completion", "chosen", "rejected", "answers", "tool_calls", "reasoning", "label", "weight"}
_ANSWER_FIELDS |= {"answer_a", "answer_b", "winner"}
# Fields that are part of a prompt, each with the usual names of the columns that can supply it.
_PARTS_OF_PROMPTS = {
    "context": ("context", "passage", "input", "messages", "conversations"),
    "system": ("system", "system_prompt", "messages", "conversations"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "options": ("options", "choices"),
}
_FORMATS = {form.name: form for form in FORMATS if form.name not in TREE_FORMATS}


class TrainedSource(NamedTuple):
    """How a run read one of its sources."""

    path: str
    settings: SourceSettings
    format: str
    columns: dict[str, str]
    stored_format: int | None = None
    takes_images: bool = False  # its model does, even if it was tuned on text
    has_environment: bool = False


def find_prompt_files(path: str, trained: Sequence[TrainedSource], given: SourceSettings) -> SourceFiles:
    """Find the files of `path`. A table's header is the first line that names any column for a prompt."""
    named = [*given.columns.values(), *named_paths(given.prompt)]
    named += [column for source in trained for column in source.columns.values()]
    names = frozenset(map(normalized, [*named, *PROMPTS, *_PROMPT_FIELDS, "instruction", "input"]))
    source = Source(SourceConfig(path=path, **given.model_dump(include=set(SourceSettings.model_fields))))
    return find_source(source, KnownColumns([[names]]))


def rows_in(files: SourceFiles) -> Iterator[Row]:
    """Each row as it was saved. A text file has a prompt on each line."""
    for open_file in files.openers:
        for row in _in_lines(open_file().rows):
            yield from one_for_each_question(with_columns(row))


def _in_lines(rows: Iterator[Row]) -> Iterator[Row]:
    """Turn a text file's passages into a row for each line. Other rows pass through."""
    unfinished, blanks = "", 0
    for row in rows:
        if not isinstance(row.value, Passage):
            yield row
            continue
        *lines, unfinished = (unfinished + row.value.text + ("\n" if row.value.is_last else "")).split("\n")
        for line in lines:
            if line.strip():
                yield Row(row.place, {"prompt": line}, blank_rows_before=blanks)
            blanks = 0 if line.strip() else blanks + 1


def whole_prompt(row: Row) -> Record:
    """The record for a prompt that is given from Python as a text, or as a list of messages."""
    try:
        if not isinstance(row.value, str | list):
            raise RowError("it is neither a text nor a list of messages. Do not mix those with rows")
        record = chat({"messages": row.value}) if isinstance(row.value, list) else text({"text": row.value})
        if isinstance(record, ChatRecord) and has_images(record.messages):
            record = replace(record, messages=with_images_placed(record.messages, [], Path()))
    except RowError as error:
        return unconverted(0, row._replace(value=error))
    if isinstance(record, ChatRecord) and record.messages and record.messages[0]["role"] == "system":
        record = replace(record, system=record.messages[0]["content"], messages=record.messages[1:])
    return replace(record, place=row.place)


def names_its_prompt(given: SourceSettings) -> bool:
    """Whether the flags of `predict` say how to make the prompts. The run's settings are then not used."""
    return bool(given.columns or given.prompt or given.transform)


class PromptReader:
    """Yields each row's original columns, which are copied to the output, and the record of its prompt."""

    def __init__(
        self,
        open_rows: Callable[[], Iterator[Row]],
        trained: Sequence[TrainedSource],
        given: SourceSettings,
        has_title: bool = False,
    ) -> None:
        """`given` has the flags of `predict`. `has_title` says that lines above a header were skipped."""
        head = list(islice(open_rows(), DETECTION_ROWS))
        if not (rows := [row for row in head if isinstance(row.value, dict)]):
            raise InputError(f"{head[0].place}: {head[0].value}." if head else "The data has no rows.")
        self._of_the_run = trained[0] if trained[0].has_environment and not names_its_prompt(given) else None
        if self._of_the_run and not self._of_the_run.settings.transform:
            rows = [for_an_environment(row, self._of_the_run.settings) for row in rows]
        mapping, sample, function, source = _choose_mapping(rows, trained, given, has_title)
        system = _checked_system(given.system or (source or trained[0]).settings.system, sample)
        converter = Format1Converter if trained[0].stored_format == 1 else RowConverter
        self._converter = converter(mapping, SourceSettings(system=system), sample, "answers")
        self._open_rows, self._transform, self._keeps_broken = open_rows, function, given.bad_rows == "skip"
        self._keeps_columns = trained[0].has_environment
        self._context = source.columns.get("context", "") if source else ""
        self._is_needed = cache(partial(_every_prompt_had, source))
        # An interrupted `predict` continues only if this, and so the way of making prompts, is the same.
        self.key = repr([source, system, given, mapping.columns, function and function.digest])

    def __iter__(self) -> Iterator[tuple[dict[str, Any], Record]]:
        # Load the transform again, since it may have kept state from the rows that were sampled.
        function = self._transform and load_function(self._transform.name, "data.transform")
        for number, row in enumerate(self._open_rows(), 1):
            if isinstance(row.value, RowError) and not self._keeps_broken:
                raise InputError(
                    f"{row.place}: {row.value}. Or add --data.bad_rows skip, which leaves that row empty."
                )
            own = row.value if isinstance(row.value, dict) else {}
            for _ in range(row.blank_rows_before):  # so that each answer is on the same line as its prompt
                yield dict.fromkeys(own, ""), ErrorRecord("it is blank", place=f"the row above {row.place}")
            for each in (made := _transformed(row, function)):
                added = {k: v for k, v in each.value.items() if k not in own} if len(made) > 1 else {}
                yield own | added, self._record(number, each)

    def _record(self, number: int, row: Row) -> Record:
        column = self._context
        lacks_context = isinstance(row.value, dict) and not values_at(column, [row.value])
        if column and lacks_context and self._is_needed(column):
            problem = f"it has no {excerpt(column)}, which every trained prompt had"
            return ErrorRecord(problem, number=number, place=row.place)
        row = for_an_environment(row, self._of_the_run.settings) if self._of_the_run else row
        record = self._converter.record(number, row)
        if self._keeps_columns and isinstance(row.value, dict):
            return replace(record, row_json=as_json({"columns": row.value}))
        return record


def _choose_mapping(
    rows: list[Row], trained: Sequence[TrainedSource], given: SourceSettings, has_title: bool
) -> tuple[ColumnMapping, Sample, UserFunction | None, TrainedSource | None]:
    """The columns of one of the run's sources if the rows have them, or else any column known as a prompt.

    Also returns the rows after the transform, that transform, and the source that they are read like.
    """
    why_not = ""  # why the rows cannot be read like the run's
    for source in () if names_its_prompt(given) else trained:
        try:
            function = _transform_of(source.settings)
            sample = _sample(rows, function)
        except RowError as error:
            why_not = why_not or f"the run's transform fails on these rows ({error})"
            continue
        if source.takes_images and source.settings.columns.get("images") != "":
            found = image_columns(
                sample, [column for key, column in source.columns.items() if key != "images"]
            )
            if len(found) == 1 and not is_in(source.columns.get("images", ""), sample.values):
                source = source._replace(columns=source.columns | {"images": found[0]})
        mapping = _trained_mapping(source, sample)
        if lacking := _lacking_column(source, sample, given, is_read_alike=bool(mapping)):
            why_not = why_not or f"the rows have no {excerpt(lacking)}, which every trained prompt had"
        elif mapping:
            _refuse_unasked_questions(mapping, sample, rows[0].place)
            return mapping, sample, function, source
        elif source.settings.prompt or function:
            why_not = why_not or "these rows lack the columns that the run made its prompts from"
    try:
        function = _transform_of(given)
        sample = _sample(rows, function)
    except RowError as error:
        raise InputError(f"{error}.") from None
    mapping = _known_mapping(sample, given, why_not, has_title)
    if why_not:
        field = next(field for field in _PROMPT_FIELDS if field in mapping.columns)
        flag = quoted(f"{'messages' if field == 'messages' else 'prompt'}={mapping.columns[field]}")
        # In Python, `predict` takes a text as the whole prompt, unless the run has a template to put it in.
        has_template = all(source.settings.prompt for source in trained)
        in_python = "" if has_template else " (in Python, give its values in place of the rows)"
        raise InputError(
            f"{rows[0].place}: {why_not}. Add what is missing. Or, if the column "
            f"{excerpt(mapping.columns[field])} holds the whole prompt, add --columns {flag}{in_python}."
        )
    # A list of choices is read as a context by default. A run that had lettered options needs them here too.
    has_letters = any("options" in source.columns for source in trained) and "context" not in given.columns
    if has_letters and sample.options and mapping.columns.get("context") == sample.options.list_column:
        mapping.columns["options"] = mapping.columns.pop("context")
    return mapping, sample, function, None


def _refuse_unasked_questions(mapping: ColumnMapping, sample: Sample, place: str) -> None:
    """Refuse rows whose question would stand beside the answer to another one."""
    template = mapping.templates.get("prompt")
    asks_the_rows = (
        "prompt" in mapping.columns or "messages" in mapping.columns or (template and template.paths)
    )
    questions = [name for name in sample.filled if normalized(name) in PROMPTS]
    if questions and "images" in mapping.columns and not asks_the_rows:
        raise InputError(
            f"{place}: the run asked the same of every image, and these rows have {excerpt(questions[0])}. "
            f"To ask that, add --columns {quoted(f'prompt={questions[0]}')} (in Python, give messages in "
            "place of rows). Otherwise remove the column, or give the question as --prompt TEXT."
        )


def _trained_mapping(source: TrainedSource, sample: Sample) -> ColumnMapping | None:
    """The mapping that the run used, if the rows have the columns of its prompt."""
    if not (form := _FORMATS.get(source.format.partition(", ")[0])):
        return None
    template = source.settings.prompt
    templates = {"prompt": ColumnTemplate(template, "prompt", sample.values)} if template else {}
    columns = {field: column for field, column in source.columns.items() if field not in templates}
    off = {field for field, column in source.settings.columns.items() if not column}
    off |= {"context"} - columns.keys() if source.has_environment else set()
    mapping = _without_answers(ColumnMapping(form, columns, templates, off))
    needed = [column for field, column in mapping.columns.items() if field in _PROMPT_FIELDS]
    needed += [path for each in templates.values() for path in each.paths]
    return mapping if all(is_in(path, sample.values) for path in needed) else None


def _known_mapping(sample: Sample, given: SourceSettings, why_not: str, has_title: bool) -> ColumnMapping:
    """A format that the rows fit, with or without an answer. Or else their only column."""
    try:
        given = with_images_named(given, sample)
    except NoMapping as error:
        raise UnclearColumns(str(error), sample, given, "prompts").with_flags() from None
    found = fitting_mappings(sample, given)
    if not found or found[0].format.name == "text":
        unanswered = with_column_names(given, given.columns | {"completion": ""})
        found = fitting_mappings(sample, unanswered) or found
    found = [_without_answers(mapping) for mapping in found if mapping.format.name not in TREE_FORMATS]
    if found and all(mapping.columns == found[0].columns for mapping in found):
        used = found[0].columns.values()
        if not (problem := why_not_left_out(sample.names, used, found[0], sample, given, "prompts")):
            return found[0]
    elif has_title:  # in a file with a text on each line, the first that has a comma looks like a header
        problem = why_not or "the header is unclear. If each line is one prompt, save the file as .txt"
    elif len(sample.names) == 1 and not (given.columns or why_not):
        return _without_answers(ColumnMapping(_FORMATS["prompt_completion"], {"prompt": sample.names[0]}))
    else:
        problem = why_not or why_not_one(found, sample, given)
    raise UnclearColumns(problem, sample, given, "prompts").with_flags()


def _without_answers(mapping: ColumnMapping) -> ColumnMapping:
    """The mapping, changed to read only the prompt."""
    form, off = mapping.format, {*mapping.off, *_ANSWER_FIELDS}
    columns = {field: column for field, column in mapping.columns.items() if field not in _ANSWER_FIELDS}
    templates = {field: each for field, each in mapping.templates.items() if field == "prompt"}
    if form.name == "preference" and "prompt" not in columns | templates:
        if "context" not in columns:  # the chosen answer is a whole chat
            form, columns["messages"] = _FORMATS["messages"], mapping.columns["chosen"]
        else:
            columns["prompt"] = columns.pop("context")
    if form.required.keys() & {"chosen", "winner", "tool_calls"}:
        form = replace(form, to_record=pair)
    return ColumnMapping(form, columns, templates, off)


def _lacking_column(
    source: TrainedSource, sample: Sample, given: SourceSettings, is_read_alike: bool
) -> str | None:
    """A column that every trained prompt had, and that these rows lack under any usual name."""
    names = set(map(normalized, sample.names))
    for field, others in _PARTS_OF_PROMPTS.items():
        column = source.columns.get(field)
        if not column or is_in(column, sample.values):
            continue
        if not is_read_alike and not names.isdisjoint(others):  # another format may supply the field
            continue
        if field == "system" and (given.system or source.settings.system):
            continue
        # A system prompt that all rows share is saved with the model, and needs no column.
        if _every_prompt_had(source, column, must_vary=field == "system", if_unknown=field == "context"):
            return column
    return None


def _every_prompt_had(
    source: TrainedSource | None, column: str, must_vary: bool = False, if_unknown: bool = False
) -> bool:
    """Whether all training rows have a value in this column, or `if_unknown` if they cannot be read."""
    if not source:
        return False
    limit = source.settings.limit or SAMPLE_ROWS
    settings, values = source.settings.model_copy(update={"limit": limit}), set()
    try:
        function = settings.transform and load_function(settings.transform, "data.transform")
        for row in islice(rows_in(find_prompt_files(source.path, [source], settings)), limit):
            for each in transformed(row, function) if function else [row]:
                if isinstance(each.value, dict):
                    if not (found := values_at(column, [each.value])):
                        return False
                    values.add(hash(repr(found)))
    except InputError:
        return if_unknown
    return len(values) > 1 if must_vary else bool(values)


def _checked_system(system: str | SystemByColumn | None, sample: Sample) -> str | SystemByColumn | None:
    """Refuse a system prompt that needs a column which the rows lack, unless it has a default."""
    if isinstance(system, SystemByColumn):
        if system.default is not None and not is_in(system.column, sample.values):
            return None  # the Prompter adds the default
        paths = [system.column]
    else:
        paths = ColumnTemplate(system or "", "system", sample.values).paths
    if lacking := [path for path in paths if not is_in(path, sample.values)]:
        raise InputError(
            f"{sample.usual.place}: the rows have no {excerpt(lacking[0])}, which the system prompt is made "
            "from. Add that column, or give one system prompt for all rows with --data.system TEXT."
        )
    return system


def _transform_of(settings: SourceSettings) -> UserFunction | None:
    if not settings.transform:
        return None
    if not is_loadable(settings.transform):
        raise RowError("it was given from Python, and cannot be loaded from a file")
    say(f"Reading the rows runs {shown_name(settings.transform)}, which data.transform names.")
    return load_function(settings.transform, "data.transform")


def _sample(rows: list[Row], function: UserFunction | None) -> Sample:
    made = [each for row in rows for each in _transformed(row, function)]
    if not (usable := [row for row in made if isinstance(row.value, dict)]):
        raise RowError(f"{made[0].place}: {getattr(made[0].value, 'reason', made[0].value)}")
    return Sample(usable)


def _transformed(row: Row, function: UserFunction | None) -> list[Row]:
    """Apply the transform to a copy, since the row's own columns are written out as they were."""
    if not function:
        return [row]
    made = transformed(row._replace(value=deepcopy(row.value)), function)
    if isinstance(row.value, dict) and isinstance(made[0].value, RowError):
        # It may only have failed because the answer is missing. Retry with a placeholder, then remove that.
        again = transformed(row._replace(value=_AnyColumn(deepcopy(row.value))), function)
        if isinstance(again[0].value, dict):
            return [each._replace(value=_without_nul(each.value)) for each in again]
    return made


class _AnyColumn(dict[str, Any]):
    """A row in which a column that is missing reads as a NUL character."""

    def __missing__(self, _: str) -> str:
        return "\0"


def _without_nul(row: dict[str, Any]) -> dict[str, Any]:
    """Remove each column that holds a NUL. A chat whose last message holds it loses only that message."""

    def holds_nul(value: Any) -> bool:
        return "\\u0000" in json.dumps(value, default=str)

    cut = {name: cell[:-1] for name, cell in row.items() if isinstance(cell, list) and holds_nul(cell[-1:])}
    return {name: cell for name, cell in (row | cut).items() if cell != [] and not holds_nul(cell)}
