"""A run's sources, and each one's records: its files read in turn, transformed, numbered and converted."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any

from looptrain.config.schema import DataConfig, RowKind, SourceConfig, SourceSettings
from looptrain.data.formats.chats import Fields
from looptrain.data.formats.converter import BAD_ANSWER, RowConverter, unconverted, unless_rendered
from looptrain.data.formats.detect import NEEDS, UnclearColumns, choose_mapping, only_mapping
from looptrain.data.formats.images import TAG
from looptrain.data.formats.known_formats import PREFERENCE_FORMATS, TREE_FORMATS
from looptrain.data.formats.leftovers import why_not_left_out
from looptrain.data.formats.mappings import (
    NoMapping,
    Sample,
    fitting_mappings,
    image_columns,
    with_column_names,
)
from looptrain.data.formats.records import DroppedRecord, ErrorRecord, Message, Record
from looptrain.data.formats.row_kinds import (
    checked_tokens,
    for_an_environment,
    with_only_a_prompt,
    with_row_json,
    without_answer,
)
from looptrain.data.formats.transform import as_one_row, one_for_each_question, transformed, with_columns
from looptrain.data.read.arrow_rows import is_hub_name
from looptrain.data.read.cells import as_bool, excerpt, is_blank
from looptrain.data.read.files import file_type, uncompressed_name
from looptrain.data.read.row import MAX_ROW_CHARACTERS, FileRows, Notice, Passage, Row, RowError, size_of
from looptrain.data.read.sources import Source, find_source
from looptrain.data.render.images import names_images
from looptrain.data.store.counts import SourceSummary, count_notice
from looptrain.errors import InputError
from looptrain.user_code import load_function

SAMPLE_ROWS, SAMPLE_CHARACTERS = 20_000, 4_000_000  # the most that `init` reads
DETECTION_ROWS = 100  # how many rows a file's format is detected from
_MAX_ROWS_HELD = 10_000  # rows kept in memory for detection, including broken ones
_UNUSED_COLUMNS_LISTED = 30
_PLACE_KEYS = ("subset", "split", "revision")  # under [data] these may be meant for only some sources
_LAYOUT_KEYS = ("format", "columns", "prompt", "completion", "transform", "encoding", "subset")
_PREFERENCE_NOTICE = (
    "these are preference rows. Only the chosen answers are trained. "
    'To learn from the rejected ones too, set method.name = "dpo".'
)
_TREES_NOTICE = "messages were rebuilt into threads. Each thread is a row, and each answer is trained once."
_UNEVEN_ROWS = (
    "The rows differ in their columns. A template needs its columns in every row, so put the rows that have "
    "them in a file of their own, and list both files in [[data.sources]]"
)

Commits = Mapping[str, str]  # the commit of each Hub data set, by `commit_key`
_Numbered = Iterator[tuple[int, Row]]


def commit_key(source: SourceConfig) -> str:
    return f"{source.path}@{source.revision}" if source.revision else source.path


def run_sources(
    data: DataConfig,
    kind: RowKind,
    commits: Commits,
    sampled: bool,
    stored_format: int | None,
    has_environment: bool = False,
) -> tuple[list[Source], Source | None]:
    """The training sources, and the source for `eval_path`."""
    configs = data.all_sources()

    def source(config: SourceConfig, inherited: set[str]) -> Source:
        commit = commits.get(commit_key(config))
        return Source(
            config, inherited, commit, sampled, kind, stored_format, has_environment=has_environment
        )

    def from_data(config: SourceConfig) -> set[str]:
        return {key for key in _PLACE_KEYS if len(configs) > 1 and getattr(config, key) == getattr(data, key)}

    held_out = replace(source(_eval_config(data), set(_PLACE_KEYS)), is_eval=True) if data.eval_path else None
    if held_out and held_out.is_format_1:
        held_out = _format_1_eval_source(held_out, data)
    return [source(config, from_data(config)) for config in configs], held_out


def _eval_config(data: DataConfig) -> SourceConfig:
    """The settings for `eval_path`: those that all sources share, and otherwise those of `[data]`."""
    configs, keys = data.all_sources(), set(SourceSettings.model_fields)
    first, *others = (config.model_dump(include=keys) for config in configs)
    shared = {key: value for key, value in first.items() if all(each[key] == value for each in others)}
    own = {"path": data.eval_path, "split": data.eval_split, "limit": None, "split_by": None}
    if on_the_hub := [config for config in configs if is_hub_name(config.path)]:
        # A revision of one data set means nothing in another.
        own["revision"] = next((each.revision for each in on_the_hub if each.path == data.eval_path), None)
    return SourceConfig.model_validate(data.model_dump(include=keys) | shared | own)


def source_names(sources: list[SourceConfig]) -> list[str]:
    """A unique name for each source: its `name`, or else one made from its path."""
    names: list[str] = []
    for source in sources:
        path = Path(source.path)
        stem = uncompressed_name(path).stem if file_type(path) else path.name
        name = source.name or re.sub(r"[^\w.-]+", "_", stem).strip("_.-") or path.parent.name or "data"
        if source.name in names:
            raise InputError(f"Two sources are named {name}. Give each a name of its own.")
        names.append(next(n for n in chain([name], (f"{name}_{i}" for i in count(2))) if n not in names))
    return names


def records_of(source: Source, pairs_are_chats: bool = True) -> "SourceRecords":
    """A source's records, by the rules of the stored format that its run began in."""
    return (_Format1Records if source.is_format_1 else SourceRecords)(source, pairs_are_chats)


