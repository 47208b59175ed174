"""Finding a source's files, and opening them whatever their compression and encoding."""

import codecs
import glob
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from looptrain.data.records import MAX_ROW_CHARACTERS
from looptrain.errors import InputError

KINDS = {
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "excel": (".xlsx", ".xlsm"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "text": (".txt", ".text", ".md", ".markdown"),
}
CHUNK = 1 << 20
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_ABOUT_THE_DATA = ("readme", "license", "licence")
_LONG_SPLIT_NAMES = {"training": "train", "testing": "test", "evaluation": "eval"}
_MARKS = {  # UTF-32 first, since its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def plain_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def kind_of(path: Path) -> str | None:
    suffix = plain_name(path).suffix.lower()
    return next((kind for kind, suffixes in KINDS.items() if suffix in suffixes), None)


def named_files(pattern: str) -> list[Path]:
    """The files that a path, a folder or a glob names, in an order that no machine changes."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    matches = path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
    return sorted((match for match in matches if match.is_file()), key=Path.as_posix)


def find_files(pattern: str, split: str, subset: str | None, notices: list[str]) -> list[Path]:
    """Those to read. Of a folder, that is only the data of this split and subset."""
    path, files = Path(pattern).expanduser(), named_files(pattern)
    if not path.is_dir():
        return files
    linked = [entry for entry in path.rglob("*") if entry.is_symlink() and entry.is_dir()]
    names = [entry.relative_to(path) for entry in [*files, *linked]]
    names = [name for name in names if not any(part.startswith((".", "~$")) for part in name.parts)]
    chosen = [name for name in names if kind_of(name) and (path / name).is_file()]
    chosen = [name for name in chosen if name.stem.lower() not in _ABOUT_THE_DATA] or chosen
    chosen = [name for name in chosen if subset in name.parts[:-1]] or chosen
    # A folder that holds train.jsonl and test.jsonl must not be trained on whole.
    if any(_words(name) & {split.lower(), "train"} for name in chosen):
        others = {"train", "test", "val", "valid", "validation", "dev", "eval"} - {split.lower()}
        chosen = [name for name in chosen if split.lower() in _words(name) or not _words(name) & others]
    if left := sorted(name.as_posix() for name in set(names) - set(chosen)):
        notices.append(f"not read: {', '.join(left[:5])}{', ...' * (len(left) > 5)}. A glob can name them.")
    return [path / name for name in chosen]


def _words(name: Path) -> set[str]:
    """`testing.csv` and `test1.csv` have the word test, but `testing_guide.md` has not."""
    words = set(re.split(r"[\W_]+", name.as_posix().lower()))
    stems = (part.partition(".")[0].rstrip("0123456789_-").lower() for part in name.parts)
    return words | {_LONG_SPLIT_NAMES.get(stem, stem) for stem in stems}


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    return io.BufferedReader(_Zstd(path)) if magic == b"\x28\xb5\x2f\xfd" else path.open("rb")


class _Zstd(io.RawIOBase):
    """The library's own reader takes a file that was cut short for a whole one."""

    def __init__(self, path: Path) -> None:
        self._chunks, self._left = self._decompress(path), memoryview(b"")

    @staticmethod
    def _decompress(path: Path) -> Iterator[bytes]:
        import zstandard

        frame = zstandard.ZstdDecompressor().decompressobj()
        with path.open("rb") as file:
            # Small reads bound what one of them can expand to.
            while packed := (frame.unused_data if frame.eof else b"") or file.read(1024):
                frame = zstandard.ZstdDecompressor().decompressobj() if frame.eof else frame
                yield frame.decompress(packed)
        if not frame.eof:
            raise EOFError("the compressed data ends early")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count


def open_text(path: Path, notices: list[str]) -> IO[str]:
    """Line ends become newlines. Undecodable bytes become surrogates, which only a used field refuses."""
    encoding = _encoding(path)
    if encoding == "cp1252":
        notices.append(f"{path.name} is not UTF-8, and was read as Windows-1252.")
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def _encoding(path: Path) -> str:
    with open_bytes(path) as file:
        sample = file.read(CHUNK)
        for mark, encoding in _MARKS.items():
            if sample.startswith(mark):
                return encoding
        even, odd = sample[::2].count(0), sample[1::2].count(0)
        if abs(even - odd) > len(sample) / 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > max(len(sample) / 100, 8):
            raise InputError(f"{path} is not text. Give it the suffix of what it is, or save it as JSONL.")
        for _ in range(64):
            sample = sample if not sample.isascii() else file.read(CHUNK)
        text = (sample + file.read(CHUNK)).decode(errors="surrogateescape")
    broken = len(re.findall("[\udc80-\udcff]", text))
    if broken <= len(text) - len(text.encode("ascii", "ignore")) - broken:
        return "utf-8"
    # Western text has an accent here and there. Long runs of them are another script's code page.
    if sum(map(len, re.findall("[^\x00-\x7f]{4,}", text))) > broken / 2:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return "cp1252"


def bounded_lines(file: IO[str]) -> Iterator[str | None]:
    """The lines, with None in place of one over the limit, which is never held in memory."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)
