"""Rows from a folder of pictures: in a subfolder for each class, beside their captions, or alone."""

from pathlib import Path

from looptrain.data.read.files import SPLITS, file_type, is_documentation, no_such_split
from looptrain.data.read.row import FileRows, Row
from looptrain.storage.images import SUFFIXES


def pictures_in(folder: Path, split: str) -> tuple[Path, list[Path]]:
    """The split's folder, and its pictures and captions. There are none if the rows are in a data file."""
    files = [path for path in sorted(folder.rglob("*"), key=Path.as_posix) if path.is_file()]
    files = [path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts)]
    pictures = [path for path in files if path.suffix.lower() in SUFFIXES]
    captions = {path.with_suffix(".txt") for path in pictures}.intersection(files)
    if not pictures or any(file_type(path) and not is_documentation(path) for path in {*files} - captions):
        return folder, []
    splits = sorted(child.name for child in folder.iterdir() if child.name.lower() in {*SPLITS, split})
    if splits:
        if not (own := [name for name in splits if name.lower() == split.lower()]):
            raise no_such_split(folder, split, splits)
        folder /= own[0]
    return folder, [path for path in [*pictures, *sorted(captions)] if folder in path.parents]


def picture_rows(folder: Path, paths: list[Path]) -> FileRows:
    """A row for each picture. Its `caption` is the text file of its name, and its `label` its subfolder."""
    pictures = [path for path in paths if path.suffix != ".txt"]
    has_captions = len(pictures) < len(paths)

    def row(path: Path) -> Row:
        columns: dict[str, str | None] = {"image": path.relative_to(folder).as_posix()}
        if has_captions:
            caption = path.with_suffix(".txt")
            columns["caption"] = caption.read_text(encoding="utf-8-sig").strip() if caption.exists() else None
        elif path.parent != folder:
            columns["label"] = path.parent.relative_to(folder).as_posix()
        return Row(str(path), columns)

    return FileRows(map(row, pictures), share_read=lambda rows: rows / len(pictures))
