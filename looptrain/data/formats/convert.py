"""Turning the rows of one file into records."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from looptrain.config.schema import RowKind, SourceSettings
from looptrain.data.formats.columns.ask import ask
from looptrain.data.formats.columns.detect import Doubt, detect
from looptrain.data.formats.columns.mappings import ColumnMapping, Sample
from looptrain.data.formats.columns.notices import structure_as_text, unused_context
from looptrain.data.formats.columns.paths import root_of
from looptrain.data.formats.columns.templates import named_paths
from looptrain.data.formats.converter import RowConverter, names_its_classes, unconverted
from looptrain.data.formats.records import Record
from looptrain.data.formats.row_kinds import (
    NO_ANSWER,
    NO_ANSWER_COLUMN,
    checked_tokens,
    refuse_unsuited,
    with_reference_named,
)
from looptrain.data.read.cells import excerpt
from looptrain.data.read.row import MAX_ROW_CHARACTERS, LeftOut, Notice, Passage, Row, RowError, size_of
from looptrain.errors import InputError

SAMPLE_ROWS = 100  # how many rows the format is detected from
_MOST_ROWS_HELD = 10_000  # with the broken ones between them


@dataclass(frozen=True)
class FileFormat:
    """What was detected in one file, for the report."""

    name: str
    columns: dict[str, str] = field(default_factory=dict)  # the column or template of each field
    unused_columns: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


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
        self._is_format_1 = stored_format == 1
        self._rows, self._settings, self._kind = rows, settings, kind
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
                    refuse_unsuited(self._kind, None, row.place)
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
        sample, settings, kind = Sample(rows_with_columns), self._settings, self._kind
        if kind == "prompts" and not self._is_format_1:
            settings = self._settings = with_reference_named(settings, sample)
        rows: Iterator[tuple[int, Row]] = chain(head, self._rows)
        mapping = detect(sample, settings)
        # A question that is read without its options must still be asked about.
        may_lack_answers = kind == "prompts" and (not sample.options or settings.prompt or settings.columns)
        if may_lack_answers and (isinstance(mapping, Doubt) or mapping.format.name == "text"):
            answered = Sample(list(map(_with_no_answer, sample.rows)))
            named = settings.model_copy(
                update={"columns": {"completion": NO_ANSWER_COLUMN} | settings.columns}
            )
            if not isinstance(bare := detect(answered, named), Doubt):
                mapping, rows = bare, ((number, _with_no_answer(row)) for number, row in rows)
        if isinstance(mapping, Doubt):
            raise ask(mapping, sample, settings)
        refuse_unsuited(kind, mapping, sample.usual.place)
        self.converter = converter = RowConverter(
            mapping, settings, sample.values, self._verdicts, kind, self._is_format_1
        )
        self.format = _described(mapping, sample, settings, self._verdicts, kind)
        records = mapping.format.combine_rows(converter.record(*each) for each in rows)
        is_tokenized = mapping.format.name == "tokenized"
        yield from (checked_tokens(record, kind) for record in records) if is_tokenized else records

    def _refuse_columns_of_a_text(self, row: Row) -> None:
        settings = self._settings
        named = {"prompt": settings.prompt, "completion": settings.completion}
        named["split_by"] = settings.split_by if settings.split_by != "prompt" else None
        if key := next((key for key, value in named.items() if value), None):
            raise InputError(f"{row.place}: data.{key} names columns, and a text file has none. Remove it.")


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
    paths += named_paths(settings.system) if isinstance(settings.system, str) else []
    paths += [settings.split_by] if settings.split_by else []
    names = dict.fromkeys(name for row in sample.values for name in row if name.strip())
    used = {root[0] for path in paths if (root := root_of(path, names))}
    notices = [
        kind == "answers" and mapping.format.notice and Notice("format", mapping.format.notice),
        unused_context(mapping, sample, settings),
        structure_as_text(mapping, sample),
    ]
    return FileFormat(
        name=mapping.format.name,
        columns={field: template.text for field, template in mapping.templates.items()} | columns,
        unused_columns=[name for name in names if name not in used and kind != "prompts"],  # rewards get all
        notices=[notice for notice in notices if notice],
    )
