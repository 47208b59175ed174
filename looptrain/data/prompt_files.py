"""The rows of a file of prompts as they were saved, and what the run's own files had in theirs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from looptrain.config.schema import SourceConfig, SourceSettings
from looptrain.data.formats.columns.paths import ABSENT, lookup
from looptrain.data.formats.columns.templates import named_paths
from looptrain.data.formats.convert import with_columns
from looptrain.data.formats.known_formats import PROMPTS, TEXTS
from looptrain.data.formats.squad import one_for_each_question
from looptrain.data.formats.transform import transformed
from looptrain.data.read.cells import is_blank
from looptrain.data.read.known_columns import KnownColumns, normalized
from looptrain.data.read.row import Passage, Row
from looptrain.data.read.sources import Source, SourceFiles, find_source
from looptrain.errors import InputError
from looptrain.user_code import load_function

PROMPT_FIELDS = ("prompt", "messages", "text", "segments", "input_ids")
_TRAINED_ROWS_READ = 20_000


class TrainedSource(NamedTuple):
    """How a run read one of its sources."""

    path: str
    settings: SourceSettings
    format: str
    columns: dict[str, str]
    stored_format: int | None = None


class Blank(NamedTuple):
    """A blank row of a table. It keeps its place, so that no answer moves up to another's line."""

    columns: dict[str, str]


def find_prompt_files(path: str, trained: Sequence[TrainedSource], given: SourceSettings) -> SourceFiles:
    named = [*given.columns.values(), *named_paths(given.prompt or "")]
    named += [column for source in trained for column in source.columns.values()]
    names = frozenset(map(normalized, [*named, *PROMPTS, *PROMPT_FIELDS, "instruction", "input"]))
    source = Source(SourceConfig(path=path, **given.model_dump(include=set(SourceSettings.model_fields))))
    return find_source(source, KnownColumns([[names]], generic_names=TEXTS))


def rows_in(files: SourceFiles) -> Iterator[Row]:
    """Each row as it was saved, with the blank ones among them. A text file has a prompt on each line."""
    for open_file in files.openers:
        for row in _in_lines(open_file().rows):
            for _ in range(row.blank_rows_before):
                names = row.value if isinstance(row.value, dict) else ()
                yield Row(f"a row before {row.place}", Blank(dict.fromkeys(names, "")))
            yield from one_for_each_question(with_columns(row))


def _in_lines(rows: Iterator[Row]) -> Iterator[Row]:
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


def every_prompt_had(
    source: TrainedSource | None, column: str, must_vary: bool = False, if_unknown: bool = False
) -> bool:
    """Whether the run's own rows all fill this column. `if_unknown` is the answer where they are gone."""
    if not source:
        return False
    limit = source.settings.limit or _TRAINED_ROWS_READ
    settings, values = source.settings.model_copy(update={"limit": limit}), set()
    try:
        function = settings.transform and load_function(settings.transform, "data.transform")
        for row in islice(rows_in(find_prompt_files(source.path, [source], settings)), limit):
            for each in transformed(row, function) if function else [row]:
                if isinstance(each.value, dict):
                    if is_empty(each.value, column):
                        return False
                    values.add(hash(repr(lookup(each.value, column))))
    except InputError:
        return if_unknown
    return len(values) > 1 if must_vary else bool(values)


def is_empty(row: dict[str, Any], column: str) -> bool:
    return (value := lookup(row, column)) is ABSENT or is_blank(value)
