"""Rows from a workbook. Every cell is the text that the spreadsheet shows."""

import datetime
import io
import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from looptrain.data.read.cells import BrokenCell, excerpt
from looptrain.data.read.decoding import open_bytes
from looptrain.data.read.header import HEADER_SEARCH_ROWS, TableSettings, filled_count, rows_under_header
from looptrain.data.read.row import FileRows, Notice, Row
from looptrain.errors import InputError


def excel_rows(path: Path, sheet_name: str | None, split: str, table: TableSettings) -> FileRows:
    """Read the named sheet of a workbook, the split's, or else the only one with data. `*` names all."""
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
        previous = 0
        for number, (cells, written) in enumerate(rows, 1):
            texts = ["" if raw is None else _text(cell) for cell, raw in zip(cells, written, strict=True)]
            if number >= table.first_line and any(map(str.strip, texts)):
                blanks, previous = number - previous - 1, number
                yield Row(f"{path}, sheet {title}, line {number}", texts, blank_rows_before=blanks)

    titles = [sheet.title for sheet in books[0].worksheets]
    heads = {title: list(islice(cells_of(title), HEADER_SEARCH_ROWS)) for title in titles}
    filled = {name: [row.value for row in head] for name, head in heads.items() if head}
    if sheet_name and sheet_name not in (*heads, "*"):
        raise InputError(f"{path} has no sheet {sheet_name}. Set subset to one of: {', '.join(heads)}.")
    notices = []
    of_split = next((name for name in filled if name.lower() == split.lower()), None)
    # `subset` also applies to `eval_path`, where it would choose the training rows again.
    if of_split and not table.is_format_1 and (split != "train" or not sheet_name):
        names = [of_split]
        if others := [name for name in filled if name != of_split and split == "train"]:
            notices.append(
                Notice("sheet", f"these sheets of {path.name} were not read: {', '.join(others)}.")
            )
    elif sheet_name and sheet_name != "*":
        names = [sheet_name]
    else:
        shown = {name: head for name, head in filled.items() if books[0][name].sheet_state == "visible"}
        names = _sheets_with_data(filled if table.is_format_1 else shown or filled, table)
        if len(names) > 1 and not sheet_name:
            raise InputError(
                f"{path} has data on several sheets: {', '.join(names)}. Name one in data.subset, as in "
                f'subset = {excerpt(names[0])}, or read them all with subset = "*".'
            )
        if notes := [name for name in filled if name not in names]:
            notice = f"hidden sheets and notes in {path.name} were not read: {', '.join(notes)}."
            notices.append(Notice("sheet", notice))
    # A workbook does not store the empty cells at a row's end.
    sheets = [rows_under_header(cells_of(name), table, pad_short_rows=True) for name in names]
    notices += [notice for sheet in sheets for notice in sheet.notices]
    return FileRows(chain.from_iterable(sheet.rows for sheet in sheets), notices)


def _sheets_with_data(heads: dict[str, list[list[str]]], table: TableSettings) -> list[str]:
    """The sheets with a known header or with a table. Notes are a single column beside a wider table."""
    fitting = [name for name, head in heads.items() if any(map(table.known.match, head))]
    if table.is_format_1:
        return (fitting or list(heads))[:1]
    widths = {name: max(map(filled_count, head)) for name, head in heads.items()}
    return [name for name in heads if name in fitting or widths[name] >= min(2, max(widths.values()))]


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
