"""Parsing one JSON value, with numbers kept as they were written."""

import json
from typing import Any

from looptrain.data.read.row import MAX_NESTING, TOO_DEEP, RowError


class WrittenFloat(float):
    """A float that remembers its text in the file, so that the answer 1.50 is not trained as 1.5."""

    text: str


def _written_float(text: str) -> WrittenFloat:
    number = WrittenFloat(text)
    number.text = text
    return number


DECODER = json.JSONDecoder(parse_float=_written_float, strict=False)


def parse_json(text: str, what: str = "the row") -> Any:
    """Parse `text`, or raise a RowError that calls it `what`."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        why = (
            f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise RowError(f"{what} is not valid JSON ({why}). Correct it") from None
    if text.count("{") + text.count("[") > MAX_NESTING and is_too_deep(value):
        raise RowError(TOO_DEEP)
    return value


def is_too_deep(value: Any) -> bool:
    """Whether lists and objects are nested more than MAX_NESTING levels deep."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True
