"""Rows from Arrow tables: Parquet and Arrow files, folders that `datasets` saved, and Hub data sets."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi
from huggingface_hub.errors import RevisionNotFoundError

from looptrain.config.schema import SourceConfig
from looptrain.data.read.files import file_type, uncompressed_name
from looptrain.data.read.row import FileRows, Row, RowError, check_limits
from looptrain.data.read.text_files import CHUNK, open_bytes
from looptrain.errors import InputError
from looptrain.storage.files import cache_folder, write_text
from looptrain.storage.hub import fetch_ahead, with_hub_retries
from looptrain.storage.tables import with_class_names

# Read few rows at once: a small Parquet file can hold huge rows, and its metadata hides their size.
_ROWS_AT_ONCE = 8


def arrow_file_rows(path: Path, is_parquet: bool, names_classes: bool) -> FileRows:
    """Read a Parquet or an Arrow file. For `names_classes`, see `with_class_names`."""
    from pyarrow import ipc, parquet

    total = 0

    def batches() -> Iterator[Any]:
        nonlocal total
        with open_bytes(path) as opened:
            # These readers seek, which a compressed stream cannot do, so it is decompressed into memory.
            file = opened if path == uncompressed_name(path) else io.BytesIO(opened.read())
            is_random_access = file.read(6) == b"ARROW1"
            file.seek(0)
            if is_parquet:  # without a buffer, a whole row group would be read at once
                table = parquet.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
                total = table.metadata.num_rows
                yield from table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            elif is_random_access:
                reader = ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from ipc.open_stream(file)

    def values_in(batch: Any) -> Iterable[dict[str, Any]]:
        notes = (batch.schema.metadata or {}).get(b"huggingface")  # as `datasets` saves them
        features = json.loads(notes).get("info", {}).get("features") if notes and names_classes else None
        return with_class_names(_values_in(batch), features)

    values = (row for batch in batches() for row in values_in(batch))
    return FileRows(arrow_rows(path, values), share_read=lambda rows: rows / total if total else None)


def _values_in(batch: Any) -> Iterator[dict[str, Any]]:
    step = max(len(batch) * CHUNK // max(batch.get_total_buffer_size(), 1), 1)
    for start in range(0, len(batch), step):
        yield from batch.slice(start, step).to_pylist()


def arrow_rows(name: object, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Number the rows of an Arrow table, and remove the nulls that Arrow added inside them."""
    for number, row in enumerate(rows, 1):
        try:
            value = {column: _without_nulls(cell, 1) for column, cell in row.items()}
        except RowError as error:
            value = error  # type: ignore[assignment]
        yield Row(f"{name}, row {number}", value)


def _without_nulls(value: Any, depth: int) -> Any:
    """Remove null keys from objects. Arrow pads each object with every key that any other row has."""
    check_limits(value, depth)
    if isinstance(value, dict):
        return {key: _without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_without_nulls(item, depth + 1) for item in value]
    return value


def saved_rows(folder: Path, names_classes: bool) -> FileRows:
    """Read a folder that `Dataset.save_to_disk` wrote."""
    from datasets import load_from_disk

    table = load_from_disk(str(folder)).with_format(None)
    rows = arrow_rows(folder, _values_of(table, names_classes))
    return FileRows(rows, share_read=lambda done: done / max(len(table), 1))


def hub_rows(source: SourceConfig, commit: str, streaming: bool, names_classes: bool) -> FileRows:
    """Read the data set at this commit. `streaming` downloads only the rows that are asked for."""
    from datasets import load_dataset

    # Download the README first: if the Hub refuses it, `load_dataset` hides the reason.
    fetch_ahead(source.path, commit, lambda get: get("README.md"), "dataset")
    options = {"split": source.split, "revision": commit, "streaming": streaming}
    table = with_hub_retries(source.path, partial(load_dataset, source.path, source.subset, **options))
    stated = dict(table.info.splits or {}).get(source.split)
    total = (stated and stated.num_examples) if streaming else len(table)
    rows = arrow_rows(source.path, _values_of(table, names_classes))
    return FileRows(rows, share_read=lambda done: done / total if total else None)


def _values_of(table: Any, names_classes: bool) -> Iterable[dict[str, Any]]:
    """A data set's rows, with each image as its file's own bytes, and not as a picture."""
    from datasets import Image, List

    for name, feature in (table.features or {}).items():
        if isinstance(feature, Image):
            table = table.cast_column(name, Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), Image):
            table = table.cast_column(name, List(Image(decode=False)))
    return with_class_names(table, table.features.to_dict() if table.features and names_classes else None)


def hub_commit(name: str, revision: str | None) -> str:
    """The commit of a revision, or the newest. It is remembered, so that cached rows are found offline."""
    pinned = f"@{quote(revision, safe='')}" if revision else ""
    remembered = cache_folder() / "data" / f"{name.replace('/', '--')}{pinned}.commit"

    def ask() -> str:
        try:
            return str(HfApi().dataset_info(name, revision=revision, timeout=20).sha)
        except RevisionNotFoundError:
            raise InputError(f"data.revision: {name} has no revision {revision}. Correct it.") from None
        except Exception:  # the Hub library and its HTTP client share no base class for errors
            if remembered.is_file() and (commit := remembered.read_text(encoding="utf-8")):
                return commit
            raise

    try:
        commit = with_hub_retries(name, ask)
    except InputError:
        raise
    except Exception:
        raise InputError(
            f"{name} is not a file or folder here, and the Hub did not supply it: check the spelling and the "
            "network, and run `hf auth login` if it is private or gated."
        ) from None
    with suppress(OSError):  # a cache that is read-only may still hold the rows
        remembered.parent.mkdir(parents=True, exist_ok=True)
        write_text(remembered, commit)
    return commit


def is_hub_name(name: str) -> bool:
    """Whether a path can only be the id of a data set on the Hub."""
    path = Path(name)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not path.exists() and not file_type(path)
