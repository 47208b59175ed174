"""Recognising the options of a multiple-choice row, and giving them letters."""

import re
from collections import defaultdict
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

from looptrain.data.read.cells import as_text, excerpt, is_blank, is_flat, parsed_if_json
from looptrain.data.read.known_columns import ABSENT, lookup, normalized
from looptrain.data.read.row import RowError

# The name of one option's column, such as A, option_a, opa, choice 1, ending0 or answer_b.
_OPTION = re.compile(
    r"((?:mc_)?(?:option|opt|op|choice|answer|ans|ending|sol|alternative|candidate)_?|)\(?([a-j]|\d)[.)]?"
)
_LISTS = ("options", "choices", "endings", "candidates", "alternatives", "answer_choices", "answer_options")
_KEY = re.compile(r"\(?([a-j]|\d)(\.0|[.)])?", re.IGNORECASE)
_NAMED_KEY = re.compile(r"(?i:option|choice)[ _]?([A-Ja-j]|\d)\b|\b[A-J](\W*$|[.):\"'])")


@dataclass(frozen=True)
class OptionColumns:
    """Where a file keeps its options."""

    columns: list[str]
    paths: list[str]  # the path of each option, or the one path of their list

    @property
    def list_column(self) -> str:
        """The column that lists the options, or "" if each option has its own column."""
        return self.columns[0] if len(self.columns) == 1 else ""

    def texts(self, row: dict[str, Any]) -> list[str]:
        values = [parsed_if_json(lookup(row, path)) for path in self.paths]
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [as_text(item).strip() for item in items if item is not ABSENT and not is_blank(item)]

    def names_one(self, answer: Any, row: dict[str, Any]) -> bool:
        """Whether an answer picks an option: by letter, number or text, or as in `The answer is B.`"""
        text = as_text(answer).strip()
        is_key = _KEY.fullmatch(text) or _NAMED_KEY.search(text if len(text) < 60 else text[-20:])
        return bool(is_key) or text in self.texts(row)


def labelled_options(cell: Any) -> dict[str, str]:
    """The options in a cell, by their own labels or else by letters."""
    value = [] if is_blank(cell) else parsed_if_json(cell)
    if isinstance(value, dict) and (keys := _numbered(list(value))):
        return {label: as_text(value[key]) for label, key in keys.items()}
    texts = next((found for key in ("text", "value") if (found := lookup(value, key)) is not ABSENT), value)
    labels = own if isinstance(own := lookup(value, "label"), list) else list(ascii_uppercase)
    if not isinstance(texts, list) or len(texts) > len(labels):
        raise RowError(f"its options are {excerpt(cell)}. Write them as a list of at most 26")
    return dict(zip(map(as_text, labels), map(as_text, texts), strict=False))


def as_lettered_lines(cell: Any) -> str:
    """A line such as `A. text` for each option, unless the texts already start with their letters."""
    options = labelled_options(cell)
    if all(re.match(rf"\(?{re.escape(label)}[.):]", text) for label, text in options.items()):
        return "\n".join(options.values())
    return "\n".join(f"{label}. {text}" for label, text in options.items())


def option_number(answer: Any) -> int | None:
    """The answer as a number, if it is small enough to pick an option."""
    found = re.fullmatch(r"(\d\d?)(\.0)?", as_text(answer).strip())
    return int(found[1]) if found else None


def letter_of(answer: Any, cell: Any, first_number: int) -> str:
    """The label of the option that a number picks."""
    labels, number = list(labelled_options(cell)), option_number(answer)
    if number is not None and 0 <= number - first_number < len(labels):
        return labels[number - first_number]
    if is_blank(answer) or not labels:
        return as_text(answer)
    raise RowError(f"its answer is {excerpt(answer)}, and its options count from {first_number}. Correct it")


def find_options(row: dict[str, Any]) -> OptionColumns | None:
    """The options of a row: a column for each, or one column that lists them."""
    if paths := _numbered(list(row)):
        return OptionColumns(list(paths.values()), list(paths.values()))
    for name, cell in row.items():
        is_list = normalized(name) in _LISTS or (normalized(name) == "answers" and "label" in row)
        if not is_list or is_blank(cell):
            continue
        value = parsed_if_json(cell)
        if isinstance(value, dict) and (paths := _numbered(list(value))):
            return OptionColumns([name], [f"{name}.{key}" for key in paths.values()])
        for path in name, f"{name}.text", f"{name}.value":
            if (listed := lookup(row, path)) is not ABSENT and is_flat(parsed_if_json(listed)):
                return OptionColumns([name], [path])
    return None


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
