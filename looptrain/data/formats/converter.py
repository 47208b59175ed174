"""Converting rows to records, with the steps that all formats share: weights, labels and system prompts."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from looptrain.config.schema import RowKind, SourceSettings, SystemByColumn
from looptrain.data.formats.chats import Fields, by_winner, with_transcripts_as_turns
from looptrain.data.formats.images import has_images, mark, references_in, refuse_tags, with_images_placed
from looptrain.data.formats.known_formats import PREFERENCE_FORMATS
from looptrain.data.formats.mappings import ColumnMapping, Sample
from looptrain.data.formats.openassistant import TreeRecord
from looptrain.data.formats.options import letter_of
from looptrain.data.formats.records import (
    ChatRecord,
    DroppedRecord,
    ErrorRecord,
    Message,
    PairRecord,
    PassageRecord,
    PreferenceRecord,
    Record,
)
from looptrain.data.formats.row_kinds import as_labelled, as_pair, as_prompt
from looptrain.data.formats.templates import ColumnTemplate
from looptrain.data.formats.tools import with_call_ids, without_result_tags
from looptrain.data.formats.turns import holds_messages, media_error, read_system
from looptrain.data.read.cells import (
    MAX_WEIGHT,
    SPREADSHEET_ERROR,
    BrokenCell,
    as_bool,
    as_text,
    as_weight,
    excerpt,
    is_blank,
    is_missing,
    listed,
)
from looptrain.data.read.known_columns import ABSENT, lookup, named_paths, normalized, root_of
from looptrain.data.read.row import Passage, Row, RowError

BAD_ANSWER = "labelled as a bad answer"
_WRITE_A_WEIGHT = f"Write a number from 0 to {MAX_WEIGHT:g}"
# A text that a chat template has rendered. It needs two turns, so a question about a marker does not match.
_RENDERED = re.compile(
    r"\s*+(?:<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
    r"(<\|im_start\|>|<\|(?:start_header_id|header_start|start_of_role|start|system|user)\|>|<start_of_turn>"
    r"|<\|turn>|<\uff5cUser\uff5c>|\[INST\]).*(?:(?i:assistant)|model\n|\[/INST\])",
    re.DOTALL,
)


class RowConverter:
    """Converts a file's rows to records, by one mapping."""

    _escapes_json = True
    _bad_answer_columns: tuple[str, ...] = ("kto_tag",)  # false here drops the row, with no setting

    def __init__(
        self, mapping: ColumnMapping, settings: SourceSettings, sample: Sample, kind: RowKind
    ) -> None:
        self.mapping, self.kind, self._settings = mapping, kind, settings
        self._columns = mapping.columns | dict.fromkeys(mapping.off, "")
        self._reads_label = "label" in settings.columns or kind == "labelled"
        # Ignore `label` if `label_text` shows that it holds classes, or if the method samples answers.
        has_class_names = any(normalized(name) in ("label_text", "label_name") for name in sample.values[0])
        if not self._reads_label and (has_class_names or kind == "prompts"):
            self._columns["label"] = ""
        if "prompt" in mapping.templates:
            self._columns.setdefault("context", "")
        self._template_paths = [path for template in mapping.templates.values() for path in template.paths]
        self._columns_for = lru_cache(maxsize=256)(self._find_columns)
        self._system_template = lru_cache(256)(lambda text: ColumnTemplate(text, "system", sample.values))

    def record(self, number: int, row: Row) -> Record:
        """The row's record, which is an ErrorRecord if the row is broken."""
        if not isinstance(row.value, dict):
            return unconverted(number, row)
        changes, split_by = set(row.changes), self._settings.split_by
        try:
            fields = self._fields(row.value, changes)
            record = self._convert(fields, row, changes)
            weight = 1.0 if isinstance(record, DroppedRecord) else record.weight * self._weight(fields)
            # A row with an empty value in the `split_by` column is a group of its own.
            group = _named_value(row.value, split_by, "split_by") if split_by and split_by != "prompt" else ""
        except RowError as error:
            return unconverted(number, row._replace(value=error))
        known: dict[str, Any] = {"number": number, "place": row.place, "changes": record.changes | changes}
        return replace(record, **known, split_group=group or record.split_group, weight=weight)

    def columns_read(self, row: dict[str, Any]) -> set[str]:
        """The row's columns that a field, a template or another setting reads."""
        system = self._settings.system
        paths = [system.column] if isinstance(system, SystemByColumn) else named_paths(system)
        paths += [*self._columns_for(tuple(row))[0].values(), *self._template_paths]
        paths.append(self._settings.split_by or "")
        return {root[0] for path in paths if (root := root_of(path, row))}

    def unread_label(self, row: dict[str, Any]) -> str | None:
        """The row's `label` column, if no setting says whether it holds classes or marks bad answers."""
        return self._columns_for(tuple(row))[1]

    def _find_columns(self, names: tuple[str, ...]) -> tuple[dict[str, str], str | None]:
        """Map fields to one row's keys, which may differ from the sample's in case or in optional columns."""
        roots = {field: root for field, path in self._columns.items() if (root := root_of(path, names))}
        columns = {field: self._columns[field] if rest else name for field, (name, rest) in roots.items()}
        taken = {name for name, _ in roots.values()}
        taken.update(root[0] for path in self._template_paths if (root := root_of(path, names)))
        free = [(name, normalized(name)) for name in names if name not in taken]
        for field, accepted in self.mapping.format.optional.items():
            found = [name for name, simple in free if simple in accepted and name not in columns.values()]
            if found and field not in self._columns and field not in self.mapping.templates:
                columns[field] = found[0]
        reads_label = self._reads_label or normalized(columns.get("label", "")) in self._bad_answer_columns
        return columns, None if reads_label else columns.pop("label", None)

    def _fields(self, row: dict[str, Any], changes: set[str]) -> Fields:
        mapping, fields = self.mapping, {}
        for field, column in self._columns_for(tuple(row))[0].items():
            if (value := row[column] if column in row else lookup(row, column)) is not ABSENT:
                fields[field] = value
        for field, template in mapping.templates.items():
            fields[field] = template.fill(row, changes, self._escapes_json)
        for field in mapping.format.required:
            if is_missing(fields.get(field)) and field not in mapping.off:
                column, name = excerpt(self._columns[field]), mapping.format.name
                raise RowError(f"it has no {column}, which the file's format ({name}) needs. Add it")
        for field in "audio", "video":
            if field in fields and not is_blank(fields[field]):
                raise media_error(field, f'To train on the text alone, add {field} = "" to data.columns')
        if (first := mapping.first_number) is not None:
            fields["completion"] = letter_of(fields["completion"], fields.get("options"), first)
        return fields

    def _weight(self, fields: Fields) -> float:
        if not (column := self._columns.get("weight")):
            return 1.0
        if (weight := as_weight(fields.get("weight"))) is None:
            found = "missing" if is_blank(fields.get("weight")) else excerpt(fields["weight"])
            raise RowError(f"its weight in {excerpt(column)} is {found}. {_WRITE_A_WEIGHT}")
        return weight

    def _convert(self, fields: Fields, row: Row, changes: set[str]) -> Record:
        for cell in *fields.values(), *(lookup(row.value, path) for path in self._template_paths):
            if isinstance(cell, BrokenCell):
                return DroppedRecord(_why_broken(cell))
            if isinstance(cell, str) and cell[:1] == "#" and SPREADSHEET_ERROR.fullmatch(cell):
                changes.add("a cell reads as a spreadsheet's error, such as #N/A, and was kept as text")
        if "answer_a" in fields:
            if not (ranked := by_winner(fields, self._columns)):
                return DroppedRecord("neither answer is the winner")
            fields = ranked
        record, name = self._with_system(fields, row, changes), self.mapping.format.name
        if self.kind == "labelled" and name not in (*PREFERENCE_FORMATS, "tokenized"):
            return as_labelled(record, fields.get("label"))
        if "label" in fields and as_bool(fields["label"]) is False:
            return DroppedRecord(BAD_ANSWER)
        if self.kind in ("pairs", "labelled") and name in PREFERENCE_FORMATS:
            swapped = fields | {"chosen": fields["rejected"], "rejected": fields["chosen"]}
            return as_pair(record, self._with_system(swapped, row, changes))
        return self._as_prompt(record, row.value) if self.kind == "prompts" else record

    def _with_system(self, fields: Fields, row: Row, changes: set[str]) -> Record:
        """The format's record, with the system prompt moved from `messages` to `system`."""
        record = self._record_with_images(fields, row.folder)
        if isinstance(record, ChatRecord):
            messages, own_system = with_call_ids(self._trained_turns(record.messages)), fields.get("system")
            if messages and messages[0]["role"] == "system":
                messages, own_system = messages[1:], messages[0]["content"]
            if not messages:
                return DroppedRecord("no answer to train")
            system = self._system_prompt(row.value, own_system, changes)
            if system is None and messages == record.messages:
                return record  # the usual case, and copying a record is slow
            return replace(record, messages=messages, system=system)
        if isinstance(record, TreeRecord):
            return replace(record, system=self._system_prompt(row.value, None, changes))
        return record

    def _system_prompt(self, row: dict[str, Any], own: Any, changes: set[str]) -> str | None:
        """The row's own system prompt, or else `data.system` filled in."""
        setting = self._settings.system
        if not is_blank(own):
            if setting is not None:
                changes.add("the row's own system prompt was kept in place of data.system")
            return read_system(own, changes)
        if isinstance(setting, SystemByColumn):
            value = _named_value(row, setting.column, "system")
            if (setting := setting.values.get(value, setting.default)) is None:
                changes.add("data.system has no prompt for the row's value")
        return self._system_template(setting).fill(row, changes) if isinstance(setting, str) else None

    # Format1Converter, in source_records.py, overrides these four methods.

    def _record_with_images(self, fields: Fields, folder: Path) -> Record:
        column = references_in(fields["images"]) if "images" in fields else []
        if column or self.mapping.format.name == "captions":
            has_text = not (is_blank(fields.get("prompt")) and is_blank(fields.get("context")))
            if not (has_text or holds_messages(fields.get("chosen"))):  # the images are the whole question
                fields = fields | {"prompt": mark("") * len(column)}
        record = self._format_record(fields)
        if not isinstance(record, ChatRecord):
            if column and not isinstance(record, DroppedRecord):
                raise RowError("it has an image beside plain text or tokens. Give it a prompt and an answer")
        elif column or has_images(record.messages):
            return replace(record, messages=with_images_placed(record.messages, column, folder))
        elif "images" not in self.mapping.off:
            refuse_tags(record.messages, "images" in fields)
            template = self.mapping.templates.get("prompt")
            if template and not template.paths and "images" in self.mapping.columns:
                raise RowError("it has no image, and its prompt is the same as every row's. Give it one")
        return record

    def _format_record(self, fields: Fields) -> Record:
        return self.mapping.format.to_record(with_transcripts_as_turns(fields))

    def _trained_turns(self, messages: list[Message]) -> list[Message]:
        if not all(message["weight"] <= MAX_WEIGHT for message in messages if "weight" in message):
            raise RowError(
                "a turn's weight or train flag is invalid, or differs from that of its tool call. "
                f"{_WRITE_A_WEIGHT} as its weight"
            )
        return without_result_tags(messages)

    def _as_prompt(self, record: Record, row: dict[str, Any]) -> Record:
        return as_prompt(record, row, self._columns.get("prompt"))


