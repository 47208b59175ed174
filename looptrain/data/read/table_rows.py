"""Rows from CSV files and workbooks. Every cell stays text."""

import csv
import datetime
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from looptrain.data.formats.known_formats import besides_text
from looptrain.data.read.files import bounded_lines, open_bytes, open_text
from looptrain.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Row, RowError
from looptrain.errors import InputError

Known = Callable[[Iterable[str]], bool]  # whether some column names make a format
_HEAD = 30  # the rows in which the header is looked for
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def csv_rows(path: Path, known: Known, notices: list[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    bare_tabs = _is_unquoted(path)

    def head(separator: str) -> list[list[str]]:
        rows = islice(_csv_cells(path, separator, bare_tabs, []), _HEAD)
        return [row.value for row in rows if isinstance(row.value, list)]

    def fit(separator: str) -> tuple[int, int, int]:
        rows = head(separator)
        header = max((len(cells) for cells in rows if known(cells)), default=0)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1 and header != 1)
        return header, max(widths.values(), default=0), max(widths, default=0)

    separator = max("\t,;|" if ".tsv" in path.name.lower() else ",\t;|", key=fit)
    # A space belongs to the separator where the header has it after each one, and no row lacks it.
    spaced = [[cell.startswith(" ") for cell in cells[1:]] for cells in head(separator) if len(cells) > 1]
    if spaced and all(spaced[0]) and all(map(any, spaced)):
        separator += " "
    return _under_header(_csv_cells(path, separator, bare_tabs, notices), known, notices)


def _csv_cells(path: Path, separator: str, bare_tabs: bool, notices: list[str]) -> Iterator[Row]:
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and bare_tabs else csv.QUOTE_MINIMAL
    with open_text(path, notices) as file:

        def lines() -> Iterator[str]:
            for line in bounded_lines(file):
                if line is None:
                    raise InputError(f"{path}, line {reader.line_num + 1}: {TOO_LARGE}.")
                source.append(line)
                yield line

        source: list[str] = []
        spaced = len(separator) > 1
        reader = csv.reader(
            lines(), delimiter=separator[0], skipinitialspace=spaced, strict=True, quoting=quoting
        )
        while True:
            place = f"{path}, line {reader.line_num + 1}"
            source.clear()
            try:
                cells: Any = next(reader, None)
            except csv.Error as error:
                cells = RowError(
                    f'the quotes do not pair up ({error}). Quote the cell, and write " in it as ""'
                )
                if separator == "\t" and len(source) == 1:  # tab-separated files seldom quote at all
                    cells = source[0].rstrip("\n").split("\t")
                elif len(source) > 1:
                    notices.append(f"{place}: an open quote made one broken row of {len(source):,} lines.")
            if cells is None:
                return
            is_fence = re.fullmatch(r"```\w*\s*", source[0])  # around a table that was copied from a chat
            if not is_fence and (not isinstance(cells, list) or any(cell.strip() for cell in cells)):
                yield Row(place, cells)


def _is_unquoted(path: Path) -> bool:
    """Whether each line is one tab-separated row, and a cell has a quote that no CSV writer would leave."""
    widths, has_bare_quote = set(), False
    with open_text(path, []) as file:
        for line in filter(None, bounded_lines(file)):
            if line.strip():
                cells = line.rstrip("\n").split("\t")
                widths.add(len(cells))
                has_bare_quote |= any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
            if len(widths) > 1 or widths == {1}:
                return False
    return has_bare_quote


def excel_rows(path: Path, sheet_name: str | None, known: Known, notices: list[str]) -> Iterator[Row]:
    import openpyxl

    with open_bytes(path) as file:
        book = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)

    def cells_of(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs state a wrong size
        for number, cells in enumerate(sheet.iter_rows(), 1):
            texts = [_shown(cell) for cell in cells]
            if any(text.strip() for text in texts):
                yield Row(f"{path}, sheet {sheet.title}, line {number}", texts)

    heads = {sheet.title: list(islice(cells_of(sheet), _HEAD)) for sheet in book.worksheets}
    filled = [name for name, head in heads.items() if head]
    if sheet_name and sheet_name not in heads:
        raise InputError(f"{path} has no sheet {sheet_name}. Set subset to one of: {', '.join(heads)}.")
    fitting = [name for name in filled if any(known(row.value) for row in heads[name])]
    name = sheet_name or next(iter(fitting or filled or heads))
    if not sheet_name and len(filled) > 1:
        notices.append(f"only the sheet {name} of {path.name} was read. `subset` names another.")
    # A workbook does not store the empty cells at a row's end.
    return _under_header(cells_of(book[name]), known, notices, may_end_early=True)


def _shown(cell: Any) -> str:
    """The cell as the spreadsheet shows it, where its format is a plain one such as 000, 0.00 or 0%."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return re.sub("(_x000D_|\r)\n?", "\n", "" if value is None else str(value))
    if plain := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        with localcontext(rounding=ROUND_HALF_UP):  # where Python rounds 2.5 to 2
            size = Decimal(abs(value) if isinstance(value, int) else f"{abs(value):.15g}")
            return "-" * (value < 0) + f"{size:0{len(plain[0])}.{len(plain[2] or '')}{plain[3] or 'f'}}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _under_header(
    rows: Iterator[Row], known: Known, notices: list[str], may_end_early: bool = False
) -> Iterator[Row]:
    head = list(islice(rows, _HEAD))
    tidy = [row.value if isinstance(row.value, list) else [] for row in head]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in tidy]
    if not any(filled):
        yield from head
        return
    # A title has fewer cells than the table under it.
    wide = [index for index, count in enumerate(filled) if count >= min(2, max(filled))]

    def is_header(index: int) -> bool:
        # Under a row as wide, and beside sentences, a cell that says "text" is a value.
        rows_above = sum(count >= filled[index] for count in filled[:index])
        among_data = rows_above > 1 or (rows_above and any(re.search("[.?!]$", cell) for cell in tidy[index]))
        return known(besides_text(tidy[index]) if among_data else tidy[index])

    at = next(filter(is_header, [*wide, 0]), wide[0])
    if at:
        notices.append(f"{at} line{'s' * (at > 1)} above the header {'were' if at > 1 else 'was'} not read.")
    names: list[str] = []
    for name in tidy[at]:  # a repeated name gets a twin that detection takes for a rival
        while name in names:
            name += " "
        names.append(name)
    for place, cells in chain(head[at + 1 :], rows):
        if isinstance(cells, RowError):
            yield Row(place, cells)
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = (
                f"{len(cells)} cells stand under {len(names)} headers. Quote cells that hold the separator"
            )
            yield Row(place, RowError(problem))
        elif cells != tidy[at]:  # files that were joined repeat their header
            yield Row(place, dict(zip(names, cells + [""] * len(names) * may_end_early, strict=False)))
