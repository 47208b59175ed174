"""What every reader returns, and the limits on one row."""

from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 100
MAX_MESSAGES = 2_000
_IMAGE_CHARACTERS = 2_000  # what an image inside a row counts as
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it"


class Notice(NamedTuple):
    """A warning about how a source is read. The first of each kind is shown, and the rest are counted."""

    kind: str
    text: str


class RowError(Exception):
    """A problem with one row, which `data.bad_rows` may skip. The file and line are added later."""

    def __init__(self, problem: str, notice: Notice | None = None) -> None:
        super().__init__(problem)
        self.notice = notice  # a warning to show if the row is skipped


class Row(NamedTuple):
    """One row as it was saved."""

    place: str  # the file and line, for error messages
    value: Any  # usually a dict of columns; else any JSON value, a Passage, or the RowError from reading it
    changes: Set[str] = frozenset()  # how it differs from what was saved, in phrases that the report counts
    blank_rows_before: int = 0  # training skips blank rows, and `predict` copies them to its output
    folder: Path = Path()  # where the paths of its images start from


class Passage(NamedTuple):
    """A piece of a text file. The whole file may be too large to tokenize at once."""

    # Tokenized with the piece and then discarded, since many tokenizers add a space at the start of a text.
    previous_character: str
    text: str
    is_last: bool


class FileRows(NamedTuple):
    """An opened file: its rows, which are read on demand, and warnings about how it is being read."""

    rows: Iterator[Row]
    notices: Sequence[Notice] = ()
    # Takes the number of rows read so far, and gives the progress from 0 to 1 if that is known.
    share_read: Callable[[int], float | None] = lambda rows: None
    is_table: bool = False  # a CSV file or a sheet, in which every cell is text


Opener = Callable[[], FileRows]


def check_limits(value: Any, depth: int) -> None:
    """Refuse a value that lies too deep inside its row, or a text that is larger than a whole row may be."""
    if depth > MAX_NESTING or (isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS):
        raise RowError(TOO_DEEP if depth > MAX_NESTING else TOO_LARGE)


def size_of(value: Any) -> int:
    """About how many characters a value has."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):  # as `datasets` saves an image
        return _IMAGE_CHARACTERS
    if isinstance(value, dict):
        return sum(map(size_of, value.values())) + 8 * len(value)
    return sum(map(size_of, value)) if isinstance(value, list | tuple) else 4
