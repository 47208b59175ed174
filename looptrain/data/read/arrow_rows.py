"""Rows from Parquet and Arrow files, and from folders that `datasets` saved."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from looptrain.data.read.decoding import open_bytes
from looptrain.data.read.files import uncompressed_name
from looptrain.data.read.row import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, RowError


def arrow_file_rows(path: Path, is_parquet: bool) -> Iterator[Row]:
    return arrow_rows(path, (row for batch in _batches(path, is_parquet) for row in batch.to_pylist()))


def _batches(path: Path, is_parquet: bool) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with open_bytes(path) as opened:
        # These readers seek, which a compressed stream cannot do, so it is decompressed into memory.
        file = opened if path == uncompressed_name(path) else io.BytesIO(opened.read())
        is_random_access = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_parquet:
            yield from parquet.ParquetFile(file).iter_batches(256)
        elif is_random_access:
            reader = ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from ipc.open_stream(file)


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
    if depth > MAX_NESTING or (isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS):
        raise RowError(TOO_DEEP if depth > MAX_NESTING else TOO_LARGE)
    if isinstance(value, dict):
        return {key: _without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_without_nulls(item, depth + 1) for item in value]
    return value


def saved_dataset_rows(folder: Path) -> Iterator[Row]:
    """Yield the rows of a folder that `Dataset.save_to_disk` wrote."""
    from datasets import load_from_disk

    yield from arrow_rows(folder, load_from_disk(str(folder)).with_format(None))
