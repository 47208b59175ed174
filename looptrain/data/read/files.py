"""Finding the files that a source names, and telling their type from the suffix."""

import glob
import re
from pathlib import Path

from looptrain.data.read.row import Notice
from looptrain.errors import InputError

FILE_TYPES = {
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "excel": (".xlsx", ".xlsm"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "text": (".txt", ".text", ".md", ".markdown"),
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_NOT_DATA = ("readme", "license", "licence")
_LONG_SPLIT_NAMES = {"training": "train", "testing": "test", "evaluation": "eval"}


def uncompressed_name(path: Path) -> Path:
    """The path without a suffix such as .gz."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def file_type(path: Path) -> str | None:
    """The key of FILE_TYPES that the suffix belongs to, if any."""
    suffix = uncompressed_name(path).suffix.lower()
    return next((name for name, suffixes in FILE_TYPES.items() if suffix in suffixes), None)


def named_files(pattern: str) -> list[Path]:
    """List the files that a path, a folder or a glob names, in the same order on every machine."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    matches = path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
    return sorted((match for match in matches if match.is_file()), key=Path.as_posix)


def find_files(pattern: str, split: str, subset: str | None) -> tuple[list[Path], list[Notice]]:
    """Return the files to read, and a notice of any that were left out.

    From a folder, only the data files of this split and subset are read.
    """
    path, files = Path(pattern).expanduser(), named_files(pattern)
    if not path.is_dir():
        return files, []
    linked = [entry for entry in path.rglob("*") if entry.is_symlink() and entry.is_dir()]
    names = [entry.relative_to(path) for entry in [*files, *linked]]
    names = [name for name in names if not any(part.startswith((".", "~$")) for part in name.parts)]
    chosen = [name for name in names if file_type(name) and (path / name).is_file()]
    chosen = [name for name in chosen if name.stem.lower() not in _NOT_DATA] or chosen
    chosen = [name for name in chosen if subset in name.parts[:-1]] or chosen
    # A folder that holds train.jsonl and test.jsonl must not have its test rows trained on.
    if any(is_named_for(name, split) or is_named_for(name, "train") for name in chosen):
        others = {"train", "test", "val", "valid", "validation", "dev", "eval"} - {split.lower()}
        chosen = [name for name in chosen if is_named_for(name, split) or not _words_in(name) & others]
    notices = []
    if skipped := sorted(name.as_posix() for name in set(names) - set(chosen)):
        listing = ", ".join(skipped[:5]) + ", ..." * (len(skipped) > 5)
        notices.append(Notice("files", f"not read: {listing}. A glob can name them."))
    return [path / name for name in chosen], notices


def no_such_split(path: object, split: str, splits: list[str]) -> InputError:
    setting = "data.split (data.eval_split, for eval_path)"
    remedy = (
        f"Set {setting} to one of: {', '.join(splits)}" if splits else f"Remove {setting} to read all of it"
    )
    return InputError(f"{path} has no split {split}. {remedy}.")


def is_named_for(name: Path, split: str) -> bool:
    """Whether a file or its folders have the split's name, which may be several words such as `train_sft`."""
    as_words = rf"(?<![^\W_]){re.escape(split)}(?![^\W_])"
    return split.lower() in _words_in(name) or bool(re.search(as_words, name.as_posix(), re.IGNORECASE))


def _words_in(name: Path) -> set[str]:
    """The words of a path. `testing.csv` and `test1.csv` count as `test`; `testing_guide.md` does not."""
    words = set(re.split(r"[\W_]+", name.as_posix().lower()))
    stems = (part.partition(".")[0].rstrip("0123456789_-").lower() for part in name.parts)
    return words | {_LONG_SPLIT_NAMES.get(stem, stem) for stem in stems}
