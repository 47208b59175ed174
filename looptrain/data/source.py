"""One source, from its files to its rows in the cache. The four stages are chained here."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import jinja2
import tokenizers
import transformers
from tqdm import tqdm

from looptrain.config.schema import SourceConfig
from looptrain.data.formats.convert import FileFormat, to_records
from looptrain.data.formats.detect import known_columns
from looptrain.data.formats.records import Record
from looptrain.data.read.row import Row
from looptrain.data.read.sources import SourceFiles, find_source
from looptrain.data.render.renderer import Renderer, RenderSettings
from looptrain.data.report import counted, row_numbers
from looptrain.data.store.cache import Store, open_store, write_rows
from looptrain.data.store.counts import SourceSummary
from looptrain.errors import InputError

_UNUSED_COLUMNS_LISTED = 30


def load_source(source: SourceConfig, settings: RenderSettings, stop_ids: list[int]) -> Store:
    """Return a source's tokenized rows, from the cache if they are there."""
    files = find_source(source, known_columns(source))
    key = _cache_key(source, files, settings)
    store = open_store(key, lambda folder: _build(folder, source, files, settings, stop_ids))
    if not len(store):
        raise InputError(_why_empty(source.path, store, settings.max_length))
    return store


def _build(
    folder: Path, source: SourceConfig, files: SourceFiles, settings: RenderSettings, stop_ids: list[int]
) -> SourceSummary:
    """Read, convert, render and store every row. Rows stream through, so memory use stays small."""
    formats: list[FileFormat] = []
    notices = list(files.notices)
    rows_read = 0

    def numbered(rows: Iterator[Row]) -> Iterator[tuple[int, Row]]:
        """Number a file's rows, counting on from the file before it, and stop at `limit`."""
        nonlocal rows_read
        for row in islice(rows, source.limit and source.limit - rows_read):
            rows_read += 1
            yield rows_read, row

    def records() -> Iterator[Record]:
        for open_file in files.openers:
            if rows_read == source.limit:
                return
            file = open_file()
            notices.extend(file.notices)
            file_records, file_format = to_records(numbered(file.rows), source)
            if file_format:
                formats.append(file_format)
                notices.extend(filter(None, [file_format.notice]))
            yield from file_records

    # The limit applies again, since one passage of a text file becomes many rows.
    rendered = islice(Renderer(settings, source).rows(records()), source.limit)
    with tqdm(rendered, "Tokenizing", unit=" rows", delay=1, leave=False, disable=None) as progress:
        counts = write_rows(folder, progress, stop_ids, source.dedupe)
    columns = {field: column for found in formats for field, column in found.columns.items()}
    unused = [name for found in formats[-1:] for name in found.all_columns if name not in columns.values()]
    return SourceSummary(
        format=", ".join(dict.fromkeys(found.name for found in formats)),
        columns=columns,
        unused_columns=unused[:_UNUSED_COLUMNS_LISTED],
        notices=list(dict.fromkeys([*notices, *counts.notices])),
        counts=counts,
    )


def _cache_key(source: SourceConfig, files: SourceFiles, settings: RenderSettings) -> str:
    """Hash everything that decides the tokens, including all code in this folder and its subfolders."""
    tokenizer = settings.tokenizer
    parts = [
        [files.content_hashes, files.notices],
        source.model_dump(exclude={"path", "name", "weight"}),
        [settings.max_length, settings.too_long, settings.pairs_are_chats, settings.added_tokens],
        [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template],
        [library.__version__ for library in (tokenizers, transformers, jinja2)],
        [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))],
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _why_empty(path: str, store: Store, max_length: int) -> str:
    counts = store.summary.counts
    if not counts.rows:
        return f"{path} has no rows. Name a file that has some."
    reasons = "; ".join(f"{reason} ({row_numbers(tally)})" for reason, tally in counts.dropped.items())
    remedy = counts.first_error or "Each row needs an answer, or some text."
    if "max_length" in reasons:
        shortest = store.uncut_lengths.min()
        remedy = f"Raise data.max_length from {max_length:,}: the shortest row has {shortest:,} tokens."
    return f"{path}: nothing is left to train on, of {counted(counts.rows)}: {reasons}. {remedy}"
