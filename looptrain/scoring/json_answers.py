"""Answers that are JSON objects: reading one, comparing its fields, and the schema that fits many."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
FIELD_SHARE = 0.2  # a key that fewer of the objects have may be data, such as a person's name


def parsed(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or array that the whole text is, or None."""
    try:
        value = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def json_object(text: str, whole: bool = True) -> dict[str, Any] | None:
    """The object that the text is, also in a code fence. Without `whole`, words may surround the fence."""
    fenced = FENCED.fullmatch(text) if whole else FENCED.search(text)
    values = [parsed(text), fenced and parsed(fenced[1])]
    return next((value for value in values if isinstance(value, dict)), None)


def is_equal(found: Any, wanted: Any) -> bool:
    """Equality of JSON values. The order of keys does not count, and 3.0 is 3, but "3" and true are not."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return found.keys() == wanted.keys() and all(is_equal(found[key], wanted[key]) for key in wanted)
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(is_equal, found, wanted))
    if isinstance(found, str) and isinstance(wanted, str):
        return found.split() == wanted.split()
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)


def right_fields(found: Any, wanted: dict[str, Any], prefix: str = "") -> dict[str, bool]:
    """For each field of the reference, whether the answer has its value. A nested one is named `a.b`."""
    found = found if isinstance(found, dict) else {}
    right: dict[str, bool] = {}
    for key, value in wanted.items():
        if isinstance(value, dict) and value:
            right |= right_fields(found.get(key), value, f"{prefix}{key}.")
        else:
            right[prefix + key] = key in found and is_equal(found[key], value)
    return right


def schema_of(values: Sequence[Any]) -> dict[str, Any]:
    """A JSON schema with the keys and the types of these values. It holds none of the values themselves."""
    kinds = {_TYPES.get(type(value), "null") for value in values}
    if kinds <= {"null"}:  # nothing shows what it may be
        return {}
    kinds -= {"integer"} if "number" in kinds else set()
    schema: dict[str, Any] = {"type": sorted(kinds) if len(kinds) > 1 else min(kinds)}
    if "array" in kinds:
        schema["items"] = schema_of([item for value in values if isinstance(value, list) for item in value])
    objects = [value for value in values if isinstance(value, dict)]
    # A schema also fixes the keys' order. The fullest object shows where the optional ones go.
    counts = Counter(key for each in sorted(objects, key=len, reverse=True) for key in each)
    rare = {key for key, count in counts.items() if count < max(2, FIELD_SHARE * len(objects))}
    open_keys = rare if 2 * len(rare) > len(counts) else set()
    if keys := [key for key in counts if key not in open_keys]:
        schema["properties"] = {
            key: schema_of([each[key] for each in objects if key in each]) for key in keys
        }
        schema["required"] = [key for key in keys if counts[key] == len(objects)]
    if counts:
        others = [value for each in objects for key, value in each.items() if key in open_keys]
        schema["additionalProperties"] = schema_of(others) if others else False
    return schema


def with_types_of(schema: dict[str, Any], reference: str) -> str:
    """The reference, with 77 and "77" exchanged in each field where the schema takes only the other."""
    values = json_object(reference) or {}
    for key, value in values.items():
        kinds = schema.get("properties", {}).get(key, {}).get("type", "")
        if (
            "string" in kinds
            and type(value) in (int, float)
            and not ("integer" in kinds or "number" in kinds)
        ):
            values[key] = str(value)
        elif isinstance(value, str) and kinds and "string" not in kinds:
            with suppress(ValueError):
                values[key] = json.loads(value)
    return json.dumps(values, ensure_ascii=False) if values else reference


def commonest_values(references: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The best guess for each field that varies, and has one value in many of the references."""
    guesses = {}
    for key in dict.fromkeys(key for each in references for key in each):
        values = Counter(json.dumps(each[key], sort_keys=True) for each in references if key in each)
        [(value, count)] = values.most_common(1)
        if max(2, FIELD_SHARE * len(references)) <= count < values.total():
            guesses[key] = json.loads(value)
    return guesses