def unconverted(number: int, row: Row) -> Record:
    """The record for a row that has no columns: a piece of a text file, a dropped row or a broken one."""
    known: dict[str, Any] = {"number": number, "place": row.place, "changes": row.changes}
    if isinstance(row.value, Passage):
        return PassageRecord(row.value, **known)
    if isinstance(row.value, DroppedRecord):  # the transform dropped it
        return replace(row.value, **known)
    return ErrorRecord(str(row.value), row.value.notice, **known)


def unless_rendered(record: Record, pairs_are_chats: bool) -> Record:
    """The record, or an error if its prompt is already formatted with a chat template."""
    chat = record.chosen if isinstance(record, PreferenceRecord) else record
    if not isinstance(chat, ChatRecord) or (isinstance(chat, PairRecord) and not pairs_are_chats):
        return record
    if not (found := _RENDERED.match(chat.messages[0]["content"] if chat.messages else "")):
        return record
    problem = (
        f"its prompt already has a chat template ({excerpt(found[1])}), and would get a second. Remove it "
        'with data.transform. Or train it as it is, with model.chat_template = "none" and '
        'data.separator = ""'
    )
    if not isinstance(chat, PairRecord):
        problem += ', and name the text itself, as in data.columns = { prompt = "prompt.0.content" }'
    return ErrorRecord(problem, number=record.number, place=record.place)


def _named_value(row: dict[str, Any], path: str, key: str) -> str:
    if (value := lookup(row, path)) is ABSENT:
        raise RowError(
            f"data.{key} names the column {excerpt(path)}, which the row lacks. It has {listed(row)}"
        )
    return as_text(value).strip()


def _why_broken(cell: BrokenCell) -> str:
    if SPREADSHEET_ERROR.fullmatch(cell):
        return "a cell holds a spreadsheet's error, such as #N/A"
    return "a formula has no value; open the workbook in a spreadsheet program and save it"
