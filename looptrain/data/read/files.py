"""Finding the files that a source names, and telling their type from the suffix."""

import glob
import re
from pathlib import Path

from looptrain.data.read.row import Notice
from looptrain.errors import InputError
from looptrain.storage.images import SUFFIXES

_FILE_TYPES = {
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "excel": (".xlsx", ".xlsm"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "text": (".txt", ".text", ".md", ".markdown"),
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_NOT_DATA = ("readme", "license", "licence")
_TRANSLATED_README = re.compile(r"(?i)readme[._-][\w-]+\.md")
_INDEXES = ("dataset_info.json", "dataset_infos.json")  # as LLaMA-Factory and `datasets` write them
_SPLITS = frozenset(("train", "test", "val", "valid", "validation", "dev", "eval"))
_LONG_SPLIT_NAMES = {"training": "train", "testing": "test", "evaluation": "eval"}


def uncompressed_name(path: Path) -> Path:
    """The path without a suffix such as .gz."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def suffix_of(path: Path) -> str:
    return uncompressed_name(path).suffix.lower()


def file_type(path: Path) -> str | None:
    """The key of _FILE_TYPES that the suffix belongs to, if any."""
    return next((name for name, suffixes in _FILE_TYPES.items() if suffix_of(path) in suffixes), None)


def is_documentation(path: Path) -> bool:
    return path.stem.lower() in _NOT_DATA


def _named_files(pattern: str) -> list[Path]:
    """List the files that a path, a folder or a glob names, in the same order on every machine."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    matches = path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
    return sorted((match for match in matches if match.is_file()), key=Path.as_posix)


def find_files(
    pattern: str, split: str, subset: str | None, is_format_1: bool = False
) -> tuple[list[Path], list[Notice]]:
    """Return the files to read, and a notice of any that were left out.

    From a folder, only the data files of this split and subset are read.
    """
    path, files = Path(pattern).expanduser(), _named_files(pattern)
    indexes = [] if is_format_1 else [file for file in files if file.name.lower() in _INDEXES]
    if indexes and indexes == files:
        raise InputError(f"{indexes[0]} describes data sets, and holds no rows. Name a data file instead.")
    if not path.is_dir():
        return [file for file in files if file not in indexes], not_read([file.name for file in indexes])
    linked = [entry for entry in path.rglob("*") if entry.is_symlink() and entry.is_dir()]
    names = [entry.relative_to(path) for entry in [*files, *linked]]
    names = [name for name in names if not any(part.startswith((".", "~$")) for part in name.parts)]
    chosen = [name for name in names if file_type(name) and (path / name).is_file()]
    chosen = [name for name in chosen if path / name not in indexes]
    chosen = [name for name in chosen if not is_documentation(name)] or chosen
    chosen = [name for name in chosen if subset in name.parts[:-1]] or chosen
    if names and not chosen:
        raise InputError(f"{path} holds no data file. {why_unreadable(path / names[0])}")
    chosen = _of_split_in_format_1(chosen, split) if is_format_1 else _of_split(path, chosen, split)
    may_name_pictures = any(file_type(name) != "text" for name in chosen)
    unread = [n for n in {*names} - {*chosen} if not (may_name_pictures and n.suffix.lower() in SUFFIXES)]
    return [path / name for name in chosen], not_read([name.as_posix() for name in unread])


def _of_split(folder: Path, names: list[Path], split: str) -> list[Path]:
    """Leave out the files of other splits, so that test rows are not trained on, nor the other way round."""
    names = [name for name in names if not _TRANSLATED_README.fullmatch(name.name)] or names
    spelt = {name: _respelt(name) for name in names}
    words = {name: _words_in(spelt[name]) for name in names}
    others = _SPLITS - {split.lower()}
    own = [name for name in names if is_named_for(name, split) or is_named_for(spelt[name], split)]
    if own and split != "train":
        return own
    if own or any(is_named_for(spelt[name], "train") for name in names):
        return [name for name in names if name in own or not words[name] & others]
    if split != "train":
        return names
    # A word in every file's name, as in blood_test_1.csv and blood_test_2.csv, is not a split.
    others -= set.intersection(set(others), *words.values())
    kept = [name for name in names if not _stems_in(spelt[name]) & others]
    if unclear := [name for name in kept or names if words[name] & others]:
        raise InputError(
            f"{folder / unclear[0]} may be meant for evaluation, and no file is named for training. "
            f"Name the files to train on, or all of them with the glob {folder / '**/*'}{unclear[0].suffix}"
        )
    return kept


def _of_split_in_format_1(names: list[Path], split: str) -> list[Path]:
    """Format 1 left other splits out only if some file was named for this split or for training."""
    if not any(is_named_for(name, split) or is_named_for(name, "train") for name in names):
        return names
    others = _SPLITS - {split.lower()}
    return [name for name in names if is_named_for(name, split) or not _words_in(name) & others]


def splits_named_by(name: str) -> set[str]:
    """The usual splits that a folder's name has, as `seg_train` and `Training` have `train`."""
    return _words_in(_respelt(Path(name))) & _SPLITS


def _respelt(name: Path) -> Path:
    """The path with spellings such as `testData`, `devset` and `holdout` replaced by `test` or `dev`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.as_posix())
    text = re.sub(r"(?i)h[oe]ld[_-]?out", "test", text)
    return Path(re.sub(rf"(?i)({'|'.join(_SPLITS)})(?:ing)?[_-]?(?:set|data(?:set)?)(?![a-z])", r"\1", text))


def not_read(names: list[str]) -> list[Notice]:
    listing = ", ".join(sorted(names)[:5]) + (", ..." if len(names) > 5 else "")
    return [Notice("files", f"not read: {listing}. A glob can name any that hold rows.")] if names else []


def why_unreadable(path: Path) -> str:
    """What to do about a file of no known type."""
    if path.suffix.lower() == ".toml":
        return f"{path} is a config, and not data. Give it as --config, or name the data file here."
    if path.suffix.lower() in (".yaml", ".yml"):
        return f"{path} is a YAML file, which looptrain does not read: configs are TOML, and rows are .jsonl."
    return (
        f"{path} is a type of file that looptrain does not read. Save its text as .txt, or its rows as "
        ".jsonl, .csv, .xlsx or .parquet. Unpack an archive first."
    )


def no_such_split(path: object, split: str, splits: list[str]) -> InputError:
    setting = "data.split (data.eval_split, for eval_path)"
    remedy = f"Set {setting} to one of: {', '.join(splits)}" if splits else f"Remove {setting}"
    return InputError(f"{path} has no split {split}. {remedy}.")


def is_named_for(name: Path, split: str) -> bool:
    """Whether a file or its folders have the split's name, which may be several words such as `train_sft`."""
    as_words = rf"(?<![^\W_]){re.escape(split)}(?![^\W_])"
    return split.lower() in _words_in(name) or bool(re.search(as_words, name.as_posix(), re.IGNORECASE))


def _words_in(name: Path) -> set[str]:
    """The words of a path. `testing.csv` and `test1.csv` count as `test`; `testing_guide.md` does not."""
    return set(re.split(r"[\W_]+", name.as_posix().lower())) | _stems_in(name)


def _stems_in(name: Path) -> set[str]:
    """The names of a file and its folders, without suffixes and numbers."""
    stems = (part.partition(".")[0].rstrip("0123456789_-").lower() for part in name.parts)
    return {_LONG_SPLIT_NAMES.get(stem, stem) for stem in stems}