def columns_of_rows(
    config: SourceConfig, commit: str | None, stored_format: int | None, numbers: Collection[int]
) -> dict[int, dict[str, Any]]:
    """Read the rows with these numbers again. If a transform split one, keep the columns that all share."""
    found: dict[int, dict[str, Any]] = {}
    source = Source(config, set(_PLACE_KEYS), commit, stored_format=stored_format)
    last = max(numbers, default=0)
    for number, row in takewhile(lambda each: each[0] <= last, records_of(source).rows()):
        if number in numbers and isinstance(row.value, dict):
            earlier = found.get(number)
            found[number] = {k: v for k, v in row.value.items() if not earlier or earlier.get(k) == v}
    return found


class SourceRecords:
    """A source's records. Iterate over it once, and `summary` then tells how the source was read.

    A `label` column of true and false may mark bad answers, or hold two classes. Any third value shows that
    it holds classes. If the source ends without one and no setting says which is meant, the run stops.
    """

    def __init__(self, source: Source, pairs_are_chats: bool) -> None:
        self._source, self._config, self._pairs_are_chats = source, source.config, pairs_are_chats
        self.files = find_source(source)
        name = source.config.transform
        self.transform = load_function(name, "data.transform") if name else None
        self.summary = SourceSummary(self.files.commit, source.has_class_labels)
        self._false_label: tuple[str, str] | None = None  # the place and column of the first such label
        self._sizes = [path.stat().st_size + 1 for path in self.files.paths][: len(self.files.openers)] or [1]
        self._file: FileRows | None = None
        self._files_done = self._rows = self._rows_before_file = self._characters = 0

    def __iter__(self) -> Iterator[Record]:
        for record in self._records():
            yield unless_rendered(record, self._pairs_are_chats)
        is_cut_short = self._source.sampled and self._has_enough()  # a third class may come later
        if self._false_label and not self.summary.has_class_labels and not is_cut_short:
            place, column = self._false_label
            raise InputError(
                f"{place}: {excerpt(column)} is false or 0, which may mark a bad answer or be a class. "
                f"To leave such rows out, add label = {excerpt(column)} to data.columns. "
                'To train them all, add label = "".'
            )

    def rows(self) -> _Numbered:
        """The numbered rows, after any transform. Use this instead of iterating over the records."""
        for open_file in self.files.openers:
            yield from self._numbered(open_file())

    def share_read(self, roughly: bool = True) -> float | None:
        """The progress from 0 to 1, if it is known. `roughly` allows a guess about a large part of it."""
        limit = self._config.limit
        if self._files_done == len(self.files.openers) or self._rows == limit:
            return 1.0
        in_file = self._file.share_read(self._rows - self._rows_before_file) if self._file else None
        before, size = sum(self._sizes[: self._files_done]), self._sizes[self._files_done]
        if in_file is None and (len(self._sizes) == 1 or (not roughly and size > before / 10)):
            return None
        done = before + size * (in_file or 0.5)
        return max(done / sum(self._sizes), self._rows / limit if limit else 0)

    def _records(self) -> Iterator[Record]:
        self._note(*self.files.notices)
        for open_file in self.files.openers:
            self._file, self._rows_before_file = open_file(), self._rows
            self._note(*self._file.notices)
            yield from self._file_records(self._numbered(self._file))
            if self._has_enough():
                break
            self._files_done += 1

    def _numbered(self, file: FileRows) -> _Numbered:
        """Number a file's rows, continuing from the previous file, and stop at the limit.

        The transform gets each row as it was saved. If it returns several rows, they share that row's number.
        """
        if self.transform:
            rows = (with_columns(row) for row in as_one_row(file.rows))
        else:
            rows = (each for row in file.rows for each in one_for_each_question(with_columns(row)))
        for row in rows:
            self._rows += 1
            if self._source.sampled:
                self._characters += size_of(row.value)
            for made in transformed(row, self.transform) if self.transform else [row]:
                made = for_an_environment(made, self._config) if self._source.has_environment else made
                yield from ((self._rows, question) for question in one_for_each_question(made))
            if self._has_enough():
                return

    def _has_enough(self) -> bool:
        has_sample = self._rows >= SAMPLE_ROWS or self._characters >= SAMPLE_CHARACTERS
        return self._rows == self._config.limit or (self._source.sampled and has_sample)

    def _file_records(self, rows: _Numbered) -> Iterator[Record]:
        """Detect a file's format from its first rows, and then convert all of them."""
        head: list[tuple[int, Row]] = []
        with_values: list[Row] = []
        characters = 0
        for number, row in rows:
            if isinstance(row.value, dict):
                with_values.append(row)
                characters += size_of(row.value)
            elif not head:
                if isinstance(row.value, Passage):
                    self._accept_plain_text(row.place)
                yield unconverted(number, row)
                continue
            head.append((number, row))
            stops_the_run = isinstance(row.value, RowError) and self._config.bad_rows == "error"
            is_enough = len(with_values) == DETECTION_ROWS or len(head) == _MAX_ROWS_HELD
            if stops_the_run or is_enough or characters > MAX_ROW_CHARACTERS:
                break
        if not head:
            return
        sample = Sample(with_values)
        try:
            converter = self._converter(sample)
        except NoMapping as problem:
            raise self._unclear(str(problem), sample) from None
        self._describe(converter, sample)
        form = converter.mapping.format
        for record in form.combine_rows(self._converted(chain(head, rows), converter, sample)):
            yield checked_tokens(record, converter.kind) if form.name == "tokenized" else record

    def _converter(self, sample: Sample) -> RowConverter:
        settings: SourceSettings = self._config
        if self._source.is_eval and not sample.at(settings.columns.get("weight", "")):  # weights are optional
            unweighted = {field: column for field, column in settings.columns.items() if field != "weight"}
            settings = with_column_names(settings, unweighted)
        if self._source.has_environment:
            settings = with_only_a_prompt(settings, sample)
        mapping, kind = choose_mapping(sample, settings, self._source.kind)
        return RowConverter(mapping, settings, sample, kind)

    def _converted(self, rows: _Numbered, converter: RowConverter, head: Sample) -> Iterator[Record]:
        """Convert the rows. At a column's first value, stop if leaving that column out could be wrong."""

        def check(names: list[str], sample: Sample) -> None:
            mapping, used = converter.mapping, converter.columns_read(sample.usual.value)
            if self._source.has_environment:  # which is given every column
                used |= set(names) - set(image_columns(sample))
            if sample is not head and sample.options and "options" not in mapping.columns:
                used -= set(sample.options.columns)  # options that first appear here would get no letters
            if problem := why_not_left_out(names, used, mapping, sample, self._config, converter.kind):
                is_uneven = any(row.keys() != sample.usual.value.keys() for row in head.values)
                raise self._unclear(f"{problem}. {_UNEVEN_ROWS}" if is_uneven else problem, sample)
            checked.update(names)

        checked: set[str] = set()
        check(head.filled, head)
        for number, row in rows:
            record = converter.record(number, row)
            if self._is_label_false(converter, row) and not self._false_label:
                self._false_label = row.place, str(converter.unread_label(row.value))
            if not isinstance(record, ErrorRecord | DroppedRecord) and not row.value.keys() <= checked:
                new = [name for name, cell in row.value.items() if name not in checked and not is_blank(cell)]
                if new:
                    check(new, Sample([row]))
            yield record

    def _is_label_false(self, converter: RowConverter, row: Row) -> bool:
        """Whether a `label` that no setting names is false. Also notes if it is neither true nor false."""
        column = converter.unread_label(row.value) if isinstance(row.value, dict) else None
        if not column or is_blank(row.value[column]):
            return False
        self.summary.has_class_labels |= (label := as_bool(row.value[column])) is None
        return label is False

    def _unclear(self, problem: str, sample: Sample) -> InputError:
        error = UnclearColumns(problem, sample, self._config, self._source.kind)
        if not self._source.is_eval:
            return error
        return InputError(  # a setting that reads this file would also apply to the training data
            f"{error.columns}\nEval rows are read with the settings of the training data. Give them its "
            "columns and header line, or write a data.transform that reads both."
        )

    def _accept_plain_text(self, place: str) -> None:
        config, kind = self._config, self._source.kind
        if kind not in ("answers", "answers_or_prompts"):
            raise InputError(f"{place}: this is plain text, and the method needs {NEEDS[kind]}.")
        named = {"prompt": config.prompt, "completion": config.completion, "fields": config.fields}
        named["split_by"] = config.split_by if config.split_by != "prompt" else None
        named["columns.weight"] = None if self._source.is_eval else config.columns.get("weight")
        if key := next((key for key, value in named.items() if value), None):
            raise InputError(f"{place}: data.{key} names columns, and a text file has none. Remove it.")
        self.summary.formats["document"] = None

    def _describe(self, converter: RowConverter, sample: Sample) -> None:
        """Note a file's format and columns, for the report."""
        mapping, summary = converter.mapping, self.summary
        names = dict.fromkeys(name for row in sample.values for name in row)
        used = converter.columns_read(names)
        summary.formats[mapping.format.name] = None
        summary.columns |= {field: template.text for field, template in mapping.templates.items()}
        summary.columns |= {f: name for f, name in mapping.columns.items() if f != "label" or name in used}
        if converter.kind != "prompts":  # reward functions get every column, so none is unused
            unused = [name for name in names if name.strip() and name not in used]
            summary.unused_columns = unused[:_UNUSED_COLUMNS_LISTED]
        form = prompt.around_its_column() if (prompt := mapping.templates.get("prompt")) else []
        if "images" in mapping.columns and form:  # a request's images come before its text
            form = [re.sub(f"^({TAG}\n?)+", "", form[0]), *form[1:]]
            form = [] if TAG in "".join(form) else form
        summary.prompt_form = form
        if converter.kind == "answers" and mapping.format.name in PREFERENCE_FORMATS:
            self._note(Notice("format", _PREFERENCE_NOTICE))
        elif mapping.format.name in TREE_FORMATS:
            self._note(Notice("format", _TREES_NOTICE))

    def _note(self, *notices: Notice) -> None:
        for notice in notices:
            count_notice(self.summary.file_notices, notice)


