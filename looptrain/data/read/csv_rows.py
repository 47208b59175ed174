"""Rows from CSV and TSV files. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from looptrain.data.read.decoding import TextFile, bounded_lines
from looptrain.data.read.header import HEADER_SEARCH_ROWS, TableSettings, rows_under_header
from looptrain.data.read.row import MAX_ROW_CHARACTERS, TOO_LARGE, FileRows, Notice, Row, RowError
from looptrain.errors import InputError

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_CHARACTERS_OF_A_START = 32_000_000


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
    return rows_under_header(_csv_cells(file, separator, unquoted_tsv, table.first_line), table)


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
            is_fence = re.fullmatch(r"```\w*\s*", row_lines[0])
            if not is_fence and (not isinstance(cells, list) or any(map(str.strip, cells))):
                yield Row(place, cells, blank_rows_before=blanks)
                blanks = 0
            elif not is_fence:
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
            if start_only and (characters := characters + len(line)) > _CHARACTERS_OF_A_START:
                break
    return has_bare_quote
