"""Turning the rows of one file into records."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

from looptrain.config.schema import SourceSettings, SystemByColumn
from looptrain.data.formats.detect import ColumnMapping, detect, matching_columns
from looptrain.data.formats.known_formats import TEXT_FORMAT
from looptrain.data.formats.messages import media_error, with_call_ids
from looptrain.data.formats.openassistant import TreeRecord
from looptrain.data.formats.records import ChatRecord, DroppedRecord, ErrorRecord, PassageRecord, Record
from looptrain.data.read.cells import as_bool, as_text, excerpt, is_blank, is_missing
from looptrain.data.read.known_columns import normalized
from looptrain.data.read.row import Passage, Row, RowError

SAMPLE_ROWS = 100  # how many rows the format is detected from
_PLACEHOLDER = re.compile(r"\{\{(\w[\w -]*)\}\}|\{(\w[\w -]*)\}")  # {{literal}} or {column}


@dataclass(frozen=True)
class FileFormat:
    """What was detected in one file, for the report."""

    name: str
    columns: dict[str, str]  # the column that each field is read from
    all_columns: list[str]
    notice: str | None


def to_records(
    rows: Iterator[tuple[int, Row]], settings: SourceSettings
) -> tuple[Iterator[Record], FileFormat | None]:
    """Detect the format from the first numbered rows, and return the records with what was detected.

    The records are made on demand. A file with no rows has no format.
    """
    rows = ((number, _with_columns(row)) for number, row in rows)
    head, sample = [], []
    for number, row in rows:
        head.append((number, row))
        if isinstance(row.value, dict):
            sample.append(row)
        stops_the_run = isinstance(row.value, RowError) and settings.bad_rows == "error"
        if stops_the_run or isinstance(row.value, Passage) or len(sample) == SAMPLE_ROWS:
            break
    if not head:
        return iter(()), None
    mapping = detect(sample, settings) if sample else ColumnMapping(TEXT_FORMAT, {})
    converter = _RowConverter(mapping, settings)
    records = (converter.record(number, row) for number, row in chain(head, rows))
    return mapping.format.combine_rows(records), FileFormat(
        name=mapping.format.name if sample else "document",
        columns={field: column for field, column in mapping.columns.items() if column},
        all_columns=list(dict.fromkeys(name for row in sample for name in row.value if name.strip())),
        notice=mapping.format.notice,
    )


def _with_columns(row: Row) -> Row:
    """Give a bare list the column name `messages`, and a bare string the name `text`."""
    if isinstance(row.value, dict | Passage | RowError):
        return row
    if isinstance(row.value, list | str):
        return Row(row.place, {"messages" if isinstance(row.value, list) else "text": row.value})
    return Row(
        row.place, RowError(f"{excerpt(json.dumps(row.value))} is no row. Write an object, or remove it")
    )


class _RowConverter:
    """Converts rows of one format. It does what all formats share: labels, media and system prompts."""

    def __init__(self, mapping: ColumnMapping, settings: SourceSettings) -> None:
        self._format, self._system_setting = mapping.format, settings.system
        self._columns = settings.columns | mapping.columns
        self._columns_for = lru_cache(maxsize=256)(self._find_columns)

    def record(self, number: int, row: Row) -> Record:
        try:
            if isinstance(row.value, RowError):
                raise row.value
            record = PassageRecord(row.value) if isinstance(row.value, Passage) else self._convert(row.value)
        except RowError as error:
            record = ErrorRecord(str(error), error.notice)
        return replace(record, number=number, place=row.place)

    def _find_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        """Map fields to one row's keys, which may differ from the sample's in case or in optional columns."""
        columns = {
            field: found[0]
            for field, column in self._columns.items()
            if (found := matching_columns(column, names))
        }
        for field, accepted in self._format.optional.items():
            found = [name for name in names if normalized(name) in accepted and name not in columns.values()]
            if found and field not in self._columns:
                columns[field] = found[0]
        return columns

    def _convert(self, row: dict[str, Any]) -> Record:
        fields = {field: row[name] for field, name in self._columns_for(tuple(row)).items()}
        for field in self._format.required:
            if is_missing(fields.get(field)):
                column, name = excerpt(self._columns[field]), self._format.name
                raise RowError(f"it has no {column}, which the file's format ({name}) needs. Add it")
        for field in ("images", "audio", "video"):
            if field in fields and not is_blank(fields[field]):
                raise media_error(field)
        record = self._format.to_record(fields)
        if "label" in fields and as_bool(fields["label"]) is False:
            return DroppedRecord("labelled as a bad answer")
        if isinstance(record, ChatRecord):
            messages, own_system = with_call_ids(record.messages), fields.get("system")
            if messages and messages[0]["role"] == "system":
                messages, own_system = messages[1:], messages[0]["content"]
            if not messages:
                return DroppedRecord("no answer to train")
            system, changes = self._system_prompt(row, own_system)
            if system is None and not changes and messages == record.messages:
                return record  # the usual case, and copying a record is slow
            return replace(record, messages=messages, system=system, changes=record.changes | changes)
        if isinstance(record, TreeRecord):
            system, changes = self._system_prompt(row, None)
            return replace(record, system=system, changes=record.changes | changes)
        return record

    def _system_prompt(self, row: dict[str, Any], own: Any) -> tuple[str | None, set[str]]:
        """Return the row's own system prompt or else `data.system` filled in, and any change to count."""

        def cell(column: str) -> str:
            if not (found := matching_columns(column, row)):
                raise RowError(
                    f"data.system names the column {excerpt(column)}, which the row lacks. Correct it"
                )
            return as_text(row[found[0]])

        setting = self._system_setting
        if not is_blank(own):
            overrides = "the row's own system prompt was kept in place of data.system"
            return as_text(own), set() if setting is None else {overrides}
        if isinstance(setting, SystemByColumn):
            setting = setting.values.get(cell(setting.column).strip(), setting.default)
            if setting is None:
                return None, {"data.system has no prompt for the row's value"}
        if setting:
            setting = _PLACEHOLDER.sub(
                lambda found: f"{{{found[1]}}}" if found[1] else cell(found[2]), setting
            )
        return setting, set()
