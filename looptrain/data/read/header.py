"""Finding a table's header, and naming the cells under it."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from statistics import mode
from typing import Literal, NamedTuple

from looptrain.data.read.cells import SPREADSHEET_ERROR, BrokenCell, excerpt
from looptrain.data.read.known_columns import KnownColumns, normalized
from looptrain.data.read.row import FileRows, Notice, Row, RowError
from looptrain.errors import InputError

HEADER_SEARCH_ROWS = 30
_SENTENCE = re.compile(r"[?!。？！]$|\s.*\.$|(\S+\s+){4}\S|.{50}", re.DOTALL)  # `No.` does not match
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")


class TableSettings(NamedTuple):
    """How a CSV file or a sheet is read."""

    known: KnownColumns
    header: int | Literal["auto", "none"] = "auto"
    is_format_1: bool = False  # see `Source.is_format_1`

    @property
    def first_line(self) -> int:
        return self.header if isinstance(self.header, int) else 1


def rows_under_header(rows: Iterator[Row], table: TableSettings, pad_short_rows: bool = False) -> FileRows:
    """Find the header among the first rows, and turn each row below it from a list of cells into a dict.

    `rows` has no blank rows, and none before `table.first_line`.
    """
    head = list(islice(rows, HEADER_SEARCH_ROWS))
    cells = [row.value if isinstance(row.value, list) else [] for row in head]
    if not any(cells):
        return FileRows(iter(head))
    if table.header == "none":
        widths = [len(each) for each in cells if each]
        names = _distinct([""] * (max(widths) if pad_short_rows else mode(widths)))
        return FileRows(_as_dicts(names, chain(head, rows), table, pad_short_rows))
    index = _find_header(cells, table.known) if table.header == "auto" else 0
    if table.header != "auto":
        if _line_of(head[0]) != table.header or not cells[0]:
            raise InputError(f"{head[0].place}: line {table.header} holds no header. Correct data.header.")
    elif not table.is_format_1:
        _refuse_unclear_header(head, cells, index, table.known)
    above = [row.value for row in head[:index]]
    notices = [error.notice for error in above if isinstance(error, RowError) and error.notice]
    if above:
        lines, were = ("1 line", "was") if len(above) == 1 else (f"{len(above)} lines", "were")
        notices.append(Notice("title", f"{lines} above the header {were} not read."))
    return FileRows(_as_dicts(cells[index], chain(head[index + 1 :], rows), table, pad_short_rows), notices)


def filled_count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(head: list[list[str]], known: KnownColumns) -> int:
    """The index of the first row with known column names, or else of the first that is not a title."""
    filled = list(map(filled_count, head))
    # A title has fewer cells than the table under it.
    wide = [index for index, count in enumerate(filled) if count >= min(2, max(filled))]

    def is_header(index: int) -> bool:
        # The word "text" names a column, unless its row looks like data. A row does if two rows at least as
        # wide come before it, or if one does and the row holds a sentence.
        rows_above = sum(count >= filled[index] for count in filled[:index])
        has_sentence = any(re.search("[.?!]$", cell) for cell in head[index])
        return known.match(head[index], ignore_generic=rows_above > 1 or (rows_above == 1 and has_sentence))

    return next(filter(is_header, [*wide, 0]), wide[0])


def _refuse_unclear_header(head: list[Row], cells: list[list[str]], index: int, known: KnownColumns) -> None:
    """Stop if a row above the header may be data, one below may be the header, or the header may be data."""
    header = cells[index]
    # A blank line sets a title apart from the table, even if the title has a comma in it.
    is_set_apart = head[index].blank_rows_before and not any(map(_has_sentence, cells[:index]))

    def may_be_data(row: list[str]) -> bool:
        names = [name for name, cell in zip(header, row, strict=False) if cell.strip()]
        return not is_set_apart and filled_count(row) >= min(2, filled_count(header)) and known.match(names)

    def may_be_header(row: list[str]) -> bool:
        are_names = not _has_sentence(row) and not any(map(_NUMBER.fullmatch, row))
        is_as_known = known.match(row, ignore_generic=True) and known.count(row) >= max(
            2, known.count(header)
        )
        return are_names and is_as_known

    below = {at: row for at, row in enumerate(cells) if at > index and row and not _repeats(row, header)}
    others = [at for at in range(index) if may_be_data(cells[at])][:3]
    others += [at for at, row in below.items() if may_be_header(row)][:1]
    if others or _is_like_the_data(header, list(below.values()), known):
        shown = sorted([*others, index])
        lines = "".join(f"  line {_line_of(head[at])}: {excerpt(' | '.join(cells[at]))}\n" for at in shown)
        raise InputError(
            f"{head[index].place.rpartition(', ')[0]}: it is not clear which line is the header.\n{lines}"
            f"Name its line, as in data.header = {_line_of(head[shown[-1]])}. Lines above it are not read.\n"
            'If there is no header, set data.header = "none". The columns are then "column 1" and so on.'
        )


def _is_like_the_data(header: list[str], below: list[list[str]], known: KnownColumns) -> bool:
    """Whether a header with unknown names looks like data.

    It does if a name is a sentence, also occurs in its column, or is a number above a column of numbers.
    """
    if known.match(header, ignore_generic=True):
        return False
    for at, name in enumerate(header):
        column = [cells[at] for cells in below if at < len(cells)]
        is_number = bool(column) and all(_NUMBER.fullmatch(cell) for cell in (name, *column))
        is_value = (_has_sentence([name]) or is_number) and not known.count([name])
        if name.strip() and (is_value or (name in column and len(header) > 1)):
            return True
    return False


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Whether a row repeats the header, as in concatenated files. It may start with a byte-order mark."""
    return len(cells) == len(header) and all(
        len(cell) <= len(name) + 2 and normalized(cell) == normalized(name)
        for cell, name in zip(cells, header, strict=True)
    )


