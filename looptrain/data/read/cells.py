"""Reading a cell's value as text, JSON, a boolean or a weight, whichever file type it came from."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any
from warnings import catch_warnings

from looptrain.data.read.row import MAX_NESTING, TOO_DEEP, RowError

MAX_WEIGHT = 1e12  # a larger one could overflow the gradient in 32 bits
_NO_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
PYTHON_OPENINGS = ("['", "{'", "[{'")  # how a printed Python list or dict starts
_PYTHON_OPENING = re.compile(r"[\[{]+'")
# 02134, +4412 and 12e4 do not match, nor does an id of over 15 digits, which many JSON parsers would round.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d\d)?", re.ASCII)
_CONSTANTS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
# The error values of spreadsheets: the English ones, and then their translations.
SPREADSHEET_ERROR = re.compile(
    r"#(N/A|NAME\?|(VALUE|REF|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!"
    r"|NV|N/[BD]|Н/Д|(NOME?|ИМЯ|¿NOMBRE)\?|¡?(WERT|BEZUG|ZAHL|VALEUR|VALORE?|RIF|REF|DIV/0|ЗНАЧ|ССЫЛКА|ДЕЛ/0)!)"
)


class BrokenCell(str):
    """A table's cell that has no value, but an error or a formula that was never computed."""


class TypedCell(str):
    """A table's cell from a column that holds no text. `cell_value` gives what it stands for."""


class WrittenFloat(float):
    """A float that remembers its text in the file, so that the answer 1.50 is not trained as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


DECODER = json.JSONDecoder(parse_float=WrittenFloat, strict=False)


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
    return (_python_literal(value) or parse_json(value, what)) if isinstance(value, str) else value


def parsed_if_json(value: Any) -> Any:
    """The list or object that a cell holds, as JSON or as pandas writes it. Other values are unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(RowError):
            return _python_literal(value) or parse_json(value)
    return value


def cell_value(cell: str) -> Any:
    """The number, boolean, list, object or null that a cell spells. Any other cell is returned as it is."""
    text = cell.strip()
    if text in ("", "NaN", "nan"):
        return None
    if _NUMBER.fullmatch(text) and Decimal(repr(float(text))) == Decimal(text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return _CONSTANTS.get(text, parsed_if_json(cell))


def _python_literal(text: str) -> Any:
    """The list or dict that pandas wrote as this text, with single quotes. None for any other text."""
    if _PYTHON_OPENING.match(text):
        with suppress(*_NO_LITERAL), catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
            # NumPy writes ['a' 'b'], which Python would read as one text.
            if repr(value) == text.strip():
                return parse_json(json.dumps(value))
    return None


def is_flat(value: Any) -> bool:
    """Whether a value is a text, a number, or a list of those."""
    return not any(isinstance(item, dict | list) for item in (value if isinstance(value, list) else [value]))


def mostly(checks: Iterable[object]) -> bool:
    """Whether more than half of the checks are true."""
    results = list(map(bool, checks))
    return results.count(True) > len(results) / 2


def first_present(item: dict[str, Any], keys: Iterable[str]) -> Any:
    """The value under the first of these keys that the object has."""
    return next((item[key] for key in keys if key in item), None)


def as_bool(value: Any) -> bool | None:
    """True for true or 1 and False for false or 0, also as text in any case. None for any other value."""
    booleans = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return booleans.get(as_text(value).strip().lower())


def as_weight(value: Any) -> float | None:
    """A number from 0 to MAX_WEIGHT, also as text. None for any other value."""
    with suppress(ValueError):
        if 0 <= (weight := float(as_text(value))) <= MAX_WEIGHT:
            return weight
    return None


def excerpt(value: Any, length: int = 60) -> str:
    """The start of a value in quotes, for an error message."""
    text = as_text(value)
    return json.dumps(f"{text[:length]}..." if len(text) > length else text, ensure_ascii=False)


def listed(names: Iterable[str]) -> str:
    """The first names in quotes, for an error message."""
    return ", ".join(excerpt(name, 30) for name in islice(names, 30))
