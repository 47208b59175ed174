"""Recognising the options of a multiple-choice row, and giving them letters."""

import re
from collections import defaultdict
from contextlib import suppress
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

from looptrain.data.read.cells import as_text, excerpt, is_blank, is_flat, mostly, parsed_if_json
from looptrain.data.read.known_columns import ABSENT, lookup, normalized
from looptrain.data.read.row import RowError

# The name of one option's column, such as A, option_a, opa, choice 1, ending0 or answer_b.
_OPTION = re.compile(
    r"((?:mc_)?(?:option|opt|op|choice|answer|ans|ending|sol|alternative|candidate)_?|)\(?([a-j]|\d)[.)]?"
)
_LISTS = ("options", "choices", "endings", "candidates", "alternatives", "answer_choices", "answer_options")
_KEY = re.compile(r"\(?([a-j]|\d)(\.0|[.)])?", re.IGNORECASE)
_NAMED_KEY = re.compile(r"(?i:option|choice)[ _]?([A-Ja-j]|\d)\b|\b[A-J](\W*$|[.):\"'])")


class Options:
    """The columns in which a file keeps its options, and the first rows that have any."""

    def __init__(self, columns: list[str], rows: list[dict[str, Any]]) -> None:
        self.columns = columns
        self.list_column = columns[0] if len(columns) == 1 else ""  # or else each option has its own column
        self.rows = [row for row in rows if self.texts(row)]

    def texts(self, row: dict[str, Any]) -> list[str]:
        values = (_listed_in(row.get(column)) for column in self.columns)
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [as_text(item).strip() for item in items if not is_blank(item)]

    def are_picked_by(self, *paths: str) -> bool:
        """Whether most answers pick an option: by letter, number or text, or as in `The answer is B.`"""

        def picks(path: str, row: dict[str, Any]) -> bool:
            text = as_text(lookup(row, path)).strip()
            is_key = _KEY.fullmatch(text) or _NAMED_KEY.search(text if len(text) < 60 else text[-20:])
            return bool(is_key) or text in self.texts(row)

        return mostly(any(picks(path, row) for path in paths) for row in self.rows)

    def are_missing_from(self, prompt: str) -> bool:
        """Whether most prompts do not list their options in their own text."""
        return mostly(
            any(t not in as_text(lookup(row, prompt)) for t in self.texts(row)) for row in self.rows
        )

    def first_numbers(self, answer: str) -> list[int] | None:
        """Which of 0 and 1 the answers may count from. None if they are the options' labels."""
        numbers = []  # each answer's number, and how many options its row has
        for row in self.rows:
            with suppress(RowError):  # the error is reported later, when the row is converted
                number, labels = _option_number(lookup(row, answer)), _labelled(row[self.list_column])
                if number is not None and str(number) not in labels:
                    numbers.append((number, len(labels)))
        if 2 * len(numbers) <= len(self.rows):
            return None
        return [first for first in (0, 1) if all(first <= number < first + n for number, n in numbers)]


def _listed_in(cell: Any) -> Any:
    """The options in a cell such as {"A": ..., "B": ...} or [{"text": ...}]. Any other is only parsed."""
    value = parsed_if_json(cell)
    if isinstance(value, dict) and (keys := _numbered(list(value))):
        return [value[key] for key in keys.values()]
    return next((found for key in ("text", "value") if (found := lookup(value, key)) is not ABSENT), value)


def _labelled(cell: Any) -> dict[str, str]:
    """The options in a cell, by their own labels or else by letters."""
    value = [] if is_blank(cell) else parsed_if_json(cell)
    own = list(_numbered(list(value))) if isinstance(value, dict) else []
    labels = own or (given if isinstance(given := lookup(value, "label"), list) else list(ascii_uppercase))
    if not isinstance(texts := _listed_in(value), list) or len(texts) > len(labels):
        raise RowError(f"its options are {excerpt(cell)}. Write them as a list of at most 26")
    return dict(zip(map(as_text, labels), map(as_text, texts), strict=False))


def as_lettered_lines(cell: Any) -> str:
    """A line such as `A. text` for each option, unless the texts already start with their letters."""
    options = _labelled(cell)
    if all(re.match(rf"\(?{re.escape(label)}[.):]", text) for label, text in options.items()):
        return "\n".join(options.values())
    return "\n".join(f"{label}. {text}" for label, text in options.items())


def _option_number(answer: Any) -> int | None:
    """The answer as a number, if it is small enough to pick an option."""
    found = re.fullmatch(r"(\d\d?)(\.0)?", as_text(answer).strip())
    return int(found[1]) if found else None


def letter_of(answer: Any, cell: Any, first_number: int) -> str:
    """The label of the option that a number picks."""
    labels, number = list(_labelled(cell)), _option_number(answer)
    if number is not None and 0 <= number - first_number < len(labels):
        return labels[number - first_number]
    if is_blank(answer) or not labels:
        return as_text(answer)
    raise RowError(f"its answer is {excerpt(answer)}, and its options count from {first_number}. Correct it")


def option_columns(row: dict[str, Any]) -> list[str]:
    """The columns of a row's options: one for each, or one that lists them."""
    lists = (*_LISTS, "answers") if "label" in row else _LISTS
    named = (name for name, cell in row.items() if normalized(name) in lists and not is_blank(cell))
    return list(_numbered(list(row)).values()) or [n for n in named if is_flat(_listed_in(row[n]))][:1]


def _numbered(names: list[str]) -> dict[str, str]:
    """The names that form a series, such as option_a and option_b, by their letter or number."""
    series: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if found := _OPTION.fullmatch(normalized(name)):
            series[found[1]][found[2]] = name
    for members in series.values():
        labels = "".join(sorted(members))
        if len(labels) > 1 and any(run.startswith(labels) for run in (ascii_lowercase, digits, digits[1:])):
            return {label.upper(): members[label] for label in labels}
    return {}
