"""From a source's path to its rows: files of every kind, `save_to_disk` folders and the Hub."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from looptrain.config.schema import SourceConfig
from looptrain.data.read.arrow_rows import arrow_file_rows, saved_dataset_rows
from looptrain.data.read.decoding import TextFile, cannot_decode, text_file
from looptrain.data.read.files import FILE_TYPES, file_type, find_files, uncompressed_name
from looptrain.data.read.hub_rows import hub_commit, hub_rows
from looptrain.data.read.json_rows import json_rows
from looptrain.data.read.known_columns import KnownColumns
from looptrain.data.read.row import FileRows, Row
from looptrain.data.read.table_rows import csv_rows, excel_rows
from looptrain.data.read.text_rows import text_rows
from looptrain.errors import InputError
from looptrain.storage.files import sha256
from looptrain.storage.hub import busy_answer, still_busy

_MAY_HOLD_ANY_TEXT = ("", ".txt", ".text", ".dat", ".data")


@dataclass(frozen=True)
class SourceFiles:
    """The files of one source, found but not yet parsed."""

    content_hashes: list[str]  # for the cache's key: they change whenever the rows do
    openers: list[Callable[[], FileRows]]  # one for each file, since each may have its own format
    notices: Sequence[str] = ()


def find_source(source: SourceConfig, known: KnownColumns) -> SourceFiles:
    """Find what `source.path` names: a `save_to_disk` folder, local files, or else a Hub data set."""
    folder = Path(source.path).expanduser()
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(child.name for child in folder.iterdir() if child.is_dir())
        if source.split not in splits:
            raise InputError(f"{folder} has no split {source.split}. Choose one of: {', '.join(splits)}.")
        folder /= source.split
    if (folder / "state.json").is_file() and (files := sorted(folder.glob("*.arrow"))):
        hashes = [_content_hash(file) for file in files]
        return SourceFiles(hashes, [lambda: FileRows(_explaining_errors(folder, saved_dataset_rows(folder)))])
    files, notices = find_files(source.path, source.split, source.subset)
    if files:
        hashes = [_content_hash(file) for file in files]
        return SourceFiles(hashes, [partial(_open_file, file, source, known) for file in files], notices)
    if not folder.exists() and not file_type(folder) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source.path):
        commit = hub_commit(source.path)
        return SourceFiles(
            [source.path, commit],
            [lambda: FileRows(_explaining_errors(source.path, hub_rows(source, commit)))],
        )
    raise InputError(f"No data file is at {source.path}. Check the path, which starts from {Path.cwd()}.")


def _content_hash(path: Path) -> str:
    try:
        return f"{path.name} {sha256(path)}"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _open_file(path: Path, source: SourceConfig, known: KnownColumns) -> FileRows:
    with _errors_explained(path):
        rows, notices = _read_by_type(path, source, known)
    return FileRows(_explaining_errors(path, rows), notices)


def _read_by_type(path: Path, source: SourceConfig, known: KnownColumns) -> FileRows:
    """Hand the file to the reader for its type."""
    kind = file_type(path)
    if kind == "excel":
        return excel_rows(path, source.subset, known)
    if kind in ("parquet", "arrow"):
        return FileRows(arrow_file_rows(path, is_parquet=kind == "parquet"))
    if source.format == "text":
        kind = kind or "text"
    may_hold_rows = source.format != "text" and uncompressed_name(path).suffix.lower() in _MAY_HOLD_ANY_TEXT
    if kind or may_hold_rows:
        file = text_file(path, source.encoding)
        if may_hold_rows:
            kind = _type_by_content(file, known) or kind
        if kind == "csv":
            table = csv_rows(file, known)
            return FileRows(table.rows, [*file.notices, *table.notices])
        if kind == "json":
            return FileRows(json_rows(file, source.split, known), file.notices)
        if kind == "text":
            return FileRows(text_rows(file), file.notices)
    suffixes = ", ".join(suffixes[0] for suffixes in FILE_TYPES.values())
    raise InputError(f'{path} is of no known kind. Save it as one of {suffixes}, or set format = "text".')


def _type_by_content(file: TextFile, known: KnownColumns) -> str | None:
    """Recognise JSON or a table by its start. Both are often saved as .txt, and are not prose to train on."""
    with file.open() as stream:
        head = stream.read(4096).lstrip()
    if re.match(r'(\[\s*)*\{\s*"[^"\n]*"\s*:', head):
        return "json"
    names = re.split("[,;\t|]", head.partition("\n")[0].replace('"', ""))
    return "csv" if len(names) > 1 and known.match(names) else None


def _explaining_errors(name: object, rows: Iterator[Row]) -> Iterator[Row]:
    with _errors_explained(name):
        yield from rows


@contextmanager
def _errors_explained(name: object) -> Iterator[None]:
    """Turn whatever a library raises while reading `name` into a message with a remedy."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        if isinstance(error, UnicodeError) and file_type(Path(str(name))) in ("json", "csv", "text"):
            raise cannot_decode(name) from None
        if isinstance(error, ImportError) and error.name:
            package = error.name.partition(".")[0]
            raise InputError(
                f"Reading {name} needs the {package} package, which is missing or broken. "
                f"Run `pip install --upgrade {package}`."
            ) from None
        if (answer := busy_answer(error)) is not None:
            raise still_busy(name, answer) from None
        # A URL in the error may hold a password or a token, so only its host and path are kept.
        why = re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?]*)\S*", r"\1\2", str(error).strip())[:400]
        raise InputError(
            f"Cannot read {name}: {why or type(error).__name__}\nCheck that it is whole, and is what its "
            "name says; for a Hub data set, check `subset` and `split`."
        ) from None
