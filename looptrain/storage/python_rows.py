"""Rows that are given in Python. They are saved as a file, so that a run on them is like any other."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from looptrain.config import load
from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.storage.files import cache_folder, move
from looptrain.storage.tables import as_json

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
    return config.model_copy(update={"data": config.data.model_copy(update={"path": str(save_rows(data))})})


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
    elif hasattr(data, "to_dicts"):  # Polars
        data = data.to_dicts()
    elif hasattr(data, "columns") and hasattr(data, "to_dict"):
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    for number, row in enumerate(data, 1):
        try:
            plain = json.loads(json.dumps(row, default=_plain))
        except (TypeError, ValueError) as error:
            raise InputError(f"Row {number}: {error}. Give only text, numbers, lists and dicts.") from None
        yield {name: _without_nulls(cell) for name, cell in plain.items()} if pads_objects else plain


def _plain(value: Any) -> Any:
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
