"""Converting rows of one format to records. It does what all formats share: labels, media, system prompts."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from looptrain.config.schema import RowKind, SourceSettings, SystemByColumn
from looptrain.data.formats.chats import Fields, by_winner
from looptrain.data.formats.columns.mappings import ColumnMapping
from looptrain.data.formats.columns.options import letter_of
from looptrain.data.formats.columns.paths import ABSENT, lookup, root_of
from looptrain.data.formats.columns.templates import ColumnTemplate
from looptrain.data.formats.messages.content import media_error, read_system
from looptrain.data.formats.messages.tools import with_call_ids, without_result_tags
from looptrain.data.formats.messages.turns import PARTIAL_WEIGHT
from looptrain.data.formats.openassistant import TreeRecord
from looptrain.data.formats.records import ChatRecord, DroppedRecord, ErrorRecord, PassageRecord, Record
from looptrain.data.formats.row_kinds import as_labelled, as_pair, as_prompt
from looptrain.data.formats.transcripts import with_turns
from looptrain.data.read.cells import (
    SPREADSHEET_ERROR,
    BrokenCell,
    as_bool,
    as_text,
    excerpt,
    is_blank,
    is_missing,
)
from looptrain.data.read.known_columns import normalized
from looptrain.data.read.row import LeftOut, Passage, Row, RowError

BAD_ANSWER = "labelled as a bad answer"


class ClassLabels(Exception):
    """A `label` is neither true nor false. So the column holds classes, and no row may be dropped for it."""


def unconverted(number: int, row: Row) -> Record:
    """The record for a row that has no columns."""
    known: dict[str, Any] = {"number": number, "place": row.place, "changes": row.changes}
    if isinstance(row.value, Passage):
        return PassageRecord(row.value, **known)
    if isinstance(row.value, LeftOut):
        return DroppedRecord(row.value.reason, **known)
    return ErrorRecord(str(row.value), row.value.notice, **known)


def names_its_classes(sample: list[dict[str, Any]]) -> bool:
    """Whether a column gives each label's name, which shows that even 0 and 1 are classes."""
    return any(normalized(name) in ("label_text", "label_name") for name in sample[0])


