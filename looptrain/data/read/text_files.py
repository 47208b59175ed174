"""Opening a file as text, whatever its compression and encoding, and reading plain text in pieces.

A file that is valid UTF-8 is read as that. For any other, chardet detects the encoding.
"""

import codecs
import gzip
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from looptrain.data.read.cells import excerpt
from looptrain.data.read.row import MAX_ROW_CHARACTERS, Notice, Passage, Row
from looptrain.errors import InputError

CHUNK = 1 << 20
PASSAGE_CHARACTERS = 1 << 18
# Tokenizers split between words anyway, so cutting the text there does not change its tokens.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)
_SAMPLE_BYTES = 200_000
_MAX_VALID_CHUNKS = 64  # after this many chunks of valid UTF-8, the rest is not looked at
# The code pages that are still in use. Given its full list, chardet often takes English for a DOS code page.
_CODE_PAGES = (
    *(f"cp{number}" for number in (*range(1250, 1259), 866, 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc_jp", "koi8_r", "iso8859_2", "mac_roman"),
)
# chardet's choice is often wrong unless its confidence beats that of Windows-1252 by this ratio and gap.
_CLEAR_RATIO, _CLEAR_GAP = 1.15, 0.02
# Matches words that were decoded with the wrong code page, such as Ïðèâåò, ¿ó³ty, maÒana and perchй.
_GARBLED = re.compile(r"[¡-ÿ]{4}|[£¥¯³¹¼¾][^\W\d_]|[a-z][À-ÖØ-ÞŠŽŸ‚„ƒ‰]|[A-Za-z][Ѐ-ӿก-ฮเ-ไ]")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file for reading, decompressed."""
    with path.open("rb") as saved, _decompressed(saved) as stream:
        yield stream


def _decompressed(saved: io.BufferedReader) -> Any:
    """Decompress by the first bytes, since downloads often have the wrong suffix."""
    signature = saved.peek(4)[:4]
    if signature == b"\x28\xb5\x2f\xfd":
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(saved, compression="zstd"))
    return gzip.open(saved) if signature.startswith(b"\x1f\x8b") else saved


class TextFile:
    """A file with a known encoding."""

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
        """The share of the bytes that were read, or None at the end, since buffers run ahead of the rows."""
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


def text_rows(file: TextFile) -> Iterator[Row]:
    """Yield the file as passages that end between two words."""
    with file.open() as stream:
        previous_character, line, text = "", 1, stream.read(PASSAGE_CHARACTERS)
        while text:
            more = stream.read(PASSAGE_CHARACTERS)
            cut = words.end() if more and (words := _UP_TO_LAST_WORD.match(text)) else len(text)
            # If the passage has an invalid byte, the error should name the line of that byte.
            invalid = re.search("[\ud800-\udfff]", text[:cut])
            line_to_name = line + text.count("\n", 0, invalid.start() if invalid else 0)
            yield Row(f"{file.path}, line {line_to_name}", Passage(previous_character, text[:cut], not more))
            line += text.count("\n", 0, cut)
            previous_character, text = text[cut - 1], text[cut:] + more


def text_file(path: Path, encoding: str | None, is_format_1: bool = False) -> TextFile:
    """The file with the encoding that `data.encoding` gives, or else with the one that is detected."""
    if name := encoding or _marked_encoding(path):
        name = codecs.lookup(name).name
        return TextFile(path, "utf-8-sig" if name == "utf-8" else name)  # -sig drops a byte-order mark
    lines = _lines_beyond_ascii(path)
    text = b"\n".join(lines).decode(errors="surrogateescape")
    invalid = len(re.findall("[\udc80-\udcff]", text))
    if invalid <= len(re.findall("[^\x00-\x7f]", text)) - invalid:  # a few invalid bytes cost only their rows
        return TextFile(path, "utf-8-sig")
    if is_format_1:
        return TextFile(path, "cp1252")
    # A whole line is hardly ever valid UTF-8 by chance, so this file mixes UTF-8 with another encoding.
    if len([line for line in lines if _decodes(line, "utf-8")]) >= len(lines) / 10:
        return TextFile(path, "utf-8-sig")
    name = _code_page(path, lines)
    word = excerpt(max(_words(lines, name), key=_distinct_accents, default=""), 30)
    notice = f"{path.name} was read as {name}, which gives {word}. If that is wrong, set data.encoding."
    return TextFile(path, name, [Notice(f"encoding {name}", notice)])


def _marked_encoding(path: Path) -> str | None:
    """The form of Unicode that a byte-order mark or the zero bytes show. Refuses a file that is not text."""
    with open_bytes(path) as file:
        start = file.read(4096)
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if b"\0" not in start and not start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"%PDF-")):
        return None
    if re.match(rb"(?!%PDF-)[\t -~]{3,}\r?\n", start):  # after such a line, a zero byte is only a stray one
        return None
    found = chardet.detect(start, compat_names=False)
    if (found["encoding"] or "").startswith(("utf-16", "utf-32")):
        return found["encoding"]
    if not found["encoding"] and found["mime_type"] != "application/octet-stream":
        raise InputError(
            f"{path} is not text, whatever its name says: it holds {found['mime_type']}. "
            "Give it its true suffix, or save its rows as .csv or .jsonl."
        )
    if start.count(0) > len(start) / 4:
        raise _unknown_encoding(path)
    return None


def _lines_beyond_ascii(path: Path) -> list[bytes]:
    """The first lines that are not ASCII, in pieces. Given a mostly English file whole, chardet errs."""
    lines: list[bytes] = []
    with open_bytes(path) as file:
        for count, chunk in enumerate(iter(lambda: file.read(CHUNK) + file.readline(CHUNK), b""), 1):
            if not chunk.isascii():
                lines += [line for line in re.findall(rb"[^\r\n]{1,200}\S*", chunk) if not line.isascii()]
            sample = b"\n".join(lines)
            if len(sample) > _SAMPLE_BYTES or (count >= _MAX_VALID_CHUNKS and _decodes(sample, "utf-8")):
                break
    return lines


def _code_page(path: Path, lines: list[bytes]) -> str:
    """Ask chardet, and stop if its answer is uncertain or gives garbled words."""
    # Leave out a few lines with stray bytes, since a single one would rule out Windows-1252.
    usual = [line for line in lines if _decodes(line, "cp1252")]
    lines = usual if 2 * len(usual) >= len(lines) else lines
    ranked = chardet.detect_all(
        b"\n".join(lines), ignore_threshold=True, include_encodings=_CODE_PAGES, compat_names=False
    )
    words = {name: _words(lines, name)} if (name := ranked[0]["encoding"]) else {}
    western = next((each["confidence"] for each in ranked if each["encoding"] == "cp1252"), None)
    if western is not None and ranked[0]["confidence"] < western * _CLEAR_RATIO + _CLEAR_GAP:
        as_western = _words(lines, "cp1252")
        words = {"cp1252": as_western} | {name: own for name, own in words.items() if own != as_western}
    legible = [n for n, own in words.items() if 3 * len(list(filter(_GARBLED.search, own))) <= len(own)]
    if len(legible) != 1:
        raise _unknown_encoding(path)
    return legible[0]


def _unknown_encoding(path: Path) -> InputError:
    return InputError(f"Cannot tell the encoding of {path}. Save it as UTF-8, or name it in data.encoding.")


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True


def _words(lines: list[bytes], encoding: str) -> list[str]:
    """The words that are not ASCII."""
    text = b"\n".join(lines).decode(encoding, errors="replace")
    return [word for word in re.findall("[A-Za-z\x80-\U0010ffff]+", text) if not word.isascii()]


def _distinct_accents(word: str) -> int:
    """The number of different letters beyond ASCII. With more, a wrong encoding is easier to spot."""
    return len({letter for letter in word[:30] if letter.isalpha() and not letter.isascii()})
