"""Rows from a workbook. Every cell is the text that the spreadsheet shows."""

import datetime
import io
import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from pathlib import Path
from typing import Any

from looptrain.data.read.cells import BrokenCell
from looptrain.data.read.decoding import open_bytes
from looptrain.data.read.header import HEADER_SEARCH_ROWS, rows_under_header
from looptrain.data.read.known_columns import KnownColumns
from looptrain.data.read.row import FileRows, Notice, Row
from looptrain.errors import InputError


def excel_rows(path: Path, sheet_name: str | None, known: KnownColumns) -> FileRows:
    """Read the named sheet of a workbook, or else the first sheet that has a known header."""
    import openpyxl

    with open_bytes(path) as file:
        saved = file.read()
    # The library gives a cell's value or its formula, never both, so the workbook is opened once for each.
    books = [
        openpyxl.load_workbook(io.BytesIO(saved), read_only=True, data_only=only) for only in (True, False)
    ]

    def cells_of(title: str) -> Iterator[Row]:
        for book in books:
            book[title].reset_dimensions()  # some programs save a wrong sheet size, which would hide rows
        rows = zip(books[0][title].iter_rows(), books[1][title].iter_rows(values_only=True), strict=True)
        for number, (cells, written) in enumerate(rows, 1):
            texts = ["" if raw is None else _text(cell) for cell, raw in zip(cells, written, strict=True)]
            if any(map(str.strip, texts)):
                yield Row(f"{path}, sheet {title}, line {number}", texts)

    titles = [sheet.title for sheet in books[0].worksheets]
    heads = {title: list(islice(cells_of(title), HEADER_SEARCH_ROWS)) for title in titles}
    filled = [name for name, head in heads.items() if head]
    if sheet_name and sheet_name not in heads:
        raise InputError(f"{path} has no sheet {sheet_name}. Set subset to one of: {', '.join(heads)}.")
    fitting = [name for name in filled if any(known.match(row.value) for row in heads[name])]
    name = sheet_name or next(iter(fitting or filled or heads))
    notices = []
    if not sheet_name and len(filled) > 1:
        notices.append(
            Notice("sheet", f"only the sheet {name} of {path.name} was read. `subset` names another.")
        )
    # A workbook does not store the empty cells at a row's end.
    table = rows_under_header(cells_of(name), known, pad_short_rows=True)
    return FileRows(table.rows, [*notices, *table.notices])


def _text(cell: Any) -> str:
    """The text of a cell in which something is written."""
    if cell.data_type == "e":
        return BrokenCell(cell.value or "#VALUE!")
    # A formula that gave an empty text has a type that says so. One that was never computed has none.
    return (
        BrokenCell("#UNCOMPUTED") if cell.value is None and cell.data_type == "n" else _displayed_text(cell)
    )


def _displayed_text(cell: Any) -> str:
    """The text that the spreadsheet shows for a cell. Number formats such as 000, 0.00 and 0% are applied."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return re.sub("(_x000D_|\r)\n?", "\n", "" if value is None else str(value))
    if plain := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        with localcontext(rounding=ROUND_HALF_UP):  # Excel rounds 2.5 to 3, and Python to 2
            size = Decimal(abs(value) if isinstance(value, int) else f"{abs(value):.15g}")
            return "-" * (value < 0) + f"{size:0{len(plain[0])}.{len(plain[2] or '')}{plain[3] or 'f'}}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
