"""Telling which columns of a table hold numbers, booleans or JSON, for `data.fields`."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache, partial
from itertools import islice
from typing import Any

from looptrain.data.read.cells import BrokenCell, parsed_if_json
from looptrain.data.read.row import FileRows, Row

# 02134, +4412 and 12e4 do not match, nor does an id of over 15 digits, which many JSON parsers would round.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d\d)?", re.ASCII)
_CONSTANTS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}

Opener = Callable[[], FileRows]


class TypedCell(str):
    """A table's cell from a column that holds no text. `cell_value` gives what it stands for."""


def cell_value(cell: str) -> Any:
    """The number, boolean, list, object or null that a cell spells. Any other cell is returned as it is."""
    text = cell.strip()
    if text in ("", "NaN", "nan"):
        return None
    if _NUMBER.fullmatch(text) and Decimal(repr(float(text))) == Decimal(text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return _CONSTANTS.get(text, parsed_if_json(cell))


def with_typed_cells(openers: Sequence[Opener], limit: int | None) -> list[Opener]:
    """Mark each TypedCell. This reads the tables twice, since any row may show that a column holds text."""

    @cache
    def text_columns() -> set[str]:
        tables = (file for open_file in openers if (file := open_file()).is_table)
        rows = islice((row.value for table in tables for row in table.rows), limit)
        names: set[str] = set()
        for row in rows:
            for name, cell in row.items() if isinstance(row, dict) else ():
                if name not in names and isinstance(cell_value(cell), str) and type(cell) is not BrokenCell:
                    names.add(name)
        return names

    def marked(row: Row) -> Row:
        if not isinstance(row.value, dict):
            return row
        typed = [n for n, cell in row.value.items() if n not in text_columns() and type(cell) is str]
        return row._replace(value=row.value | {name: TypedCell(row.value[name]) for name in typed})

    def open_marked(open_file: Opener) -> FileRows:
        file = open_file()
        return file._replace(rows=map(marked, file.rows)) if file.is_table else file

    return [partial(open_marked, open_file) for open_file in openers]
