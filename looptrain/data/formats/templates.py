"""Templates over a row's columns: `data.prompt`, `data.completion`, `data.fields` and `data.system`."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from string import ascii_uppercase
from typing import Any, NamedTuple

from looptrain.data.formats.turns import ANSWER_AS_JSON, OBJECT_AS_JSON, holds_messages
from looptrain.data.read.cells import (
    PYTHON_OPENINGS,
    TypedCell,
    as_text,
    cell_value,
    excerpt,
    is_blank,
    is_flat,
    listed,
    parsed_if_json,
)
from looptrain.data.read.known_columns import ABSENT, BRACED, is_in, lookup, matching_columns, root_of
from looptrain.data.read.row import RowError
from looptrain.errors import InputError

_NAME = re.compile(r"\w[\w -]*")
_PATH = re.compile(r"\w[\w -]*(\.-?\w[\w -]*|\[-?\d+\])*")
_LABELLED = re.compile(r"(.+):([A01])")
_LOOKUP = re.compile(r"\{(\w+)(\.$|\[$|\[\w+\]\})")  # a lookup by another column: {a.{b}}, {a[{b}]}, {a[b]}
_AFTER_COMMAND = re.compile(r"(\\[a-z]{2,})\{([^{}]+)\}")  # as in \boxed{answer}
_WITH_FORMAT = re.compile(r"([^:!]+)[:!][<>^=+,#\d.]*[a-z%]?")  # as in Python's {price:.2f}

Columns = dict[str, Any]


class Placeholder(NamedTuple):
    path: str
    first_label: str = ""  # A, 0 or 1, as in {options:A}


class ColumnTemplate:
    """A text in which `{name}` stands for a column, `{{name}}` for those braces, and `{{{name}}}` for both.

    Other braces are text, so JSON and LaTeX need no escaping. `sample` holds rows of the file, since a column
    may have any name, such as `Price ($)`.
    """

    def __init__(self, text: str, field: str, sample: Sequence[Columns]) -> None:
        self.text, self.field = text, field
        self._pieces: list[str | Placeholder] = []
        done = 0
        for found in BRACED.finditer(text):
            name, braces = found[found.lastindex or 0], len(found[0]) - len(found[0].lstrip("{"))
            labelled = _LABELLED.fullmatch(name) if braces == 1 and field != "system" else None
            pieces: list[str | Placeholder]
            if labelled and is_in(labelled[1], sample):
                pieces = [Placeholder(*labelled.groups())]
            elif not self._is_column(name, sample):
                continue
            elif braces == 1:
                pieces = [Placeholder(name)]
            elif braces == 3 and is_in(name, sample):
                pieces = ["{", Placeholder(name), "}"]
            else:
                pieces = [found[0][1:-1]]
            self._pieces += [text[done : found.start()], *pieces]
            done = found.end()
        self._pieces.append(text[done:])
        self.paths = list(dict.fromkeys(p.path for p in self._pieces if isinstance(p, Placeholder)))
        self._in_json = _places_in_json(self._pieces) if field == "completion" else {}

    def around_its_column(self) -> list[str]:
        """The literal texts around the template's only column. Empty for several columns, or for {name:A}."""
        if len(self.paths) != 1 or any(isinstance(p, Placeholder) and p.first_label for p in self._pieces):
            return []
        runs = groupby(self._pieces, lambda piece: isinstance(piece, str))
        return ["".join(map(str, texts)) for is_text, texts in runs if is_text]

    def _is_column(self, name: str, sample: Sequence[Columns]) -> bool:
        if _NAME.fullmatch(name) or (name == name.strip() and is_in(name, sample)):
            return True
        if not _PATH.fullmatch(name):
            return False
        # A system prompt may speak of {user.name} as text. It is a path only if it leads into an object.
        roots = (parsed_if_json(row[root[0]]) for row in sample if (root := root_of(name, row)))
        return self.field != "system" or any(isinstance(value, dict | list) for value in roots)

    def fill(self, row: Columns, changes: set[str], escapes_json: bool = True) -> str:
        """The text for a row. If all its values are blank, the text is empty, so that the row is dropped."""
        values = {p: self._value(row, p, changes) for p in self._pieces if isinstance(p, Placeholder)}
        blank = [not value.strip() for value in values.values()]
        if self.field != "system" and blank and all(blank):
            return ""
        if self.field == "completion" and any(blank):
            changes.add("a column that data.completion names is empty")
        texts = [values[p] if isinstance(p, Placeholder) else p for p in self._pieces]
        for at, (path, is_quoted) in self._in_json.items() if escapes_json else ():
            texts[at] = _json(texts[at])[1:-1] if is_quoted else _as_json_value(lookup(row, path))
        return "".join(texts)

    def _value(self, row: Columns, placeholder: Placeholder, changes: set[str]) -> str:
        """A value as text. A list has one item per line."""
        path, first_label = placeholder
        if (value := lookup(row, path)) is ABSENT:
            raise RowError(f"data.{self.field} names the column {excerpt(path)}, which the row lacks. Add it")
        # Parse a list that a table's cell holds as text, except in an answer, which may be meant as JSON.
        if self.field == "prompt" or first_label:
            items = parsed_if_json(value)
            is_texts = isinstance(items, list) and all(isinstance(item, str) for item in items)
            value = items if is_texts or first_label else value
        if isinstance(value, list) and holds_messages(value):
            raise RowError(
                f"data.{self.field} names {excerpt(path)}, which holds messages and not text. "
                f"Name one message's text, as in {{{path}.0.content}}, or name the column in data.columns"
            )
        if not is_flat(value) and not is_blank(value):
            changes.add(ANSWER_AS_JSON if self.field == "completion" else OBJECT_AS_JSON)
        if first_label and not is_blank(value):
            if not isinstance(value, list):
                raise RowError(f"{excerpt(path)} is not a list, so it cannot be labelled. Write it as JSON")
            labels = ascii_uppercase if first_label == "A" else range(int(first_label), len(value) + 1)
            if len(value) > len(labels):
                raise RowError(f"{excerpt(path)} has more items than there are letters. Write {{{path}:1}}")
            value = [f"{label}. {as_text(item)}" for label, item in zip(labels, value, strict=False)]
        if isinstance(value, list):
            return "\n".join(map(as_text, value))
        return "" if value == {} else as_text(value)

    def refuse_mistakes(self, sample: Sequence[Columns], place: str) -> None:
        """Raise an InputError for a missing column, or for braces that were probably meant otherwise."""
        key, names = f"data.{self.field}", list(sample[0])
        for path in self.paths:
            if not is_in(path, sample):
                raise InputError(
                    f"{place}: {key} names {{{path}}}, which the rows lack. The columns are {listed(names)}. "
                    f"For the braces themselves, write {{{{ }}}}, as in {{{{{path}}}}}."
                )
        braced = [found[found.lastindex or 0].strip() for found in BRACED.finditer(self.text)]
        for name in [] if self.paths else [self.text.strip(), *braced]:
            if is_in(name, sample):
                raise InputError(f"{key} names no column, so all rows are alike. Write {{{name}}} in it.")
        unread = (name for name in braced if name not in self.paths and not _LABELLED.fullmatch(name))
        literals = (piece for piece in self._pieces if isinstance(piece, str))
        for found in filter(None, [*map(_WITH_FORMAT.fullmatch, unread), *map(_LOOKUP.search, literals)]):
            if matching_columns(found[1], names):
                raise InputError(f"{key} cannot format {found[1]}, or pick from it. Use data.transform.")
        command = _AFTER_COMMAND.search(self.text)
        if self.field == "completion" and command and command[2] in self.paths:
            escaped = command[0].replace("{", "{{{").replace("}", "}}}")
            raise InputError(f"{key} would lose the braces of {command[0]}. Write {escaped}.")
        if '{{"' in self.text:
            raise InputError(f'{key} has {{{{", and both braces would be trained. Write JSON with one.')


