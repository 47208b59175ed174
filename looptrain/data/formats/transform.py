"""Reshaping rows before their format is detected: `data.transform`, bare values, and SQuAD's articles."""

import datetime
import json
import os
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from looptrain.data.formats.records import DroppedRecord
from looptrain.data.read.cells import BrokenCell, TypedCell, excerpt
from looptrain.data.read.known_columns import SQUAD_LISTS
from looptrain.data.read.row import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Passage,
    Row,
    RowError,
    check_limits,
    size_of,
)
from looptrain.errors import InputError
from looptrain.storage.images import cached_copy, is_image_data
from looptrain.user_code import UserFunction, shown_name

DROPPED_BY_TRANSFORM = "data.transform returned no row"
ADDED_BY_TRANSFORM = "added by data.transform"
_MAX_ROWS, _MAX_CHARACTERS = 100_000, 10 * MAX_ROW_CHARACTERS  # in the results for one row
_SCALARS = (str, int, float, bytes, datetime.date, datetime.time, Decimal, type(None))


def transformed(row: Row, function: UserFunction) -> list[Row]:
    """Apply the transform to a row. If it drops the row or fails, the resulting Row records that."""
    if not isinstance(row.value, dict):
        return [row]
    try:
        values = _results(row.value, row.place, function)
    except RowError as error:
        return [Row(row.place, RowError(f"data.transform {shown_name(function.name)} {error}"))]
    added = (Row(row.place, value, {ADDED_BY_TRANSFORM}, folder=row.folder) for value in values[1:])
    first = values[0] if values else DroppedRecord(DROPPED_BY_TRANSFORM)
    return [Row(row.place, first, folder=row.folder), *added]


def as_one_row(passages: Iterator[Row]) -> Iterator[Row]:
    """Join a text file's passages into the row {"text": ...}. Other rows pass through."""
    pieces: list[Row] = []
    for row in passages:
        if not isinstance(row.value, Passage):
            yield row
            continue
        pieces.append(row)
        if sum(len(piece.value.text) for piece in pieces) > MAX_ROW_CHARACTERS:
            problem = f"data.transform gets a text file as one row, and {TOO_LARGE}"
            yield Row(pieces[0].place, RowError(problem))
            return
        if row.value.is_last:
            yield Row(pieces[0].place, {"text": "".join(piece.value.text for piece in pieces)})


def _results(row: dict[str, Any], place: str, function: UserFunction) -> list[dict[str, Any]]:
    values, characters = [], 0
    try:
        result = function(row)
        for count, value in enumerate(result if isinstance(result, list | tuple | Iterator) else [result], 1):
            if value is not None:
                # Each is copied as it comes, since a generator may change one dict and yield it again.
                values.append(_plain(value, 0))
                if (size := size_of(values[-1])) > MAX_ROW_CHARACTERS:
                    raise RowError(TOO_LARGE)
                characters += size
            if count > _MAX_ROWS or characters > _MAX_CHARACTERS:
                raise InputError(
                    f"{place}: data.transform {shown_name(function.name)} makes over {_MAX_ROWS:,} rows or "
                    f"{_MAX_CHARACTERS:,} characters of this one row. Check that it ends, or split the row."
                )
    except RowError as error:
        raise RowError(f"returned a row that cannot be used: {error}") from None
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise RowError(f"raised {function.explain(error)}. Correct the function or the row") from None
    for value in values:
        if not isinstance(value, dict):
            raise RowError(f"returned {excerpt(value)}. Return a dict of columns, a list of them, or None")
    return values


def _plain(value: Any, depth: int) -> Any:
    """A copy with only the types that a file can hold."""
    check_limits(value, depth)
    if isinstance(value, Enum):
        return _plain(value.value, depth)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return _plain(value.tolist(), depth + 1)
    if isinstance(value, str) and not isinstance(value, BrokenCell | TypedCell):
        return "".join(value) if type(value) is not str else value  # workers cannot unpickle a subclass
    if isinstance(value, _SCALARS):
        return value
    if is_image_data(value) or isinstance(value, os.PathLike):
        return os.fspath(cached_copy(value) if is_image_data(value) else value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    raise RowError(f"it holds a {type(value).__name__}. Return only text, numbers, images, lists and dicts")


def with_columns(row: Row) -> Row:
    """Give a bare list the column name `messages`, and a bare string the name `text`."""
    if isinstance(row.value, dict | Passage | RowError):
        return row
    if isinstance(row.value, list | str):
        return row._replace(value={"messages" if isinstance(row.value, list) else "text": row.value})
    problem = f"{excerpt(json.dumps(row.value))} is not a row. Write an object, or remove it"
    return Row(row.place, RowError(problem))


def one_for_each_question(row: Row) -> Iterator[Row]:
    """Yield a flat row for each question of a SQuAD article. Any other row is yielded as it is."""
    value = row.value
    if not isinstance(value, dict) or not _has_questions(value):
        yield row
        return
    for number, question in enumerate(_questions(value), 1):
        yield Row(f"{row.place}, question {number}", question, row.changes, folder=row.folder)


def _has_questions(value: dict[str, Any]) -> bool:
    if isinstance(paragraphs := value.get("paragraphs"), list):
        return any(isinstance(paragraph, dict) and "qas" in paragraph for paragraph in paragraphs)
    return isinstance(value.get("qas"), list) and "context" in value


def _questions(value: Any) -> Iterator[Any]:
    key = next((key for key in SQUAD_LISTS if isinstance(value.get(key), list)), None)
    if key is None:
        yield value
        return
    outer = {name: item for name, item in value.items() if name != key}
    for inner in value[key]:
        yield from _questions(outer | inner) if isinstance(inner, dict) else [inner]