def _has_sentence(cells: list[str]) -> bool:
    return any(_SENTENCE.search(cell.strip()[:100]) for cell in cells)


def _line_of(row: Row) -> int:
    return int(row.place.rpartition(" ")[2])


def _as_dicts(
    header: list[str], rows: Iterator[Row], table: TableSettings, pad_short_rows: bool
) -> Iterator[Row]:
    """Name each row's cells. Empty cells under a blank header are left out: a sheet may have thousands."""
    names = _distinct(header)
    named = [index for index, name in enumerate(header) if name.strip()]
    unnamed = [index for index, name in enumerate(header) if not name.strip()]
    for place, cells, _, blanks, _ in rows:
        if isinstance(cells, RowError):
            yield Row(place, cells, blank_rows_before=blanks)
        elif any(map(str.strip, cells[len(names) :])):
            problem = f"it has {len(cells)} cells for {len(names)} headers. Quote cells with the separator"
            yield Row(place, RowError(problem), blank_rows_before=blanks)
        elif not (cells == header if table.is_format_1 else _repeats(cells, header)):
            if pad_short_rows:
                cells += [""] * (named[-1] + 1 - len(cells))
            filled = [i for i in unnamed[: bisect_left(unnamed, len(cells))] if cells[i].strip()]
            kept = sorted(named + filled) if filled else named
            if not table.is_format_1:
                cells = [BrokenCell(c) if "#" in c and SPREADSHEET_ERROR.fullmatch(c) else c for c in cells]
            value = {names[index]: cells[index] for index in kept if index < len(cells)}
            yield Row(place, value, blank_rows_before=blanks)


def _distinct(header: list[str]) -> list[str]:
    """The header with a unique name for each column."""
    names, times_seen = [], Counter[str]()
    for number, name in enumerate(header, 1):
        times_seen[name] += 1
        if not name.strip():
            name = f"column {number}"
        elif times_seen[name] == 2:
            name += " "  # this still counts as the same name, so the user is asked which to use
        elif times_seen[name] > 2:
            name += f" {times_seen[name]}"
        times_seen[name] = max(times_seen[name], 1)  # a later column may have the name that was just made
        names.append(name)
    return names
