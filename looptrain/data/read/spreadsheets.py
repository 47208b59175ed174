"""Rows from CSV and TSV files and from workbooks. Every cell is text, as a spreadsheet program shows it.

CSV is read by the standard library, since Arrow retypes cells such as 007 and cannot name a broken line.
"""

import csv
import datetime
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from looptrain.data.read.cells import BrokenCell, excerpt
from looptrain.data.read.header import HEADER_SEARCH_ROWS, TableSettings, filled_count, rows_under_header
from looptrain.data.read.row import MAX_ROW_CHARACTERS, TOO_LARGE, FileRows, Notice, Row, RowError
from looptrain.data.read.text_files import TextFile, bounded_lines, open_bytes
from looptrain.errors import InputError

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_SAMPLE_CHARACTERS = 32_000_000


def csv_rows(file: TextFile, table: TableSettings, start_only: bool = False) -> FileRows:
    """Read a CSV or TSV file, with the separator that best splits its first rows.

    With `start_only`, just the first rows are wanted, so the quotes are judged from the file's start.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    unquoted_tsv = _is_unquoted_tsv(file, start_only)

    def head(separator: str) -> list[list[str]]:
        rows = islice(_csv_cells(file, separator, unquoted_tsv, table.first_line), HEADER_SEARCH_ROWS)
        return [row.value for row in rows if isinstance(row.value, list)]

    def score(separator: str) -> tuple[int, int, int]:
        """Prefer a separator that gives a known header, then rows of equal width, then wide rows."""
        rows = head(separator)
        header_width = max((len(cells) for cells in rows if table.known.match(cells)), default=0)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1 and header_width != 1)
        return header_width, max(widths.values(), default=0), max(widths, default=0)

    separator = max("\t,;|" if ".tsv" in file.path.name.lower() else ",\t;|", key=score)
    # In a file typed as `a, b`, the space is part of the separator. The header and every row must show it.
    rows = [cells[1:] for cells in head(separator) if len(cells) > 1]
    if not table.is_format_1:  # a space is often left out before a quote
        rows[1:] = [cells for cells in rows[1:] if not all(re.search(f'[{separator}"\n]', c) for c in cells)]
    spaced = [[cell.startswith(" ") for cell in cells] for cells in rows]
    if spaced and all(spaced[0]) and all(map(any, spaced)):
        separator += " "
    read = rows_under_header(_csv_cells(file, separator, unquoted_tsv, table.first_line), table)
    return FileRows(read.rows, [*file.notices, *read.notices], file.share_read, is_table=True)


def _csv_cells(file: TextFile, separator: str, unquoted_tsv: bool, first_line: int) -> Iterator[Row]:
    """Yield each row that is not blank, as a list of cells or as a RowError."""
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and unquoted_tsv else csv.QUOTE_MINIMAL
    with file.open() as stream:

        def lines() -> Iterator[str]:
            for line in bounded_lines(stream):
                if line is None:
                    raise InputError(f"{file.path}, line {reader.line_num + 1}: {TOO_LARGE}.")
                row_lines.append(line if reader.line_num + 1 >= first_line else "\n")
                yield row_lines[-1]

        row_lines: list[str] = []
        spaced = len(separator) > 1
        reader = csv.reader(
            lines(), delimiter=separator[0], skipinitialspace=spaced, strict=True, quoting=quoting
        )
        blanks = 0
        while True:
            place = f"{file.path}, line {reader.line_num + 1}"
            row_lines.clear()
            try:
                cells: Any = next(reader, None)
            except csv.Error as error:
                problem = f'the quotes do not pair up ({error}). Quote the cell, and write " in it as ""'
                if "field limit" in str(error):
                    problem = f"{TOO_LARGE}, or close the quote that opens there"
                if len(row_lines) > 1:
                    notice = f"{place}: an open quote made one broken row of {len(row_lines):,} lines."
                    cells = RowError(problem, Notice("open quote", notice))
                elif separator == "\t":  # tab-separated files seldom use quoting, so keep the quote as text
                    cells = row_lines[0].rstrip("\n").split("\t")
                else:
                    cells = RowError(problem)
            if cells is None:
                return
            # A table that was copied from a chatbot may still have its Markdown code fence.
            if re.fullmatch(r"```\w*\s*", row_lines[0]):
                continue
            if not isinstance(cells, list) or any(map(str.strip, cells)):
                yield Row(place, cells, blank_rows_before=blanks)
                blanks = 0
            else:
                blanks += 1


def _is_unquoted_tsv(file: TextFile, start_only: bool) -> bool:
    """Whether quotes are ordinary text in this file.

    They are if all lines have the same number of tabs, and some quote breaks the rules of CSV quoting.
    """
    widths, has_bare_quote, characters = set(), False, 0
    with file.open() as stream:
        for line in filter(None, bounded_lines(stream)):
            if line.strip():
                cells = line.rstrip("\n").split("\t")
                widths.add(len(cells))
                has_bare_quote |= any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
            if len(widths) > 1 or widths == {1}:
                return False
            if start_only and (characters := characters + len(line)) > _SAMPLE_CHARACTERS:
                break
    return has_bare_quote


def excel_rows(path: Path, sheet_name: str | None, split: str, table: TableSettings) -> FileRows:
    """Read the sheet that `subset` or the split names, or else the only one with data. `*` names all."""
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
            texts = [
                "" if raw is None else _cell_text(cell) for cell, raw in zip(cells, written, strict=True)
            ]
            if number >= table.first_line and any(map(str.strip, texts)):
                blanks, previous = number - previous - 1, number
                yield Row(f"{path}, sheet {title}, line {number}", texts, blank_rows_before=blanks)

    titles = [sheet.title for sheet in books[0].worksheets]
    heads = {title: list(islice(cells_of(title), HEADER_SEARCH_ROWS)) for title in titles}
    filled = {name: [row.value for row in head] for name, head in heads.items() if head}
    if sheet_name and sheet_name not in (*heads, "*"):
        raise InputError(f"{path} has no sheet {sheet_name}. Set subset to one of: {', '.join(heads)}.")
    if table.is_format_1:  # the named sheet, or else the first that has a known header
        fitting = [name for name, head in filled.items() if any(map(table.known.match, head))]
        names = [sheet_name] if sheet_name else (fitting or list(filled))[:1]
    else:
        visible = {name: head for name, head in filled.items() if books[0][name].sheet_state == "visible"}
        names = _named_sheets(filled, sheet_name, split) or _sheets_with_data(visible or filled, table)
    if len(names) > 1 and not sheet_name:
        raise InputError(
            f"{path} has data on several sheets: {', '.join(names)}. Name one in data.subset, as in "
            f'subset = {excerpt(names[0])}, or read them all with subset = "*".'
        )
    notices, others = [], [name for name in filled if name not in names]
    if others and split == "train" and sheet_name in (None, "*"):
        notices.append(Notice("sheet", f"these sheets of {path.name} were not read: {', '.join(others)}."))
    # A workbook does not store the empty cells at a row's end.
    sheets = [rows_under_header(cells_of(name), table, pad_short_rows=True) for name in names]
    notices += [notice for sheet in sheets for notice in sheet.notices]
    return FileRows(chain.from_iterable(sheet.rows for sheet in sheets), notices, is_table=True)


def _named_sheets(titles: Iterable[str], sheet_name: str | None, split: str) -> list[str]:
    """The sheet that `subset` or the split names, if any."""
    of_split = [title for title in titles if title.lower() == split.lower()][:1]
    # `subset` also applies to `eval_path`, where it would choose the training rows again.
    if of_split and (split != "train" or not sheet_name):
        return of_split
    return [sheet_name] if sheet_name and sheet_name != "*" else []


def _sheets_with_data(heads: dict[str, list[list[str]]], table: TableSettings) -> list[str]:
    """The sheets with a known header or a table. One column counts as notes if another sheet has more."""
    fitting = [name for name, head in heads.items() if any(map(table.known.match, head))]
    widths = {name: max(map(filled_count, head)) for name, head in heads.items()}
    return [name for name in heads if name in fitting or widths[name] >= min(2, max(widths.values()))]


def _cell_text(cell: Any) -> str:
    """The text that a filled cell shows. Number formats such as 000, 0.00 and 0% are applied."""
    if cell.data_type == "e":
        return BrokenCell(cell.value or "#VALUE!")
    # A formula that was never computed has the default type "n". One that gave an empty text does not.
    if (value := cell.value) is None and cell.data_type == "n":
        return BrokenCell("#UNCOMPUTED")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return re.sub("(_x000D_|\r)\n?", "\n", "" if value is None else str(value))
    if plain := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        with localcontext(rounding=ROUND_HALF_UP):  # Excel rounds 2.5 to 3, and Python to 2
            size = Decimal(abs(value) if isinstance(value, int) else f"{abs(value):.15g}")
            sign = "-" if value < 0 else ""
            return f"{sign}{size:0{len(plain[0])}.{len(plain[2] or '')}{plain[3] or 'f'}}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
