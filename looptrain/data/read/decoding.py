"""Opening a file as bytes or as text, whatever its compression and encoding."""

import gzip
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from looptrain.data.read.row import MAX_ROW_CHARACTERS, Notice

CHUNK = 1 << 20


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file for reading, decompressed."""
    with path.open("rb") as saved, _decompressed(saved) as stream:
        yield stream


def _decompressed(saved: io.BufferedReader) -> Any:
    """The suffix is ignored, since downloads often get it wrong."""
    signature = saved.peek(4)[:4]
    if signature == b"\x28\xb5\x2f\xfd":
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(saved, compression="zstd"))
    return gzip.open(saved) if signature.startswith(b"\x1f\x8b") else saved


class TextFile:
    """A file whose encoding is settled."""

    def __init__(self, path: Path, encoding: str, notices: Sequence[Notice] = ()) -> None:
        self.path, self.encoding, self.notices = path, encoding, notices
        self._saved: IO[bytes] | None = None

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Open the file, with every kind of line end read as a newline.

        Invalid bytes become lone surrogates, so that a row fails only if they are in a column that is used.
        """
        with (
            self.path.open("rb") as saved,
            io.TextIOWrapper(_decompressed(saved), self.encoding, errors="surrogateescape") as text,
        ):
            self._saved = saved
            yield text

    def share_read(self, _rows: int) -> float | None:
        """How far the latest reader has come. None once it has reached the end, where it may be far ahead."""
        size = self.path.stat().st_size
        position = self._saved.tell() if self._saved and not self._saved.closed else size
        return position / size if position < size else None


def bounded_lines(file: IO[str]) -> Iterator[str | None]:
    """Yield the lines. One over the size limit is skipped without being held in memory, and gives None."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)
