"""Turning the rows of one file into records."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from looptrain.config.schema import RowKind, SourceSettings, SystemByColumn
from looptrain.data.formats.chats import ends_with_a_prompt
from looptrain.data.formats.columns.ask import ask
from looptrain.data.formats.columns.detect import NoReading, detect, why_no_text
from looptrain.data.formats.columns.leftovers import why_not_left_out
from looptrain.data.formats.columns.mappings import ColumnMapping, Sample
from looptrain.data.formats.columns.paths import root_of
from looptrain.data.formats.columns.templates import named_paths
from looptrain.data.formats.converter import RowConverter, names_its_classes, unconverted
from looptrain.data.formats.records import DroppedRecord, ErrorRecord, Record
from looptrain.data.formats.row_kinds import NO_ANSWER, NO_ANSWER_COLUMN, checked_tokens, with_reference_named
from looptrain.data.read.cells import excerpt, is_blank
from looptrain.data.read.row import MAX_ROW_CHARACTERS, LeftOut, Notice, Passage, Row, RowError, size_of
from looptrain.errors import InputError

SAMPLE_ROWS = 100  # how many rows the format is detected from
_MOST_ROWS_HELD = 10_000  # with the broken ones between them
_UNEVEN_ROWS = (
    "The rows differ in their columns. A template needs its columns in every row, so put the rows that have "
    "them in a file of their own, and list both files in [[data.sources]]"
)
_NEEDS = {
    "pairs": "a chosen and a rejected answer in each row",
    "labelled": "a label that says whether each answer is good, or a chosen and a rejected answer",
    "prompts": "a prompt in each row",
}


@dataclass(frozen=True)
class FileFormat:
    """What was detected in one file, for the report."""

    name: str
    columns: dict[str, str] = field(default_factory=dict)  # the column or template of each field
    unused_columns: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    prompt_form: list[str] = field(default_factory=list)  # as `Prompting.form`


class FileRecords:
    """A file's records, made on demand from its numbered rows. With `verdicts`, a false label drops a row."""

    def __init__(
        self,
        rows: Iterator[tuple[int, Row]],
        settings: SourceSettings,
        verdicts: bool = True,
        kind: RowKind = "answers",
        stored_format: int | None = None,
    ) -> None:
        self._rows, self._settings, self._is_format_1 = rows, settings, stored_format == 1
        self._takes_prompts = kind in ("prompts", "answers_or_prompts")
        self._kind: RowKind = "answers" if kind == "answers_or_prompts" else kind
        self._verdicts = verdicts and kind != "prompts"  # beside a prompt, a label is likelier its answer
        # Both are known once the first record has been made. A file with no rows has neither.
        self.format: FileFormat | None = None
        self.converter: RowConverter | None = None

    def __iter__(self) -> Iterator[Record]:
        head: list[tuple[int, Row]] = []
        rows_with_columns: list[Row] = []
        characters = 0
        for number, row in self._rows:
            if isinstance(row.value, dict):
                rows_with_columns.append(row)
                characters += size_of(row.value)
            elif not head:
                if isinstance(row.value, Passage):
                    self._refuse_columns_of_a_text(row)
                    self.format = FileFormat("document")
                yield unconverted(number, row)
                continue
            head.append((number, row))
            stops_the_run = isinstance(row.value, RowError) and self._settings.bad_rows == "error"
            is_enough = len(rows_with_columns) == SAMPLE_ROWS or len(head) == _MOST_ROWS_HELD
            if stops_the_run or is_enough or characters > MAX_ROW_CHARACTERS:
                break
        if not head:
            return
        sample, settings = Sample(rows_with_columns), self._settings
        if self._kind == "prompts" and not self._is_format_1:
            settings = with_reference_named(settings, sample)
        try:
            mapping = self._mapping(sample, settings)
        except NoReading as problem:
            raise ask(str(problem), sample, settings, self._kind) from None
        kind = self._kind
        self.converter = RowConverter(
            mapping, settings, sample.values, self._verdicts, kind, self._is_format_1
        )
        self.format = _described(mapping, sample, settings, self._verdicts, kind)
        records = mapping.format.combine_rows(
            self._converted(chain(head, self._rows), mapping, self.converter, sample)
        )
        is_tokenized = mapping.format.name == "tokenized"
        yield from (checked_tokens(record, kind) for record in records) if is_tokenized else records

    def _mapping(self, sample: Sample, settings: SourceSettings) -> ColumnMapping:
        """The reading that suits the method. Where prompts alone may serve, it also settles the kind."""
        kind = self._kind
        try:
            mapping = detect(sample, settings, kind, self._is_format_1)
        except NoReading:
            if not (bare := self._prompts_alone(sample, settings)):
                raise
            mapping = bare
        if kind == "prompts" and mapping.format.name == "text":
            mapping = self._prompts_alone(sample, settings) or mapping
        chats = sample.at(mapping.columns["messages"]) if "messages" in mapping.columns else []
        is_unanswered = bool(chats) and all(map(ends_with_a_prompt, chats)) and not self._is_format_1
        if self._takes_prompts and (is_unanswered or NO_ANSWER_COLUMN in mapping.columns.values()):
            self._kind, self._verdicts = "prompts", False
        if not _suits(self._kind, mapping):
            raise NoReading(f"these rows read as {mapping.format.name}, and the method needs {_NEEDS[kind]}")
        if not self._is_format_1 and (no_text := why_no_text(mapping, sample, settings, self._kind)):
            raise NoReading(no_text)
        return mapping

    def _prompts_alone(self, sample: Sample, settings: SourceSettings) -> ColumnMapping | None:
        # A question that is read without its options must still be asked about.
        if self._takes_prompts and (not sample.options or settings.prompt or settings.columns):
            named = settings.model_copy(
                update={"columns": {"completion": NO_ANSWER_COLUMN} | settings.columns}
            )
            with suppress(NoReading):
                return detect(
                    Sample(list(map(_with_no_answer, sample.rows))), named, "prompts", self._is_format_1
                )
        return None

    def _converted(
        self, rows: Iterator[tuple[int, Row]], mapping: ColumnMapping, converter: RowConverter, head: Sample
    ) -> Iterator[Record]:
        """The records. Each column that they leave out is judged, where it first has a value."""

        def check(names: list[str], sample: Sample) -> None:
            settings, used = self._settings, converter.columns_read(sample.usual.value)
            used |= _columns_in_settings(settings, sample.names)
            if sample is not head and sample.options and "options" not in mapping.columns:
                used -= set(sample.options.columns)  # as a context, they would have no letters
            if problem := why_not_left_out(names, used, mapping, sample, settings, self._kind):
                if any(row.keys() != sample.usual.value.keys() for row in head.values):
                    problem += f". {_UNEVEN_ROWS}"
                raise ask(problem, sample, settings, self._kind)

        judged, lacks_answers = set(head.filled), NO_ANSWER_COLUMN in mapping.columns.values()
        if not self._is_format_1:
            check(head.filled, head)
        for number, row in rows:
            record = converter.record(number, _with_no_answer(row) if lacks_answers else row)
            is_read = not (self._is_format_1 or isinstance(record, ErrorRecord | DroppedRecord))
            if is_read and not row.value.keys() <= judged:
                new = [name for name in row.value if name not in judged and not is_blank(row.value[name])]
                if new:
                    check(new, Sample([row]))
                    judged.update(new)
            yield record

    def _refuse_columns_of_a_text(self, row: Row) -> None:
        if self._kind != "answers":
            raise InputError(f"{row.place}: this is plain text, and the method needs {_NEEDS[self._kind]}.")
        settings = self._settings
        named = {"prompt": settings.prompt, "completion": settings.completion}
        named["split_by"] = settings.split_by if settings.split_by != "prompt" else None
        if key := next((key for key, value in named.items() if value), None):
            raise InputError(f"{row.place}: data.{key} names columns, and a text file has none. Remove it.")


