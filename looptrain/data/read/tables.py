"""Rows from CSV and TSV files and from workbooks: finding the header, and naming the cells under it.

Every cell is text, as a spreadsheet program shows it. CSV is read by the standard library, since Arrow
retypes cells such as 007 and cannot name a broken line.
"""

import csv
import datetime
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import Any, Literal, NamedTuple

from looptrain.data.read.cells import SPREADSHEET_ERROR, BrokenCell, TypedCell, cell_value, excerpt
from looptrain.data.read.known_columns import KnownColumns, normalized
from looptrain.data.read.row import MAX_ROW_CHARACTERS, TOO_LARGE, FileRows, Notice, Opener, Row, RowError
from looptrain.data.read.text_files import TextFile, bounded_lines, open_bytes
from looptrain.errors import InputError

_HEADER_SEARCH_ROWS = 30
_SAMPLE_CHARACTERS = 32_000_000
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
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


def csv_rows(file: TextFile, table: TableSettings, start_only: bool = False) -> FileRows:
    """Read a CSV or TSV file, with the separator that best splits its first rows.

    With `start_only`, just the first rows are wanted, so the quotes are judged from the file's start.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    unquoted_tsv = _is_unquoted_tsv(file, start_only)

    def head(separator: str) -> list[list[str]]:
        rows = islice(_csv_cells(file, separator, unquoted_tsv, table.first_line), _HEADER_SEARCH_ROWS)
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
    read = _rows_under_header(_csv_cells(file, separator, unquoted_tsv, table.first_line), table)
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
    heads = {title: list(islice(cells_of(title), _HEADER_SEARCH_ROWS)) for title in titles}
    filled = {name: [row.value for row in head] for name, head in heads.items() if head}
    if sheet_name and sheet_name not in (*heads, "*"):
        raise InputError(f"{path} has no sheet {sheet_name}. Set subset to one of: {', '.join(heads)}.")
    if table.is_format_1:  # the named sheet, or else the first that has a known header
        fitting = [name for name, head in filled.items() if any(map(table.known.match, head))]
        names = [sheet_name] if sheet_name else (fitting or list(filled))[:1]
    else:
        hidden = {sheet.title for sheet in books[0] if sheet.sheet_state != "visible"}
        names = _sheets_to_read(filled, hidden, sheet_name, split, table)
    if len(names) > 1 and not sheet_name:
        raise InputError(
            f"{path} has data on several sheets: {', '.join(names)}. Name one in data.subset, as in "
            f'subset = {excerpt(names[0])}, or read them all with subset = "*".'
        )
    notices, others = [], [name for name in filled if name not in names]
    if others and split == "train" and sheet_name in (None, "*"):
        notices.append(Notice("sheet", f"these sheets of {path.name} were not read: {', '.join(others)}."))
    # A workbook does not store the empty cells at a row's end.
    sheets = [_rows_under_header(cells_of(name), table, pad_short_rows=True) for name in names]
    notices += [notice for sheet in sheets for notice in sheet.notices]
    return FileRows(chain.from_iterable(sheet.rows for sheet in sheets), notices, is_table=True)


def _sheets_to_read(
    heads: dict[str, list[list[str]]], hidden: set[str], subset: str | None, split: str, table: TableSettings
) -> list[str]:
    """The sheet that `subset` or the split names, or else those with a known header or a table."""
    of_split = [name for name in heads if name.lower() == split.lower()]
    # `subset` also applies to `eval_path`, where it would choose the training rows again.
    if of_split and (split != "train" or not subset):
        return of_split
    if subset and subset != "*":
        return [subset]
    heads = {name: head for name, head in heads.items() if name not in hidden} or heads
    fitting = [name for name, head in heads.items() if any(map(table.known.match, head))]
    # One column counts as notes if another sheet has more.
    widths = {name: max(map(_filled_count, head)) for name, head in heads.items()}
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


def _rows_under_header(rows: Iterator[Row], table: TableSettings, pad_short_rows: bool = False) -> FileRows:
    """Find the header among the first rows, and turn each row below it from a list of cells into a dict.

    `rows` has no blank rows, and none before `table.first_line`.
    """
    head = list(islice(rows, _HEADER_SEARCH_ROWS))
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


def _filled_count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(head: list[list[str]], known: KnownColumns) -> int:
    """The index of the first row with known column names, or else of the first that is not a title."""
    filled = list(map(_filled_count, head))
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
        return not is_set_apart and _filled_count(row) >= min(2, _filled_count(header)) and known.match(names)

    def may_be_header(row: list[str]) -> bool:
        are_names = not _has_sentence(row) and not any(map(_NUMBER.fullmatch, row))
        is_as_known = known.count(row) >= max(2, known.count(header))
        return are_names and is_as_known and known.match(row, ignore_generic=True)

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
    is_named = [bool(name.strip()) for name in header]
    width = max((at + 1 for at, named in enumerate(is_named) if named and pad_short_rows), default=0)
    for row in rows:
        if isinstance(cells := row.value, RowError):
            yield row
        elif any(map(str.strip, cells[len(names) :])):
            problem = f"it has {len(cells)} cells for {len(names)} headers. Quote cells with the separator"
            yield row._replace(value=RowError(problem))
        elif not (cells == header if table.is_format_1 else _repeats(cells, header)):
            if not table.is_format_1:
                cells = [BrokenCell(c) if "#" in c and SPREADSHEET_ERROR.fullmatch(c) else c for c in cells]
            columns = zip(names, is_named, cells + [""] * (width - len(cells)), strict=False)
            yield row._replace(value={name: cell for name, named, cell in columns if named or cell.strip()})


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


def with_typed_cells(openers: Sequence[Opener], limit: int | None) -> list[Opener]:
    """Mark each TypedCell. This reads the tables twice, since any row may show that a column holds text."""

    @cache
    def text_columns() -> set[str]:
        tables = (file for open_file in openers if (file := open_file()).is_table)
        rows = islice((row.value for table in tables for row in table.rows), limit)
        cells = (cell for row in rows if isinstance(row, dict) for cell in row.items())
        return {name for name, cell in cells if type(cell) is str and isinstance(cell_value(cell), str)}

    def marked(row: Row) -> Row:
        if not isinstance(row.value, dict):
            return row
        typed = [n for n, cell in row.value.items() if n not in text_columns() and type(cell) is str]
        return row._replace(value=row.value | {name: TypedCell(row.value[name]) for name in typed})

    def open_marked(open_file: Opener) -> FileRows:
        file = open_file()
        return file._replace(rows=map(marked, file.rows)) if file.is_table else file

    return [partial(open_marked, open_file) for open_file in openers]