# A run that began in stored format 1 must get the same rows and tokens again. The rest of this file has every
# way in which that format read columns differently. `Source.is_format_1` lists the differences for files.


class Format1Converter(RowConverter):
    """Takes transcripts, tagged tool results and JSON templates as they are. Reads no weights or images."""

    _escapes_json = False
    _bad_answer_columns = ()

    def _record_with_images(self, fields: Fields, folder: Path) -> Record:
        record = self._format_record(fields)
        if not is_blank(fields.get("images")) or names_images(record):
            raise RowError("it has an image, and this run began with a release that trained only text")
        return record

    def _format_record(self, fields: Fields) -> Record:
        return self.mapping.format.to_record(fields | {"weights": None, "row_weight": 1})

    def _trained_turns(self, messages: list[Message]) -> list[Message]:
        return [{key: value for key, value in message.items() if key != "weight"} for message in messages]

    def _as_prompt(self, record: Record, row: dict[str, Any]) -> Record:
        return with_row_json(*without_answer(record), row)


class _Format1Records(SourceRecords):
    """Chooses columns by their names alone, leaves any others out, and drops rows with a false label."""

    def __iter__(self) -> Iterator[Record]:
        return self._records()

    def _converter(self, sample: Sample) -> RowConverter:
        kind = "answers" if self._source.kind == "answers_or_prompts" else self._source.kind
        mapping = only_mapping(sample, self._config, kind, fitting_mappings)
        return Format1Converter(mapping, self._config, sample, kind)

    def _converted(self, rows: _Numbered, converter: RowConverter, head: Sample) -> Iterator[Record]:
        for number, row in rows:
            is_false = self._is_label_false(converter, row)
            if is_false and not self.summary.has_class_labels and self._has_two_labels:
                self.summary.columns["label"] = str(converter.unread_label(row.value))
                yield DroppedRecord(BAD_ANSWER, number=number, place=row.place)
            else:
                yield converter.record(number, row)

    @cached_property
    def _has_two_labels(self) -> bool:
        """Whether every label of the source is true or false, even past `limit`. This reads it once more."""
        config = self._config.model_copy(update={"limit": self._config.limit and sys.maxsize})
        whole = _Format1Records(replace(self._source, config=config), self._pairs_are_chats)
        whole._has_two_labels = False
        with suppress(InputError):  # errors in rows past the limit do not matter
            self.summary.has_class_labels = any(whole.summary.has_class_labels for _ in whole)
        return not self.summary.has_class_labels


def _format_1_eval_source(source: Source, data: DataConfig) -> Source:
    """Format 1 read `eval_path` with the settings of `[data]` if the sources' shared ones did not fit."""
    general = source.config.model_copy(update={key: getattr(data, key) for key in _LAYOUT_KEYS})
    with suppress(InputError):
        if general == source.config or not all(isinstance(each, ErrorRecord) for each in records_of(source)):
            return source
    return replace(source, config=general)