def _suits(kind: RowKind, mapping: ColumnMapping) -> bool:
    name = mapping.format.name
    if kind == "prompts":
        return name not in ("text", "segments", "oasst", "oasst_trees")
    is_labelled = kind == "labelled" and bool(mapping.columns.get("label"))
    return kind == "answers" or is_labelled or name in ("preference", "comparison", "tokenized")


def _columns_in_settings(settings: SourceSettings, names: Collection[str]) -> set[str]:
    """The columns that `data.system` and `data.split_by` read."""
    system = settings.system
    paths = [system.column] if isinstance(system, SystemByColumn) else named_paths(system)
    return {root[0] for path in [*paths, settings.split_by] if path and (root := root_of(path, names))}


def _with_no_answer(row: Row) -> Row:
    return (
        row._replace(value=row.value | {NO_ANSWER_COLUMN: NO_ANSWER}) if isinstance(row.value, dict) else row
    )


def with_columns(row: Row) -> Row:
    """Give a bare list the column name `messages`, and a bare string the name `text`."""
    if isinstance(row.value, dict | Passage | LeftOut | RowError):
        return row
    if isinstance(row.value, list | str):
        return Row(row.place, {"messages" if isinstance(row.value, list) else "text": row.value})
    return Row(
        row.place, RowError(f"{excerpt(json.dumps(row.value))} is no row. Write an object, or remove it")
    )


def _described(
    mapping: ColumnMapping, sample: Sample, settings: SourceSettings, verdicts: bool, kind: RowKind
) -> FileFormat:
    columns = {
        field: column for field, column in mapping.columns.items() if column not in ("", NO_ANSWER_COLUMN)
    }
    if (not verdicts or names_its_classes(sample.values)) and "label" not in settings.columns:
        columns.pop("label", None)
    paths = [*columns.values(), *(path for template in mapping.templates.values() for path in template.paths)]
    names = dict.fromkeys(name for row in sample.values for name in row if name.strip())
    used = {root[0] for path in paths if (root := root_of(path, names))}
    used |= _columns_in_settings(settings, names)
    notice = mapping.format.notice if kind == "answers" else None
    return FileFormat(
        name=mapping.format.name,
        columns={field: template.text for field, template in mapping.templates.items()} | columns,
        unused_columns=[name for name in names if name not in used and kind != "prompts"],  # rewards get all
        notices=[Notice("format", notice)] if notice else [],
        prompt_form=prompt.around_its_column() if (prompt := mapping.templates.get("prompt")) else [],
    )
