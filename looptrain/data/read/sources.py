"""From a source's path to its rows: files of every kind, `save_to_disk` folders and the Hub."""

import hashlib
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from looptrain.config.schema import SourceConfig
from looptrain.data.formats.detect import is_known
from looptrain.data.read.files import CHUNK, KINDS, find_files, kind_of, open_bytes, open_text, plain_name
from looptrain.data.read.json_rows import json_rows
from looptrain.data.read.table_rows import csv_rows, excel_rows
from looptrain.data.records import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Passage,
    Row,
    RowError,
)
from looptrain.errors import InputError
from looptrain.storage.files import cache_folder, write_text
from looptrain.storage.hub import busy_answer, fetch_ahead, still_busy, with_hub_retries

_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)  # tokenizers split there, so a text can be cut there


@dataclass(frozen=True)
class Origin:
    content: list[str]  # changes whenever the rows do
    readers: list[Callable[[], Iterator[Row]]]  # one for each file, whose format is its own


def find_origin(source: SourceConfig, notices: list[str]) -> Origin:
    folder = Path(source.path).expanduser()
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(child.name for child in folder.iterdir() if child.is_dir())
        if source.split not in splits:
            raise InputError(f"{folder} has no split {source.split}. Choose one of: {', '.join(splits)}.")
        folder /= source.split
    if (folder / "state.json").is_file() and (files := sorted(folder.glob("*.arrow"))):
        return Origin([*map(_content, files)], [partial(_explained, folder, _saved_rows(folder))])
    if files := find_files(source.path, source.split, source.subset, notices):
        readers = [partial(_explained, file, _file_rows(file, source, notices)) for file in files]
        return Origin([*map(_content, files), *notices], [*readers])
    if not folder.exists() and not kind_of(folder) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source.path):
        commit = _hub_commit(source.path)
        return Origin([source.path, commit], [partial(_explained, source.path, _hub_rows(source, commit))])
    raise InputError(f"No data file is at {source.path}. Check the path, which starts from {Path.cwd()}.")


def _content(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _explained(name: object, rows: Iterator[Row]) -> Iterator[Row]:
    try:
        yield from rows
    except InputError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        if isinstance(error, ImportError) and error.name:
            package = error.name.partition(".")[0]
            raise InputError(
                f"Reading {name} needs the {package} package, which is missing or broken. "
                f"Run `pip install --upgrade {package}`."
            ) from None
        if (answer := busy_answer(error)) is not None:
            raise still_busy(name, answer) from None
        why = re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?]*)\S*", r"\1\2", str(error).strip())[:400]
        raise InputError(
            f"Cannot read {name}: {why or type(error).__name__}\nCheck that it is whole, and is what its "
            "name says; for a Hub data set, check `subset` and `split`."
        ) from None


def _file_rows(path: Path, source: SourceConfig, notices: list[str]) -> Iterator[Row]:
    known = partial(is_known, source=source)
    kind = kind_of(path)
    if kind in (None, "text") and source.format != "text":
        kind = _kind_by_content(path, known) or kind
    if kind == "json":
        yield from json_rows(path, source.split, known, notices)
    elif kind == "csv":
        yield from csv_rows(path, known, notices)
    elif kind == "excel":
        yield from excel_rows(path, source.subset, known, notices)
    elif kind in ("parquet", "arrow"):
        yield from _arrow_rows(path, (row for batch in _batches(path, kind) for row in batch.to_pylist()))
    elif kind == "text" or source.format == "text":
        yield from _passages(path, notices)
    else:
        suffixes = ", ".join(suffixes[0] for suffixes in KINDS.values())
        raise InputError(f'{path} is of no known kind. Save it as one of {suffixes}, or set format = "text".')


def _kind_by_content(path: Path, known: Callable[[Any], bool]) -> str | None:
    """JSON and tables are often saved as .txt, and must not be trained as prose."""
    if plain_name(path).suffix.lower() not in ("", ".txt", ".text", ".dat", ".data"):
        return None
    with open_text(path, []) as file:
        head = file.read(4096).lstrip()
    if re.match(r'(\[\s*)*\{\s*"[^"\n]*"\s*:', head):
        return "json"
    names = re.split("[,;\t|]", head.partition("\n")[0].replace('"', ""))
    return "csv" if len(names) > 1 and known(names) else None


def _passages(path: Path, notices: list[str]) -> Iterator[Row]:
    with open_text(path, notices) as file:
        lead, line, text = "", 1, file.read(CHUNK // 4)
        while text:
            more = file.read(CHUNK // 4)
            cut = word.end() if more and (word := _LAST_WORD.match(text)) else len(text)
            broken = re.search("[\ud800-\udfff]", text[:cut])
            place = f"{path}, line {line + text.count(chr(10), 0, broken.start() if broken else 0)}"
            yield Row(place, Passage(lead, text[:cut], not more))
            lead, line, text = text[cut - 1], line + text.count("\n", 0, cut), text[cut:] + more


def _batches(path: Path, kind: str) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with open_bytes(path) as opened:
        file = opened if path == plain_name(path) else io.BytesIO(opened.read())
        is_random_access = file.read(6) == b"ARROW1"
        file.seek(0)
        if kind == "parquet":
            yield from parquet.ParquetFile(file).iter_batches(256)
        elif is_random_access:
            reader = ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from ipc.open_stream(file)


def _arrow_rows(name: object, rows: Any) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        try:
            value = {column: _without_nulls(cell, 1) for column, cell in row.items()}
        except RowError as error:
            value = error  # type: ignore[assignment]
        yield Row(f"{name}, row {number}", value)


def _without_nulls(value: Any, depth: int) -> Any:
    """Arrow gives each object every key that any row has, as null."""
    if depth > MAX_NESTING or (isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS):
        raise RowError(TOO_DEEP if depth > MAX_NESTING else TOO_LARGE)
    if isinstance(value, dict):
        return {key: _without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_without_nulls(item, depth + 1) for item in value]
    return value


def _saved_rows(folder: Path) -> Iterator[Row]:
    from datasets import load_from_disk

    yield from _arrow_rows(folder, load_from_disk(str(folder)).with_format(None))


def _hub_rows(source: SourceConfig, commit: str) -> Iterator[Row]:
    from datasets import load_dataset

    # `load_dataset` asks for this file first, and would drop the Hub's reason for withholding it.
    fetch_ahead(source.path, commit, lambda get: get("README.md"), "dataset")
    options = {"split": source.split, "revision": commit, "streaming": source.limit is not None}
    rows = with_hub_retries(source.path, partial(load_dataset, source.path, source.subset, **options))
    yield from _arrow_rows(source.path, rows)


def _hub_commit(name: str) -> str:
    """The data set's newest commit. It is remembered, so that a machine with no network finds its cache."""
    remembered = cache_folder() / "data" / f"{name.replace('/', '--')}.commit"

    def newest() -> str:
        try:
            return str(HfApi().dataset_info(name, timeout=20).sha)
        except Exception:  # the Hub's own errors, and its HTTP client's
            if remembered.is_file() and (commit := remembered.read_text(encoding="utf-8")):
                return commit
            raise

    try:
        commit = with_hub_retries(name, newest)
    except InputError:
        raise
    except Exception:
        raise InputError(
            f"{name} is not a file or folder here, and the Hub did not supply it: check the spelling and the "
            "network, and run `hf auth login` if it is private or gated."
        ) from None
    with suppress(OSError):  # a cache that is read-only may still hold the rows
        remembered.parent.mkdir(parents=True, exist_ok=True)
        write_text(remembered, commit)
    return commit
