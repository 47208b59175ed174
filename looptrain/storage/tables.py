"""Writing rows as JSONL, CSV or Parquet, by the file's suffix. Rows stream through, so memory stays flat."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from looptrain.errors import InputError
from looptrain.terminal import warn

Rows = Callable[[], Iterable[dict[str, Any]]]  # gives all rows anew, since a table's columns come before them
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)*|\.\d+)([eE][+-]?\d+)?%?")
_ROWS_AT_ONCE = 1024


def table_writer(path: Path) -> Callable[[Path, Rows], None]:
    """The function that writes rows in the format of this path's suffix, to any path."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"--out {path}: name a file that ends in {', '.join(_WRITERS)}.")
    return _WRITERS[path.suffix.lower()]


def as_json(value: Any) -> str:
    """JSON has no NaN, which becomes null, and no dates, which become text."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), ensure_ascii=False, default=str)


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return as_json(value) if isinstance(value, dict | list | bool) else str(value)


def _write_jsonl(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(as_json(row) + "\n" for row in rows())


def _write_csv(path: Path, rows: Rows) -> None:
    columns: dict[str, None] = {}
    is_ascii, guarded = True, 0
    for row in rows():
        columns |= dict.fromkeys(row)
        is_ascii = is_ascii and as_json(row).isascii()

    def cell(value: Any) -> str:
        nonlocal guarded
        text = _as_text(value) or ""
        is_formula = bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text.strip())
        guarded += is_formula
        return f"'{text}" if is_formula else text

    # Without a byte order mark, Excel reads UTF-8 in the system's own encoding.
    with path.open(
        "w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline=""
    ) as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, columns))
        writer.writerows([cell(row.get(column)) for column in columns] for row in rows())
    if guarded:
        warn(
            f"cells that a spreadsheet would run as formulas got a ' in front: {guarded:,}. "
            "A .jsonl or .parquet file keeps the exact text."
        )


def _write_parquet(path: Path, rows: Rows) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def chunks() -> Iterator[list[dict[str, Any]]]:
        remaining = iter(rows())
        return iter(lambda: list(islice(remaining, _ROWS_AT_ONCE)), [])

    types: dict[str, Any] = {}  # None for a column that has no one type
    for chunk in chunks():
        for name in dict.fromkeys(name for row in chunk for name in row):
            known, types[name] = types.get(name, pa.null()), None
            with suppress(pa.ArrowException, OverflowError, UnicodeError):
                found = pa.array([row.get(name) for row in chunk]).type
                if known is not None and "struct<>" not in str(found):  # Parquet has no empty objects
                    schemas = [pa.schema([(name, each)]) for each in (known, found)]
                    types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    for chunk in chunks():  # a type for all may not hold each value, as a float cannot hold a long id
        for name, kind in types.items():
            try:
                if kind is not None:
                    pa.array([row.get(name) for row in chunk], kind)
            except (pa.ArrowException, OverflowError):
                types[name] = None
    mixed = [name for name, kind in types.items() if kind is None]
    schema = pa.schema(
        [(name, pa.string() if kind in (None, pa.null()) else kind) for name, kind in types.items()]
    )

    def text(value: Any) -> str | None:
        return None if value is None else str(_as_text(value)).encode(errors="backslashreplace").decode()

    with parquet.ParquetWriter(path, schema) as writer:
        for chunk in chunks():
            typed = [row | {name: text(row.get(name)) for name in mixed} for row in chunk]
            writer.write_table(pa.Table.from_pylist(typed, schema))
    if mixed:
        warn(f"these columns hold values of several types, and were written as text: {', '.join(mixed)}.")


_WRITERS = {".jsonl": _write_jsonl, ".csv": _write_csv, ".parquet": _write_parquet}