class RowConverter:
    """Converts rows by one mapping. With `verdicts`, a row whose `label` is false is dropped.

    `is_format_1` gives the records that a run of that stored format was begun on.
    """

    def __init__(
        self,
        mapping: ColumnMapping,
        settings: SourceSettings,
        sample: list[dict[str, Any]],
        verdicts: bool,
        kind: RowKind = "answers",
        is_format_1: bool = False,
    ) -> None:
        self._kind, self._is_format_1, self._first_number = kind, is_format_1, mapping.first_number
        self._format, self._templates = mapping.format, mapping.templates
        self._system_setting = settings.system
        self._split_by = None if settings.split_by == "prompt" else settings.split_by
        self._is_label_named = "label" in settings.columns or kind == "labelled"
        self._columns = {
            f: c for f, c in (settings.columns | mapping.columns).items() if f not in self._templates
        }
        if not (self._is_label_named or (verdicts and not names_its_classes(sample))):
            self._columns["label"] = ""
        if "prompt" in self._templates:
            self._columns.setdefault("context", "")
        self._template_paths = [path for template in self._templates.values() for path in template.paths]
        self._columns_for = lru_cache(maxsize=256)(self._find_columns)
        self._system_template = lru_cache(maxsize=256)(lambda text: ColumnTemplate(text, "system", sample))

    def record(self, number: int, row: Row) -> Record:
        if not isinstance(row.value, dict):
            return unconverted(number, row)
        changes = set(row.changes)
        try:
            record = self._convert(row.value, changes)
            if PARTIAL_WEIGHT in record.changes and not self._is_format_1:
                raise RowError("a turn's weight is neither 0 nor 1, and no other is trained. Write 0 or 1")
            group = self._split_group(row.value) or record.split_group
        except RowError as error:
            return unconverted(number, row._replace(value=error))
        return replace(
            record, number=number, place=row.place, changes=record.changes | changes, split_group=group
        )

    def columns_read(self, row: dict[str, Any]) -> set[str]:
        """The row's columns that make its record."""
        paths = [*self._columns_for(tuple(row)).values(), *self._template_paths]
        return {root[0] for path in paths if (root := root_of(path, row))}

    def check_label(self, row: dict[str, Any]) -> None:
        """Raise ClassLabels if the row's label shows that the column holds no verdicts."""
        column = self._columns_for(tuple(row)).get("label")
        if column and not self._is_label_named and not is_blank(row[column]) and as_bool(row[column]) is None:
            raise ClassLabels

    def _find_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        """Map fields to one row's keys, which may differ from the sample's in case or in optional columns."""
        roots = {field: root for field, path in self._columns.items() if (root := root_of(path, names))}
        columns = {field: self._columns[field] if rest else name for field, (name, rest) in roots.items()}
        taken = {name for name, _ in roots.values()}
        taken.update(root[0] for path in self._template_paths if (root := root_of(path, names)))
        free = [(name, normalized(name)) for name in names if name not in taken]
        for field, accepted in self._format.optional.items():
            found = [name for name, simple in free if simple in accepted and name not in columns.values()]
            if found and field not in self._columns and field not in self._templates:
                columns[field] = found[0]
        return columns

    def _fields(self, row: dict[str, Any], changes: set[str]) -> Fields:
        fields = {}
        for field, column in self._columns_for(tuple(row)).items():
            if (value := row[column] if column in row else lookup(row, column)) is not ABSENT:
                fields[field] = value
        for field, template in self._templates.items():
            fields[field] = template.fill(row, changes, escapes_json=not self._is_format_1)
        for field in self._format.required:
            if is_missing(fields.get(field)):
                column, name = excerpt(self._columns[field]), self._format.name
                raise RowError(f"it has no {column}, which the file's format ({name}) needs. Add it")
        for field in ("images", "audio", "video"):
            if field in fields and not is_blank(fields[field]):
                raise media_error(field, f'To train without, add {field} = "" to data.columns')
        if self._first_number is not None:
            fields["completion"] = letter_of(fields["completion"], fields.get("options"), self._first_number)
        return fields if self._is_format_1 else with_turns(fields)

    def _convert(self, row: dict[str, Any], changes: set[str]) -> Record:
        self.check_label(row)
        fields = self._fields(row, changes)
        for cell in *fields.values(), *(lookup(row, path) for path in self._template_paths):
            if isinstance(cell, BrokenCell):
                return DroppedRecord(_why_broken(cell))
            if isinstance(cell, str) and cell[:1] == "#" and SPREADSHEET_ERROR.fullmatch(cell):
                changes.add("a cell reads as a spreadsheet's error, such as #N/A, and was kept as text")
        if "answer_a" in fields:
            if not (ranked := by_winner(fields, self._columns)):
                return DroppedRecord("neither answer is the winner")
            fields = ranked
        record, kind, name = self._with_system(fields, row, changes), self._kind, self._format.name
        name = "preference" if name == "comparison" else name
        if kind == "labelled" and name not in ("preference", "tokenized"):
            return as_labelled(record, fields.get("label"))
        if "label" in fields and as_bool(fields["label"]) is False:
            return DroppedRecord(BAD_ANSWER)
        if kind in ("pairs", "labelled") and name == "preference":
            swapped = fields | {"chosen": fields["rejected"], "rejected": fields["chosen"]}
            return as_pair(record, self._with_system(swapped, row, changes))
        prompt_column = None if self._is_format_1 else self._columns.get("prompt", "")
        return as_prompt(record, row, prompt_column) if kind == "prompts" else record

    def _with_system(self, fields: Fields, row: dict[str, Any], changes: set[str]) -> Record:
        record = self._format.to_record(fields)
        if isinstance(record, ChatRecord):
            messages = record.messages if self._is_format_1 else without_result_tags(record.messages)
            messages, own_system = with_call_ids(messages), fields.get("system")
            if messages and messages[0]["role"] == "system":
                messages, own_system = messages[1:], messages[0]["content"]
            if not messages:
                return DroppedRecord("no answer to train")
            system = self._system_prompt(row, own_system, changes)
            if system is None and messages == record.messages:
                return record  # the usual case, and copying a record is slow
            return replace(record, messages=messages, system=system)
        if isinstance(record, TreeRecord):
            return replace(record, system=self._system_prompt(row, None, changes))
        return record

    def _system_prompt(self, row: dict[str, Any], own: Any, changes: set[str]) -> str | None:
        """The row's own system prompt, or else `data.system` filled in."""
        setting = self._system_setting
        if not is_blank(own):
            if setting is not None:
                changes.add("the row's own system prompt was kept in place of data.system")
            return read_system(own, changes)
        if isinstance(setting, SystemByColumn):
            value = _named_value(row, setting.column, "data.system")
            if (setting := setting.values.get(value, setting.default)) is None:
                changes.add("data.system has no prompt for the row's value")
        return self._system_template(setting).fill(row, changes) if isinstance(setting, str) else None

    def _split_group(self, row: dict[str, Any]) -> str | None:
        """The row's value in the `split_by` column. A row with an empty one is a group of its own."""
        return (self._split_by and _named_value(row, self._split_by, "data.split_by")) or None


def _named_value(row: dict[str, Any], path: str, setting: str) -> str:
    if (value := lookup(row, path)) is ABSENT:
        names = ", ".join(excerpt(name, 30) for name in list(row)[:30])
        raise RowError(
            f"{setting} names the column {excerpt(path)}, which the row lacks. Name one of {names}"
        )
    return as_text(value).strip()


def _why_broken(cell: BrokenCell) -> str:
    if SPREADSHEET_ERROR.fullmatch(cell):
        return "a cell holds a spreadsheet's error, such as #N/A"
    return "a formula has no value; open the workbook in a spreadsheet program and save it"
