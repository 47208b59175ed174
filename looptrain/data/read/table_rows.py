"""Rows from CSV files and workbooks. Every cell stays text."""

import csv
import datetime
import io
import re
from collections import Counter
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from looptrain.data.read.decoding import TextFile, bounded_lines, open_bytes
from looptrain.data.read.known_columns import KnownColumns
from looptrain.data.read.row import MAX_ROW_CHARACTERS, TOO_LARGE, FileRows, Row, RowError
from looptrain.errors import InputError

_HEADER_SEARCH_ROWS = 30
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def csv_rows(file: TextFile, known: KnownColumns) -> FileRows:
    """Read a CSV or TSV file, with the separator that best splits its first rows."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    unquoted_tsv = _is_unquoted_tsv(file)

    def head(separator: str) -> list[list[str]]:
        rows = islice(_csv_cells(file, separator, unquoted_tsv), _HEADER_SEARCH_ROWS)
        return [row.value for row in rows if isinstance(row.value, list)]

    def score(separator: str) -> tuple[int, int, int]:
        """Prefer a separator that gives a known header, then rows of equal width, then wide rows."""
        rows = head(separator)
        header_width = max((len(cells) for cells in rows if known.match(cells)), default=0)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1 and header_width != 1)
        return header_width, max(widths.values(), default=0), max(widths, default=0)

    separator = max("\t,;|" if ".tsv" in file.path.name.lower() else ",\t;|", key=score)
    # In a file typed as `a, b`, the space is part of the separator. The header and every row must show it.
    spaced = [[cell.startswith(" ") for cell in cells[1:]] for cells in head(separator) if len(cells) > 1]
    if spaced and all(spaced[0]) and all(map(any, spaced)):
        separator += " "
    return _rows_under_header(_csv_cells(file, separator, unquoted_tsv), known)


def _csv_cells(file: TextFile, separator: str, unquoted_tsv: bool) -> Iterator[Row]:
    """Yield each row that is not blank, as a list of cells or as a RowError."""
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and unquoted_tsv else csv.QUOTE_MINIMAL
    with file.open() as stream:

        def lines() -> Iterator[str]:
            for line in bounded_lines(stream):
                if line is None:
                    raise InputError(f"{file.path}, line {reader.line_num + 1}: {TOO_LARGE}.")
                row_lines.append(line)
                yield line

        row_lines: list[str] = []
        spaced = len(separator) > 1
        reader = csv.reader(
            lines(), delimiter=separator[0], skipinitialspace=spaced, strict=True, quoting=quoting
        )
        while True:
            place = f"{file.path}, line {reader.line_num + 1}"
            row_lines.clear()
            try:
                cells: Any = next(reader, None)
            except csv.Error as error:
                problem = f'the quotes do not pair up ({error}). Quote the cell, and write " in it as ""'
                if len(row_lines) > 1:
                    notice = f"{place}: an open quote made one broken row of {len(row_lines):,} lines."
                    cells = RowError(problem, notice)
                elif separator == "\t":  # tab-separated files seldom use quoting, so keep the quote as text
                    cells = row_lines[0].rstrip("\n").split("\t")
                else:
                    cells = RowError(problem)
            if cells is None:
                return
            # A table that was copied from a chatbot may still have its Markdown code fence.
            is_fence = re.fullmatch(r"```\w*\s*", row_lines[0])
            if not is_fence and (not isinstance(cells, list) or any(cell.strip() for cell in cells)):
                yield Row(place, cells)


def _is_unquoted_tsv(file: TextFile) -> bool:
    """Whether quotes are ordinary text in this file.

    They are if all lines have the same number of tabs, and some quote breaks the rules of CSV quoting.
    """
    widths, has_bare_quote = set(), False
    with file.open() as stream:
        for line in filter(None, bounded_lines(stream)):
            if line.strip():
                cells = line.rstrip("\n").split("\t")
                widths.add(len(cells))
                has_bare_quote |= any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
            if len(widths) > 1 or widths == {1}:
                return False
    return has_bare_quote


def excel_rows(path: Path, sheet_name: str | None, known: KnownColumns) -> FileRows:
    """Read the named sheet of a workbook, or else the first sheet that has a known header."""
    import openpyxl

    with open_bytes(path) as file:
        book = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)

    def cells_of(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs save a wrong sheet size, which would hide rows
        for number, cells in enumerate(sheet.iter_rows(), 1):
            texts = [_displayed_text(cell) for cell in cells]
            if any(text.strip() for text in texts):
                yield Row(f"{path}, sheet {sheet.title}, line {number}", texts)

    heads = {sheet.title: list(islice(cells_of(sheet), _HEADER_SEARCH_ROWS)) for sheet in book.worksheets}
    filled = [name for name, head in heads.items() if head]
    if sheet_name and sheet_name not in heads:
        raise InputError(f"{path} has no sheet {sheet_name}. Set subset to one of: {', '.join(heads)}.")
    fitting = [name for name in filled if any(known.match(row.value) for row in heads[name])]
    name = sheet_name or next(iter(fitting or filled or heads))
    notices = []
    if not sheet_name and len(filled) > 1:
        notices.append(f"only the sheet {name} of {path.name} was read. `subset` names another.")
    # A workbook does not store the empty cells at a row's end.
    table = _rows_under_header(cells_of(book[name]), known, pad_short_rows=True)
    return FileRows(table.rows, [*notices, *table.notices])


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


def _rows_under_header(rows: Iterator[Row], known: KnownColumns, pad_short_rows: bool = False) -> FileRows:
    """Find the header among the first rows, and turn each row below it into a dict."""
    head = list(islice(rows, _HEADER_SEARCH_ROWS))
    header_index = _find_header([row.value if isinstance(row.value, list) else [] for row in head], known)
    if header_index is None:
        return FileRows(iter(head))
    above = [row.value for row in head[:header_index]]
    notices = [error.notice for error in above if isinstance(error, RowError) and error.notice]
    if above:
        lines = (
            "1 line above the header was" if len(above) == 1 else f"{len(above)} lines above the header were"
        )
        notices.append(f"{lines} not read.")
    below = chain(head[header_index + 1 :], rows)
    return FileRows(_as_dicts(head[header_index].value, below, pad_short_rows), notices)


def _find_header(head: list[list[str]], known: KnownColumns) -> int | None:
    """The index of the first row with known column names, or else of the first that is not a title."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in head]
    if not any(filled):
        return None
    # A title has fewer cells than the table under it.
    wide = [index for index, count in enumerate(filled) if count >= min(2, max(filled))]

    def is_header(index: int) -> bool:
        # A cell that says "text" is only a value if its row looks like data: other rows that are as wide
        # come before it, or one does and this row holds a sentence.
        rows_above = sum(count >= filled[index] for count in filled[:index])
        has_sentence = any(re.search("[.?!]$", cell) for cell in head[index])
        return known.match(head[index], ignore_generic=rows_above > 1 or (rows_above == 1 and has_sentence))

    return next(filter(is_header, [*wide, 0]), wide[0])


def _as_dicts(header: list[str], rows: Iterator[Row], pad_short_rows: bool) -> Iterator[Row]:
    names: list[str] = []
    for name in header:
        # A space keeps both columns of a repeated name, so that the user is asked which one to use.
        while name in names:
            name += " "
        names.append(name)
    padding = [""] * len(names) if pad_short_rows else []
    for place, cells in rows:
        if isinstance(cells, RowError):
            yield Row(place, cells)
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = (
                f"{len(cells)} cells stand under {len(names)} headers. Quote cells that hold the separator"
            )
            yield Row(place, RowError(problem))
        elif cells != header:  # concatenated files repeat their header
            yield Row(place, dict(zip(names, cells + padding, strict=False)))
