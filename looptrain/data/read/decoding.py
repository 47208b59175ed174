"""Opening a file as bytes or as text, whatever its compression and encoding."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from looptrain.data.read.row import MAX_ROW_CHARACTERS
from looptrain.errors import InputError

CHUNK = 1 << 20
_MAX_ASCII_CHUNKS = 64
# With every encoding allowed, charset_normalizer takes short Windows-1252 files for other code pages.
_DETECTABLE = ["utf_16", "utf_32", "cp1252"]
_UNMARKED_UTF16 = ["utf_16_le", "utf_16_be"]  # almost any bytes decode as these, so they need a zero byte too


def open_bytes(path: Path) -> Any:
    """Open a file for reading, decompressed. The suffix is ignored, since downloads often get it wrong."""
    with path.open("rb") as file:
        signature = file.read(4)
    if signature == b"\x28\xb5\x2f\xfd":
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))
    return gzip.open(path) if signature.startswith(b"\x1f\x8b") else path.open("rb")


@dataclass(frozen=True)
class TextFile:
    """A file whose encoding is settled."""

    path: Path
    encoding: str
    notices: tuple[str, ...] = ()

    def open(self) -> IO[str]:
        """Open the file, with every kind of line end read as a newline.

        Invalid bytes become lone surrogates, so that a row fails only if they are in a column that is used.
        """
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors="surrogateescape")


def text_file(path: Path, encoding: str | None) -> TextFile:
    """Settle a file's encoding: the one that `data.encoding` gives, or else the one that is detected."""
    name = codecs.lookup(encoding or _detect_encoding(path)).name
    if name == "cp1252" and not encoding:
        notice = (
            f"{path.name} is not UTF-8, and was read as Windows-1252. If its accented letters look wrong, "
            'set data.encoding, as in encoding = "cp1250".'
        )
        return TextFile(path, name, (notice,))
    return TextFile(path, "utf-8-sig" if name == "utf-8" else name)  # -sig drops a byte-order mark


def _detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        sample = file.read(CHUNK)
        for _ in range(_MAX_ASCII_CHUNKS):  # ASCII looks the same in UTF-8 and Windows-1252, so read past it
            if sample.isascii() and b"\0" not in sample:
                sample = file.read(CHUNK)
        sample += file.read(CHUNK)
    if _is_mostly_utf8(sample):
        return "utf-8"
    allowed = _DETECTABLE + _UNMARKED_UTF16 if b"\0" in sample else _DETECTABLE
    # The default threshold refuses short files that have many accented letters.
    best = charset_normalizer.from_bytes(sample, cp_isolation=allowed, threshold=1.0).best()
    if best is None:
        raise cannot_decode(path)
    return best.encoding


def _is_mostly_utf8(sample: bytes) -> bool:
    """Whether valid UTF-8 characters outnumber invalid bytes, with few of the zero bytes that UTF-16 has.

    charset_normalizer rules UTF-8 out at the first invalid byte, so one damaged row would garble all others.
    """
    text = sample.decode(errors="surrogateescape")
    invalid = len(re.findall("[\udc80-\udcff]", text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return invalid <= valid and sample.count(0) <= len(sample) / 8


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
