"""From a source's path to its rows: files of every kind, `save_to_disk` folders and the Hub."""

import re
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from looptrain.config.schema import RowKind, SourceConfig
from looptrain.data.read.arrow_rows import arrow_file_rows, hub_commit, hub_rows, is_hub_name, saved_rows
from looptrain.data.read.files import (
    file_type,
    find_files,
    is_named_for,
    no_such_split,
    suffix_of,
    why_unreadable,
)
from looptrain.data.read.image_folders import find_pictures, picture_rows
from looptrain.data.read.json_rows import json_rows
from looptrain.data.read.known_columns import KnownColumns, expected_columns
from looptrain.data.read.row import FileRows, Notice, Opener, Row
from looptrain.data.read.tables import TableSettings, csv_rows, excel_rows, with_typed_cells
from looptrain.data.read.text_files import TextFile, text_file, text_rows
from looptrain.errors import InputError
from looptrain.storage.hub import busy_answer, still_busy
from looptrain.storage.tables import PYTHON_ROWS

_MAY_HOLD_ANY_TEXT = ("", ".txt", ".text", ".dat", ".data")
_NEVER_TEXT: tuple[str, ...] = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".pptx", ".epub", ".xls", ".ods")
_NEVER_TEXT += (".zip", ".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".pkl", ".db", ".sqlite", ".npy", ".h5")
_ROWS_TYPED_IN_A_SAMPLE = 20_000


@dataclass(frozen=True)
class Source:
    """A source's settings, and how the run wants it read."""

    config: SourceConfig
    inherited: Set[str] = frozenset()  # keys that are shared with other sources, and may not fit this one
    commit: str | None = None  # the Hub data set's commit, if the run has already used one
    sampled: bool = False  # only a few million characters are read
    kind: RowKind = "answers"
    stored_format: int | None = None  # an existing run's format version, to get the same tokens again
    is_eval: bool = False  # it is `data.eval_path`
    has_class_labels: bool = False  # the training rows have shown that the `label` column holds classes
    has_environment: bool = False  # it is given every column, and decides which of them the model sees

    @property
    def is_read_in_part(self) -> bool:
        return self.sampled or self.config.limit is not None

    @property
    def is_format_1(self) -> bool:
        """Whether the run began in a release with stored format 1, and must get the rows that it had then.

        Those releases guessed an unclear header or sheet, read every code page as Windows-1252, kept a cell
        of #N/A in a CSV file, and left fewer files out of a folder. source_records.py has their column rules.
        """
        return self.stored_format == 1


@dataclass(frozen=True)
class SourceFiles:
    """The files of one source, found but not yet parsed."""

    openers: Sequence[Opener]  # one for each file, since each may have its own format
    paths: Sequence[Path] = ()  # none for a Hub data set
    commit: str | None = None
    notices: Sequence[Notice] = ()


def find_source(source: Source, known: KnownColumns | None = None) -> SourceFiles:
    """Find what the source's path names: a Hub data set, a `save_to_disk` folder, or files.

    `known` has the headers to look for, if they are not those of training rows.
    """
    config, known = source.config, known or expected_columns(source.config)
    if is_hub_name(config.path):
        commit = source.commit or hub_commit(config.path, config.revision)
        read = partial(hub_rows, config, commit, source.is_read_in_part, not source.is_format_1)
        return SourceFiles([partial(_opened, config.path, read)], commit=commit)
    if config.revision and "revision" not in source.inherited:
        raise InputError(f"data.revision pins a data set on the Hub, which {config.path} is not. Remove it.")
    folder = Path(config.path).expanduser()
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(child.name for child in folder.iterdir() if child.is_dir())
        if config.split not in splits:
            raise no_such_split(folder, config.split, splits)
        folder /= config.split
    if (folder / "state.json").is_file() and (paths := sorted(folder.glob("*.arrow"))):
        read = partial(saved_rows, folder, not source.is_format_1)
        return SourceFiles([partial(_opened, folder, read, folder)], paths)
    if not source.is_format_1 and config.columns.get("images") != "":
        paths, notices = find_pictures(config.path, config.split)
        if paths:
            start = folder if folder.is_dir() else Path()
            read = partial(picture_rows, paths, start, config.encoding)
            return SourceFiles([partial(_opened, folder, read, start)], paths, notices=notices)
    paths, notices = find_files(config.path, config.split, config.subset, source.is_format_1)
    if not paths:
        raise InputError(
            f"No data file is at {config.path} for the split {config.split}. Check the path, which starts "
            f"from {Path.cwd()}, and data.split (data.eval_split, for eval_path)."
        )
    notices += _check_subset(source, folder, paths)
    if config.split == "train" or any(is_named_for(path, config.split) for path in paths):
        source = replace(source, inherited={*source.inherited, "split"})  # the files need no split inside
    readers: list[Opener] = [
        partial(_opened, path, partial(_read_by_type, path, source, known), folder_of(path)) for path in paths
    ]
    if config.fields:
        readers = with_typed_cells(readers, _ROWS_TYPED_IN_A_SAMPLE if source.sampled else config.limit)
    return SourceFiles(readers, paths, notices=notices)


def folder_of(file: Path) -> Path:
    """Where the paths in a data file start from. For rows from Python, that is the working directory."""
    return Path() if file.name == PYTHON_ROWS else file.parent


def _check_subset(source: Source, folder: Path, paths: list[Path]) -> list[Notice]:
    """Refuse a `subset` that the folder lacks. Where the path has no subsets, only give a notice."""
    subset, name = source.config.subset, source.config.path
    if not subset or any(subset in path.parts[:-1] or file_type(path) == "excel" for path in paths):
        return []
    subsets = sorted({path.relative_to(folder).parts[0] for path in paths if folder in path.parent.parents})
    is_own = "subset" not in source.inherited  # one that is inherited may be meant for another source
    if subsets and is_own:
        raise InputError(f"{name} has no subset {subset}. Set data.subset to one of: {', '.join(subsets)}.")
    notice = Notice("subset", f"it has no subset {subset}, so all of it was read.")
    return [notice] if subsets or is_own else []


def _opened(name: object, read: Opener, folder: Path = Path()) -> FileRows:
    """Open a file, and turn any error in opening it or in reading its rows into an InputError."""

    def rows() -> Iterator[Row]:
        with _errors_explained(name):
            yield from (row._replace(folder=folder) for row in file.rows)

    with _errors_explained(name):
        file = read()
    return file._replace(rows=rows())


def _read_by_type(path: Path, source: Source, known: KnownColumns) -> FileRows:
    """Hand the file to the reader for its type."""
    config, kind, file = source.config, file_type(path), None
    table = TableSettings(known, config.header, source.is_format_1)
    if config.format == "text":
        kind = kind or ("text" if source.is_format_1 or suffix_of(path) not in _NEVER_TEXT else None)
    elif suffix_of(path) in _MAY_HOLD_ANY_TEXT:
        file = text_file(path, config.encoding, source.is_format_1)
        kind = _type_by_content(file, table) or kind
    if not kind:
        raise InputError(why_unreadable(path))
    needs_split = "split" not in source.inherited
    if needs_split and kind != "json":
        raise no_such_split(config.path, config.split, [])
    if kind == "excel":
        return excel_rows(path, config.subset, config.split, table)
    if kind in ("parquet", "arrow"):
        return arrow_file_rows(path, kind == "parquet", not source.is_format_1)
    file = file or text_file(path, config.encoding, source.is_format_1)
    if kind == "csv":
        return csv_rows(file, table, start_only=source.is_read_in_part)
    rows = json_rows(file, config.split, known, needs_split) if kind == "json" else text_rows(file)
    return FileRows(rows, file.notices, file.share_read)


def _type_by_content(file: TextFile, table: TableSettings) -> str | None:
    """Recognise JSON or a table by its start. Both are often saved as .txt, and are not prose to train on."""
    with file.open() as stream:
        head = stream.read(4096).lstrip()
    if re.match(r'(\[\s*)*\{\s*"[^"\n]*"\s*:', head):
        return "json"
    names = re.split("[,;\t|]", head.partition("\n")[0].replace('"', ""))
    return "csv" if table.header != "auto" or (len(names) > 1 and table.known.match(names)) else None


@contextmanager
def _errors_explained(name: object) -> Iterator[None]:
    """Turn whatever a library raises while reading `name` into a message with a remedy."""
    try:
        yield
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
        # A URL in the error may hold a password or a token, so only its host and path are kept.
        why = re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?]*)\S*", r"\1\2", str(error).strip())[:400]
        raise InputError(
            f"Cannot read {name}: {why or type(error).__name__}\nCheck that it is complete and has the "
            "right suffix and data.encoding. For a Hub data set, check data.subset and data.split."
        ) from None
