"""Finding a table's header, and naming the cells under it."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from looptrain.data.read.known_columns import KnownColumns
from looptrain.data.read.row import FileRows, Notice, Row, RowError

HEADER_SEARCH_ROWS = 30


def rows_under_header(rows: Iterator[Row], known: KnownColumns, pad_short_rows: bool = False) -> FileRows:
    """Find the header among the first rows, and turn each row below it from a list of cells into a dict."""
    head = list(islice(rows, HEADER_SEARCH_ROWS))
    header_index = _find_header([row.value if isinstance(row.value, list) else [] for row in head], known)
    if header_index is None:
        return FileRows(iter(head))
    above = [row.value for row in head[:header_index]]
    notices = [error.notice for error in above if isinstance(error, RowError) and error.notice]
    if above:
        lines = (
            "1 line above the header was" if len(above) == 1 else f"{len(above)} lines above the header were"
        )
        notices.append(Notice("title", f"{lines} not read."))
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
    """A cell under a blank header is kept only if it is filled, since a sheet may have thousands of those."""
    names = _distinct(header)
    named = [index for index, name in enumerate(header) if name.strip()]
    unnamed = [index for index, name in enumerate(header) if not name.strip()]
    for place, cells, _ in rows:
        if isinstance(cells, RowError):
            yield Row(place, cells)
        elif any(map(str.strip, cells[len(names) :])):
            problem = (
                f"{len(cells)} cells stand under {len(names)} headers. Quote cells that hold the separator"
            )
            yield Row(place, RowError(problem))
        elif cells != header:  # concatenated files repeat their header
            cells += [""] * (named[-1] + 1 - len(cells)) if pad_short_rows else []
            filled = [i for i in unnamed[: bisect_left(unnamed, len(cells))] if cells[i].strip()]
            kept = sorted(named + filled) if filled else named
            yield Row(place, {names[index]: cells[index] for index in kept if index < len(cells)})


def _distinct(header: list[str]) -> list[str]:
    """A name of its own for each column."""
    names, times_seen = [], Counter[str]()
    for number, name in enumerate(header, 1):
        times_seen[name] += 1
        if not name.strip():
            name = f"column {number}"
        elif (
            times_seen[name] == 2
        ):  # with a space it still has a known name, so the user is asked which to use
            name += " "
        elif times_seen[name] > 2:
            name += f" {times_seen[name]}"
        times_seen[name] = max(times_seen[name], 1)
        names.append(name)
    return names