class FieldsTemplate(ColumnTemplate):
    """`data.fields`: an answer that is a JSON object of these columns."""

    def __init__(self, paths: list[str]) -> None:
        self.text, self.field, self.paths = f"JSON of {', '.join(paths)}", "fields", paths

    def fill(self, row: Columns, changes: set[str], escapes_json: bool = True) -> str:
        """The object for a row. A row in which nothing was found is an example too, with every field null."""
        values = {}
        for path in self.paths:
            value = lookup(row, path)
            is_empty = value is ABSENT or (isinstance(value, str) and not value.strip())
            values[path] = None if is_empty else cell_value(value) if isinstance(value, TypedCell) else value
        # Parquet has decimals and dates, and Python writes NaN and Infinity, none of which JSON has.
        text = json.dumps(values, default=lambda value: cell_value(as_text(value)))
        return json.dumps(json.loads(text, parse_constant=cell_value), ensure_ascii=False)

    def refuse_mistakes(self, sample: Sequence[Columns], place: str) -> None:
        for path in self.paths:
            if self.paths.count(path) > 1:
                raise InputError(f"data.fields names {excerpt(path)} twice. Remove one.")
            if not is_in(path, sample):
                raise InputError(
                    f"{place}: data.fields names {excerpt(path)}, which the first rows lack. "
                    f"The columns are {listed(sample[0])}."
                )


def _places_in_json(pieces: list[str | Placeholder]) -> dict[int, tuple[str, bool]]:
    """The placeholders that are inside JSON, by position: each one's path, and whether it is in quotes."""
    texts = ["1" if isinstance(piece, Placeholder) else piece for piece in pieces]
    outline, places, end = "".join(texts), {}, 0
    # Only a bracket that a string follows counts as JSON, since [{n}] may be a citation.
    for opening in re.finditer(r'[\[{][\s\[{]*"', outline):
        if (start := opening.start()) < end:
            continue
        with suppress(ValueError):
            end = json.JSONDecoder().raw_decode(outline, start)[1]
            for at, piece in enumerate(pieces):
                if isinstance(piece, Placeholder) and start < (offset := len("".join(texts[:at]))) < end:
                    places[at] = piece.path, re.sub(r"\\.", "", outline[start:offset]).count('"') % 2 == 1
    return places


def _as_json_value(value: Any) -> str:
    """A cell as a JSON value. A table's numbers are text, so text that is valid JSON stays as it is."""
    if is_blank(value) and not isinstance(value, dict | list):
        return "null"
    text = as_text(parsed_if_json(value) if as_text(value).startswith(PYTHON_OPENINGS) else value)
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=int)  # `int` fails on NaN and Infinity, which are not JSON
        return text
    return _json(text)


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
