"""Writing files and folders so that a kill or a power cut leaves each either complete or absent."""

import errno
import hashlib
import itertools
import json
import math
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from looptrain.errors import DISK_FULL

PARTIAL = ".partial"
_REPLACED = ".replaced"
# SageMaker puts such an empty file beside each one that it copies to S3, and removes it at any moment.
_UPLOAD_MARKERS = ".sagemaker-uploading", ".sagemaker-uploaded"


def is_upload_marker(name: str) -> bool:
    return name.endswith(_UPLOAD_MARKERS)


def entries_of(folder: Path, pattern: str = "*") -> list[Path]:
    """The folder's entries that match, sorted, without SageMaker's upload markers."""
    return sorted(path for path in folder.glob(pattern) if not is_upload_marker(path.name))


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def file_state(file: Path) -> list[int]:
    """Numbers that every write changes, even if it restores the date. A missing file has none."""
    try:
        stat = file.stat()
    except (OSError, ValueError):
        return []
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None at any depth."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as draft:
        draft.write_bytes(content)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a draft's path. When the block ends, the draft is flushed and replaces the file."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")  # several ranks may write at once
    try:
        yield draft
        flush(draft)
        move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> Path:
    """Rename, with a few retries: Windows refuses while a reader or a virus scanner has a file open."""
    for pause in 0.05, 0.2, 0.5, 1.0:
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(pause)
    return source.replace(target)


def remedy_for(error: Exception) -> str:
    """The advice for a failed write."""
    full = not isinstance(error, OSError) or error.errno in DISK_FULL
    return "Free some disk space" if full else "Check the disk and the permissions"


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def flush(path: Path) -> None:
    """Block until a file, or a folder's list of entries, is on the disk."""
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder, and journals renames by itself
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:  # some CIFS and FUSE mounts cannot flush a folder
        if not path.is_dir() or error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic_folder(target: Path, kept_by: str = "") -> Iterator[Path]:
    """Yield an empty draft folder. When the block ends, it is flushed and renamed to `target`.

    A draft that holds a file named `kept_by` outlasts a failure, and is yielded as it is the next time.
    """
    draft, previous = draft_of(target), target.with_name(f".{target.name}{_REPLACED}")
    if not (kept_by and (draft / kept_by).exists()):
        _delete(draft)
        draft.mkdir(parents=True)
    try:
        yield draft
        for path in [*entries_of(draft, "**/*"), draft]:
            if path.is_file():  # safetensors writes files that only their owner can read
                with suppress(OSError):
                    path.chmod(draft.stat().st_mode & 0o666)
            flush(path)
    except BaseException:
        if not (kept_by and (draft / kept_by).exists()):
            shutil.rmtree(draft, ignore_errors=True)
        raise
    if target.exists():
        _delete(previous)
        move(target, previous)
    move(draft, target)
    flush(target.parent)
    shutil.rmtree(previous, ignore_errors=True)


def clean_up_after_kill(folder: Path) -> None:
    """Delete unfinished drafts, and restore a folder that was moved away but never replaced."""
    for draft in folder.glob(f".*{PARTIAL}"):
        _delete(draft) if draft.is_dir() else draft.unlink()
    for previous in folder.glob(f".*{_REPLACED}"):
        target = previous.with_name(previous.name[1 : -len(_REPLACED)])
        _delete(previous) if target.exists() else move(previous, target)


def set_aside(folder: Path) -> Path:
    """Rename a damaged folder to `damaged-NAME-N`, and return its new path."""
    names = (folder.with_name(f"damaged-{folder.name}-{number}") for number in itertools.count(1))
    return move(folder, next(name for name in names if not name.exists()))


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill never leaves half of it under its name."""
    _delete(move(folder, draft_of(folder)))


def _delete(folder: Path) -> None:
    """Delete a folder in up to four tries, since an upload marker may appear or vanish meanwhile."""
    for tries_left in reversed(range(4)):
        if folder.exists():
            shutil.rmtree(folder, ignore_errors=tries_left > 0)


def cache_folder() -> Path:
    """Holds tokenized data, converted base models, and the records of outputs and of trusted code."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "looptrain"
    return Path(os.environ.get("LOOPTRAIN_CACHE") or default)
