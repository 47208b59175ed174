"""Writing rows to a file: a command's output, or training rows that were given in Python."""

import base64
import csv
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from looptrain.config import load
from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.storage.files import cache_folder, move, replace_non_finite
from looptrain.storage.images import ImageError, as_reference, is_image_data
from looptrain.terminal import warn

Rows = Callable[[], Iterable[dict[str, Any]]]  # called twice: for the columns, and then for the values
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)*|\.\d+)([eE][+-]?\d+)?%?")
_ROWS_AT_ONCE = 1024


def table_writer(path: Path) -> Callable[[Path, Rows], None]:
    """The function that writes rows in the format of this path's suffix, to any path."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"--out {path}: name a file that ends in {', '.join(_WRITERS)}.")
    return _WRITERS[path.suffix.lower()]


def as_json(value: Any) -> str:
    """JSON has no NaN, which becomes null, and no dates, which become text. Bytes become Base64."""

    def as_text(other: Any) -> str:
        return (
            base64.b64encode(other).decode()
            if isinstance(other, bytes) and is_image_data(other)
            else str(other)
        )

    return json.dumps(replace_non_finite(value), ensure_ascii=False, default=as_text)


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

    types: dict[str, Any] = {}  # None for a column of mixed types
    for chunk in chunks():
        for name in dict.fromkeys(name for row in chunk for name in row):
            known, types[name] = types.get(name, pa.null()), None
            with suppress(pa.ArrowException, OverflowError, UnicodeError):
                found = pa.array([row.get(name) for row in chunk]).type
                if known is not None and "struct<>" not in str(found):  # Parquet has no empty objects
                    schemas = [pa.schema([(name, each)]) for each in (known, found)]
                    types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    for chunk in chunks():  # the common type may not hold every value: a float cannot hold a long id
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


PYTHON_ROWS = "python-rows.jsonl"  # the file's name in the cache, and in a run's folder


def build_config(
    tables: Mapping[str, Any], overrides: Mapping[str, Any] | None = None, *, data: Any = None
) -> Config:
    """Check a dict that has the shape of the TOML file. `overrides` maps dotted keys to values.

    `data` is a `Dataset`, a DataFrame or a list of dicts, in place of `data.path`.
    """
    if data is None:
        return load.build_config(tables, overrides)
    config = load.build_config(tables, {"data.path": PYTHON_ROWS, **(overrides or {})})
    if config.data.path != PYTHON_ROWS or "path" in tables.get("data", {}):
        raise InputError("Give the rows as `data` or name them in data.path, and not both.")
    return load.with_settings(config, {"data.path": str(save_rows(data))})


def save_rows(data: Any) -> Path:
    """Write the rows into the cache. The same rows always get the same path."""
    folder, digest = cache_folder() / "rows", hashlib.sha256()
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        with Path(scratch, PYTHON_ROWS).open("wb") as file:
            for row in plain_rows(data):
                digest.update(line := as_json(row).encode(errors="backslashreplace") + b"\n")
                file.write(line)
        target = folder / digest.hexdigest()[:32] / PYTHON_ROWS
        target.parent.mkdir(exist_ok=True)
        return move(Path(scratch, PYTHON_ROWS), target)


def plain_rows(data: Any) -> Iterator[Any]:
    """Each row with only the types that JSON has."""
    pads_objects = hasattr(data, "with_format")  # Arrow gives each object every key that any row has
    if isinstance(data, Mapping | str | bytes) or not (hasattr(data, "__iter__") or pads_objects):
        raise InputError(
            f"The rows are a {type(data).__name__}. Give a Dataset, a DataFrame or a list of dicts. Of "
            'several splits, give one, as in data["train"]. A file is named in data.path.'
        )
    if pads_objects:
        data = data.with_format(None)
        data = with_class_names(data, data.features and data.features.to_dict())
    elif hasattr(data, "to_dicts"):  # Polars
        data = data.to_dicts()
    elif hasattr(data, "columns") and hasattr(data, "to_dict"):
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    for number, row in enumerate(data, 1):
        try:
            plain = json.loads(json.dumps(row, default=_plain))
        except ImageError as error:
            raise InputError(f"Row {number}: its image {error}.") from None
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Row {number}: {error}. Give only text, numbers, images, lists and dicts."
            ) from None
        yield {name: _without_nulls(cell) for name, cell in plain.items()} if pads_objects else plain


def with_class_names(
    rows: Iterable[dict[str, Any]], features: dict[str, Any] | None
) -> Iterable[dict[str, Any]]:
    """In a data set of images, replace each class's number by its name, as `features` gives it."""
    kinds = {column: each for column, each in (features or {}).items() if isinstance(each, dict)}
    if not any(each.get("_type") == "Image" for each in kinds.values()):
        return rows
    classes = {
        column: dict(enumerate(each["names"]))
        for column, each in kinds.items()
        if each.get("_type") == "ClassLabel"
    }
    return (row | {column: names.get(row[column]) for column, names in classes.items()} for row in rows)


def _plain(value: Any) -> Any:
    if is_image_data(value):
        return as_reference(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return value.tolist()
    if hasattr(value, "isoformat") or isinstance(value, Decimal):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
