"""Opening a file as bytes or as text, whatever its compression and encoding."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from looptrain.data.read.row import MAX_ROW_CHARACTERS, Notice
from looptrain.errors import InputError

CHUNK = 1 << 20
_MAX_ASCII_CHUNKS = 64
_BYTE_ORDER_MARKS = {  # UTF-32 comes first, since its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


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


def text_file(path: Path, encoding: str | None) -> TextFile:
    """Settle a file's encoding: the one that `data.encoding` gives, or else the one that is detected."""
    name = codecs.lookup(encoding or _detect_encoding(path)).name
    if name == "cp1252" and not encoding:
        notice = (
            f"{path.name} is not UTF-8, and was read as Windows-1252. If its accented letters look wrong, "
            'set data.encoding, as in encoding = "cp1250".'
        )
        return TextFile(path, name, [Notice("encoding", notice)])
    return TextFile(path, "utf-8-sig" if name == "utf-8" else name)  # -sig drops a byte-order mark


def _detect_encoding(path: Path) -> str:
    """Tell Unicode's encodings and Windows-1252 apart, and refuse what looks like none of them."""
    with open_bytes(path) as file:
        sample = file.read(CHUNK)
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if sample.startswith(mark):
                return encoding
        even, odd = sample[::2].count(0), sample[1::2].count(0)  # in UTF-16, ASCII has a zero byte beside it
        if abs(even - odd) > len(sample) / 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > max(len(sample) / 100, 8):
            raise cannot_decode(path)
        for _ in range(_MAX_ASCII_CHUNKS):  # ASCII looks the same in UTF-8 and Windows-1252, so read past it
            sample = file.read(CHUNK) if sample.isascii() else sample
        text = (sample + file.read(CHUNK)).decode(errors="surrogateescape")
    invalid = len(re.findall("[\udc80-\udcff]", text))
    if invalid <= len(re.findall("[^\x00-\x7f]", text)) - invalid:  # a few invalid bytes cost only their rows
        return "utf-8"
    # Western text has an accent here and there. Long runs of them are another script's code page.
    if sum(map(len, re.findall("[^\x00-\x7f]{4,}", text))) > invalid / 2:
        raise cannot_decode(path)
    return "cp1252"


def cannot_decode(path: object) -> InputError:
    return InputError(
        f"Cannot decode {path} as text. Save it as UTF-8, or set data.encoding to the encoding that it has, "
        'as in encoding = "cp1251" or "gbk".'
    )


def bounded_lines(file: IO[str]) -> Iterator[str | None]:
    """Yield the lines. One over the size limit is skipped without being held in memory, and gives None."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)
