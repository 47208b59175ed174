"""Finding a table's header, and naming the cells under it."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from statistics import mode
from typing import Literal, NamedTuple

from looptrain.data.read.cells import SPREADSHEET_ERROR, BrokenCell, excerpt
from looptrain.data.read.known_columns import KnownColumns, normalized
from looptrain.data.read.row import FileRows, Notice, Row, RowError
from looptrain.errors import InputError

HEADER_SEARCH_ROWS = 30
_SENTENCE = re.compile(r"[?!。？！]$|\s.*\.$|(\S+\s+){4}\S|.{50}", re.DOTALL)  # and not `No.`
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")


class TableSettings(NamedTuple):
    """How a CSV file or a sheet is read."""

    known: KnownColumns
    header: int | Literal["auto", "none"] = "auto"
    may_lack_title: bool = False  # `header` counts the title lines of another file
    is_format_1: bool = False  # see `Source.is_format_1`

    @property
    def first_line(self) -> int:
        return self.header if isinstance(self.header, int) and not self.may_lack_title else 1


def rows_under_header(rows: Iterator[Row], table: TableSettings, pad_short_rows: bool = False) -> FileRows:
    """Find the header among the first rows, and turn each row below it from a list of cells into a dict.

    `rows` has no blank rows, and none before `table.first_line`.
    """
    if table.may_lack_title and isinstance(table.header, int):
        rows, table = _without_title(rows, table.header, table)
    head = list(islice(rows, HEADER_SEARCH_ROWS))
    cells = list(map(_cells_of, head))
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


def _without_title(
    rows: Iterator[Row], line: int, table: TableSettings
) -> tuple[Iterator[Row], TableSettings]:
    """Skip to the header's line, unless the file has a known header only above that line."""
    head = list(islice(rows, line))
    known = [_line_of(row) for row in head if table.known.match(_cells_of(row))]
    if known and line not in known:
        return chain(head, rows), table._replace(header="auto")
    return (row for row in chain(head, rows) if _line_of(row) >= line), table


def _cells_of(row: Row) -> list[str]:
    return row.value if isinstance(row.value, list) else []


def filled_count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(head: list[list[str]], known: KnownColumns) -> int:
    """The index of the first row with known column names, or else of the first that is not a title."""
    filled = list(map(filled_count, head))
    # A title has fewer cells than the table under it.
    wide = [index for index, count in enumerate(filled) if count >= min(2, max(filled))]

    def is_header(index: int) -> bool:
        # A cell that says "text" is only a value if its row looks like data: other rows that are as wide
        # come before it, or one does and this row holds a sentence.
        rows_above = sum(count >= filled[index] for count in filled[:index])
        has_sentence = any(re.search("[.?!]$", cell) for cell in head[index])
        return known.match(head[index], ignore_generic=rows_above > 1 or (rows_above == 1 and has_sentence))

    return next(filter(is_header, [*wide, 0]), wide[0])


def _refuse_unclear_header(head: list[Row], cells: list[list[str]], index: int, known: KnownColumns) -> None:
    """Stop if a row above the header may be data, another may be the header, or the header may be data."""
    header = cells[index]
    below = [each for each in cells[index + 1 :] if each and not _repeats(each, header)]
    data_above = [at for at in range(index) if _fills_the_columns(cells[at], header, known)]
    # A title with a comma in it, or details of an export, stand apart from the table.
    if head[index].blank_rows_before and not any(map(_has_sentence, cells[:index])):
        data_above = []
    other = _other_header(header, below, known)
    is_data = _is_like_the_data(header, below, known)
    if not (data_above or other or is_data):
        return
    shown = sorted({*data_above[:3], index, cells.index(other, index) if other else index})
    lines = [f"  line {_line_of(head[at])}: {excerpt(' | '.join(cells[at]))}" for at in shown]
    remedies = [
        f"If line {_line_of(head[shown[-1]])} is the header, set data.header = {_line_of(head[shown[-1]])}. "
        "Lines above the header are left out, so move any data below it.",
        'If there is no header, set data.header = "none". The columns are then "column 1", "column 2", ...',
    ]
    if is_data and not other:
        remedies.reverse()
    problem = f"{head[index].place.rpartition(', ')[0]}: it is not clear which line is the header."
    raise InputError("\n".join([problem, *lines, *remedies]))


def _fills_the_columns(cells: list[str], header: list[str], known: KnownColumns) -> bool:
    """Whether a row has the cells that a row of data needs."""
    names = [name for name, cell in zip(header, cells, strict=False) if cell.strip()]
    return filled_count(cells) >= min(2, filled_count(header)) and known.match(names)


def _other_header(header: list[str], below: list[list[str]], known: KnownColumns) -> list[str] | None:
    """A row further down that is as much like a header, so that this one may be a title."""
    for cells in filter(_may_be_names, below):
        if known.match(cells, ignore_generic=True) and known.count(cells) >= max(2, known.count(header)):
            return cells
    if known.match(header, ignore_generic=True) and filled_count(header) > 1:
        return None
    # Unknown names are taken for the header where they are the last line before the sentences begin.
    short = list(takewhile(lambda cells: not _has_sentence(cells), below))
    names = [cells for cells in below if _may_be_names(cells)]
    if names and names[-1] in short and names[-1] is not below[-1]:
        is_wider = filled_count(names[-1]) > filled_count(header)
        if is_wider or (_are_single_words(names[-1]) and not _are_single_words(header)):
            return names[-1]
    return None


def _is_like_the_data(header: list[str], below: list[list[str]], known: KnownColumns) -> bool:
    """Whether an unknown header holds a sentence, a value of its own column, or a number above numbers."""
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
    """Whether a row is the header again, as in joined files. It may have their byte-order mark."""
    return len(cells) == len(header) and all(
        len(cell) <= len(name) + 2 and normalized(cell) == normalized(name)
        for cell, name in zip(cells, header, strict=True)
    )


def _has_sentence(cells: list[str]) -> bool:
    return any(_SENTENCE.search(cell.strip()[:100]) for cell in cells)


def _may_be_names(cells: list[str]) -> bool:
    return not _has_sentence(cells) and not any(map(_NUMBER.fullmatch, cells))


def _are_single_words(cells: list[str]) -> bool:
    return _may_be_names(cells) and all(len(cell.split()) < 2 for cell in cells)


def _line_of(row: Row) -> int:
    return int(row.place.rpartition(" ")[2])


def _as_dicts(
    header: list[str], rows: Iterator[Row], table: TableSettings, pad_short_rows: bool
) -> Iterator[Row]:
    """Name each row's cells. Empty cells under a blank header are left out: a sheet may have thousands."""
    names = _distinct(header)
    named = [index for index, name in enumerate(header) if name.strip()]
    unnamed = [index for index, name in enumerate(header) if not name.strip()]
    for place, cells, _, blanks in rows:
        if isinstance(cells, RowError):
            yield Row(place, cells, blank_rows_before=blanks)
        elif any(map(str.strip, cells[len(names) :])):
            problem = (
                f"it has {len(cells)} cells for {len(names)} headers. Quote cells that hold the separator"
            )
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
        times_seen[name] = max(times_seen[name], 1)
        names.append(name)
    return names
