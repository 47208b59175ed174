"""Rows from pictures: in a subfolder for each class, beside their captions, or alone."""

import glob
import os
from collections import Counter
from pathlib import Path

from looptrain.data.read.files import file_type, is_documentation, no_such_split, not_read, splits_named_by
from looptrain.data.read.row import FileRows, Notice, Row
from looptrain.data.read.text_files import text_file
from looptrain.storage.images import SUFFIXES

_PICTURES_FOR_A_NOTE = 5  # beside this many times as many pictures, text files are notes and not the data


def find_pictures(pattern: str, split: str) -> tuple[list[Path], list[Notice]]:
    """The pictures that a path names, and then their captions. There are none if it names a data file."""
    path = Path(pattern).expanduser()
    if not path.is_dir():
        named = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        return named if all(map(_is_picture, named)) else [], []
    files = _files_in(path)
    pictures = list(filter(_is_picture, files))
    captions = {each.with_suffix(".txt") for each in pictures}.intersection(files)
    captions = captions if 2 * len(captions) > len(pictures) else set()
    others = [each for each in {*files} - {*pictures} - captions if not is_documentation(each)]
    data_files = list(filter(file_type, others))
    are_notes = all(each.suffix == ".txt" for each in data_files)
    if not are_notes or len(pictures) < max(_PICTURES_FOR_A_NOTE * len(data_files), 1):
        return [], []
    folder = _split_folder(path, pictures, split)
    own = [each for each in [*pictures, *sorted(captions)] if folder in each.parents]
    return own, not_read([each.relative_to(path).as_posix() for each in others])


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _files_in(folder: Path) -> list[Path]:
    """Every file that is not hidden, also in linked folders."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        below = (name for name in folders if not here.is_relative_to((here / name).resolve()))  # or it loops
        folders[:] = [name for name in below if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found, key=Path.as_posix)


def _split_folder(folder: Path, pictures: list[Path], split: str) -> Path:
    """The subfolder of this split, or the folder itself if its subfolders are not splits."""
    inner = [parts for each in pictures if len(parts := each.relative_to(folder).parts) > 1]
    children = {parts[0] for parts in inner}
    splits = sorted(name for name in children if splits_named_by(name) or name == split)
    # A single one may be a class, as `train` is beside `car` and `bus`.
    is_a_class = len(splits) == 1 < len(children) and all(len(parts) == 2 for parts in inner)
    if not splits or is_a_class:
        return folder
    own = [name for name in splits if name == split or split.lower() in splits_named_by(name)]
    if len(own) != 1:
        raise no_such_split(folder, split, splits)
    return folder / own[0]


def picture_rows(paths: list[Path], named: Path, encoding: str | None) -> FileRows:
    """A row for each picture. Its `caption` is the text file of its name, and its `label` its subfolder.

    The classes take turns, so that the first rows have all of them. Paths start from the folder `named`.
    """
    pictures, seen = list(filter(_is_picture, paths)), Counter[Path]()
    turns = {}
    for path in pictures:
        turns[path] = seen[path.parent]
        seen[path.parent] += 1
    root = Path(os.path.commonpath(seen))
    if len(seen) == 1 and named in root.parents and not splits_named_by(root.name):
        root = root.parent  # there is only one class

    def row(path: Path) -> Row:
        columns: dict[str, str | None] = {"image": Path(os.path.relpath(path, named)).as_posix()}
        if len(pictures) < len(paths):
            columns["caption"] = None
            if (caption := path.with_suffix(".txt")).exists():
                with text_file(caption, encoding, False).open() as stream:
                    columns["caption"] = stream.read().strip()
        elif path.parent != root:
            columns["label"] = path.parent.relative_to(root).as_posix()
        return Row(str(path), columns)

    rows = map(row, sorted(pictures, key=turns.__getitem__))
    return FileRows(rows, share_read=lambda done: done / len(pictures))
