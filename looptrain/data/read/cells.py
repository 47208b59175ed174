"""Reading a cell's value as text, as a list or object, or as a boolean, whichever file type it came from."""

import json
import math
from typing import Any

from looptrain.data.read.json_values import WrittenFloat, parse_json


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for no value


def is_blank(value: Any) -> bool:
    """Whether a value is missing, empty or only whitespace."""
    return is_missing(value) or value in ([], {}) or (isinstance(value, str) and not value.strip())


def as_text(value: Any) -> str:
    """The text to train for a value. Lists, objects and booleans are written as JSON."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.text if isinstance(value, WrittenFloat) else str(value)


def as_structure(value: Any, what: str) -> Any:
    """A list or an object. A string is parsed as JSON, since that is how a table's cell holds one."""
    if is_blank(value):
        return []
    return parse_json(value, what) if isinstance(value, str) else value


def as_bool(value: Any) -> bool | None:
    """True for true or 1 and False for false or 0, also as text in any case. None for any other value."""
    booleans = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return booleans.get(as_text(value).strip().lower())


def excerpt(value: Any, length: int = 60) -> str:
    """The start of a value in quotes, for an error message."""
    text = as_text(value)
    return json.dumps(text[:length] + "..." * (len(text) > length), ensure_ascii=False)
