"""One source, from its files to its rows in the cache. The four stages are chained here."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import transformers

from looptrain.data.formats.converter import BAD_ANSWER
from looptrain.data.formats.transform import DROPPED_BY_TRANSFORM
from looptrain.data.read.sources import Source, SourceFiles, folder_of
from looptrain.data.render.images import ImageOpener, without_images
from looptrain.data.render.renderer import Renderer
from looptrain.data.render.rows import Dropped, RenderedRow
from looptrain.data.render.tokenizer import RenderSettings
from looptrain.data.render.workers import Rendered, render_all
from looptrain.data.report import counted, row_numbers
from looptrain.data.source_records import SourceRecords, records_of
from looptrain.data.store.cache import Store, open_store, write_rows
from looptrain.data.store.counts import SourceSummary
from looptrain.data.store.draft import Draft, Forecast, tell
from looptrain.errors import InputError
from looptrain.storage.files import sha256
from looptrain.storage.images import SUFFIXES
from looptrain.terminal import with_progress

_MOST_BYTES_HASHED = 64 << 20  # with `limit`, a larger file is identified by its size and times


def load_source(source: Source, settings: RenderSettings) -> Store:
    """A source's tokenized rows, from the cache if they are there."""
    records = records_of(source, settings.pairs_are_chats)
    key = _cache_key(source, records, settings)
    store = open_store(key, lambda draft: _build(draft, source, records, settings))
    if not len(store):
        raise InputError(_why_empty(source.config.path, store, settings.max_length))
    return store


def _build(draft: Draft, source: Source, records: SourceRecords, settings: RenderSettings) -> SourceSummary:
    """Read, convert, render and store the rows that the draft lacks. They stream, so memory use is small."""
    config, renderer, done = source.config, Renderer(settings, source.config), draft.progress
    counts, shown = done.counts, with_progress(records, "Tokenizing", records.share_read)
    if done.records:
        tell(f"Continuing to tokenize {config.path} after {counted(counts.rows)}.")
        # The earlier rows are read again, since the readers and a transform learn from each one.
        next(islice(shown, done.records - 1, None), None)
    unread = draft.with_save_points(shown, lambda: not source.sampled and records.share_read(roughly=False))
    if opener := ImageOpener(settings.processor, config.fetch_urls) if settings.processor else None:
        opener.files = done.image_files
    checked = opener.opened(unread) if opener else without_images(unread, settings.is_blind)

    def within_limit(rendered: Iterator[Rendered]) -> Iterator[RenderedRow]:
        for row in renderer.blocks(rendered, config.limit, done.blocks):
            yield row
            if counts.rows == config.limit and "oasst_trees" in records.summary.formats:
                return  # the reader counts trees, and each can give many rows

    with closing(shown), closing(render_all(renderer, checked, config.workers)) as rendered:
        saved = draft.saving(rendered, Forecast(config, draft).update)
        write_rows(draft, within_limit(saved), settings.chat_stop_ids, config.dedupe)
    return replace(records.summary, counts=counts, share_read=records.share_read() if source.sampled else 1.0)


def _why_empty(path: str, store: Store, max_length: int) -> str:
    counts = store.summary.counts
    if not counts.rows:
        return f"{path} has no rows. Name a file that has some."
    reasons = "; ".join(f"{reason} ({row_numbers(tally)})" for reason, tally in counts.dropped.items())
    remedy = counts.first_error or "Each row needs an answer, or some text."
    if counts.dropped.keys() & {Dropped.TOO_LONG, Dropped.ANSWER_CUT_OFF, Dropped.SAME_ANSWERS_ONCE_CUT}:
        shortest = store.arrays["uncut_lengths"].min()
        remedy = f"Raise data.max_length from {max_length:,}: the shortest row has {shortest:,} tokens."
    elif BAD_ANSWER in counts.dropped:
        remedy = 'If the label is a class, add label = "" to data.columns.'
    elif Dropped.NO_WEIGHT in counts.dropped:
        remedy = "Give some rows a weight above 0."
    elif counts.dropped.keys() == {DROPPED_BY_TRANSFORM}:
        remedy = "Check that the function returns its row."
    return f"{path}: nothing is left to train on, of {counted(counts.rows)}: {reasons}. {remedy}"


def code_digest() -> str:
    """A hash of all code in this folder and its subfolders, and of the libraries that it tokenizes with."""
    versions = [library.__version__ for library in (tokenizers, transformers, jinja2)]
    paths = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".jinja"))
    return _digest([versions, [path.read_text(encoding="utf-8") for path in paths]])


def _cache_key(source: Source, records: SourceRecords, settings: RenderSettings) -> str:
    """A hash of everything that decides a source's tokens."""
    files, tokenizer = records.files, settings.tokenizer
    parts = [
        [source.config.path, files.commit] if files.commit else _file_digests(source, files),
        source.config.model_dump(exclude={"path", "name", "weight", "workers"}),
        [files.notices, sorted(source.inherited), source.sampled, source.kind, source.is_format_1],
        [source.is_eval, source.has_class_labels, source.has_environment],
        records.transform and records.transform.digest,
        [settings.max_length, settings.block_length, settings.too_long, settings.pairs_are_chats],
        [settings.tokenizer_digest, settings.added_tokens, tokenizer.special_tokens_map],
        [tokenizer.chat_template, settings.template.variables, code_digest()],
        [settings.is_blind, settings.processor and settings.processor.key, json.dumps(settings.tools)],
        # Two copies of a data file may have different images beside them.
        settings.processor and sorted({str(folder_of(path).absolute()) for path in files.paths}),
    ]
    return _digest(parts)[:32]


def _file_digests(source: Source, files: SourceFiles) -> list[Any]:
    """Each file's hash, or its size and times where hashing would take longer than reading the rows."""
    try:
        stats = [path.stat() for path in files.paths]
        is_large = source.is_read_in_part and sum(stat.st_size for stat in stats) > _MOST_BYTES_HASHED
        if is_large or files.paths[0].suffix.lower() in SUFFIXES:  # a picture's folder is its label
            pairs = zip(files.paths, stats, strict=True)
            return [
                (str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                for path, stat in pairs
            ]
        return [(path.name, sha256(path)) for path in files.paths]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None


def _digest(parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
