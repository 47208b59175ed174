"""Finding a column by its name, or a value inside one by a dotted path such as `answers.0.text`."""

import re
from collections.abc import Collection
from typing import Any

from looptrain.data.read.cells import parsed_if_json
from looptrain.data.read.known_columns import normalized

ABSENT: Any = object()  # None will not do, since a column may hold it
_BRACKETS = re.compile(r"\[(-?\d+)\]")  # answers[0] is another way to write answers.0
_INDEX = re.compile(r"-?\d{1,9}")


def matching_columns(column: str, names: Collection[str]) -> list[str]:
    """The name that equals `column`, or else those that differ from it only in case and spacing."""
    if column and column in names:
        return [column]
    wanted = normalized(column)
    return [name for name in names if wanted and normalized(name) == wanted]


def root_of(path: str, names: Collection[str]) -> tuple[str, str] | None:
    """The column where a path starts, and the rest of the path. A column's own name may hold dots."""
    if found := matching_columns(path, names):
        return found[0], ""
    head = dotted = _BRACKETS.sub(r".\1", path)
    while head := head.rpartition(".")[0]:
        if (found := matching_columns(head, names)) and (rest := dotted[len(head) + 1 :]):
            return found[0], rest
    return None


def lookup(value: Any, path: str) -> Any:
    """The value at a path, or ABSENT.

    A number picks from a list, and from its end if it is negative. A name picks from each item of a list.
    """
    value = parsed_if_json(value)  # a table's cell holds an object as text
    if isinstance(value, dict):
        if not (root := root_of(path, value)):
            return ABSENT
        return lookup(value[root[0]], root[1]) if root[1] else value[root[0]]
    if not isinstance(value, list):
        return ABSENT
    index, _, rest = path.partition(".")
    if not _INDEX.fullmatch(index):
        items = [lookup(item, path) for item in value]
        return ABSENT if any(item is ABSENT for item in items) else items
    if not -len(value) <= int(index) < len(value):
        return ABSENT
    return lookup(value[int(index)], rest) if rest else value[int(index)]


def steps_of(path: str) -> list[str]:
    return [
        step if _INDEX.fullmatch(step) else normalized(step)
        for step in _BRACKETS.sub(r".\1", path).split(".")
    ]


def includes(outer: str, inner: str) -> bool:
    """Whether the path `outer` has all that is at `inner`, as `a` has `a.b` and `a.b` has `a.0.b`."""
    first, second = steps_of(outer), steps_of(inner)
    if not any(map(_INDEX.fullmatch, first)):
        second = [step for step in second if not _INDEX.fullmatch(step)]
    return second[: len(first)] == first
