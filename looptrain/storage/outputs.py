"""Claiming the path that a command writes to, before its work begins.

What is there is replaced only if it is the same command's own unedited output for the same run, or with
`--overwrite`. Inputs and a run's own files are never replaced.
"""

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from looptrain.errors import DISK_FULL, InputError
from looptrain.storage.files import cache_folder, draft_of, flush, move, read_json, sha256, write_json
from looptrain.storage.locks import file_lock


class PathRefused(InputError):
    """An output may not be written to this path. `problem` is the message without its remedy."""

    def __init__(self, problem: str, flag: str = "--out", other_remedy: str = "") -> None:
        super().__init__(f"{problem}. Name another path with {flag}{other_remedy}.")
        self.problem = problem


@dataclass(frozen=True)
class Protected:
    """What no output may replace."""

    inputs: Sequence[str | Path | None] = ()  # files, folders and globs that are read
    of_runs: Sequence[Path] = ()  # these are refused before they exist, too

    def refuse(self, path: Path, flag: str) -> None:
        named = [os.path.expanduser(each) for each in self.inputs if each] if path.exists() else []
        found = [Path(file) for each in named for file in (each, *glob.glob(each, recursive=True))]
        for each in filter(os.path.exists, found):
            if _is_within(each, path) or (path.is_file() and _is_within(path, each)):
                raise PathRefused(f"{path} would overwrite an input: {each}", flag)
        for each in self.of_runs:
            if _is_within(each, path) or _is_within(path, each):
                raise PathRefused(f"{path} would overwrite a run's own {each}", flag)


@dataclass(frozen=True)
class Output:
    """A file to write. `owner` names the command and its run."""

    path: Path
    owner: str
    protected: Protected
    overwrite: bool = False
    flag: str = "--out"

    def refuse_taken(self) -> None:
        self.protected.refuse(self.path, self.flag)
        if self.path.exists() and (obstacle := self._obstacle()) and not self.overwrite:
            raise PathRefused(f"{self.path} exists, and {obstacle}", self.flag, ", or add --overwrite")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuse a path that is taken or cannot be written, and keep other commands off it in the block."""
        self.refuse_taken()
        if self._is_stream:
            yield
            return
        lock = draft_of(self.path.resolve()).with_suffix(".lock")
        with ExitStack() as stack:
            try:
                stack.enter_context(file_lock(lock, wait=False))
            except Timeout:
                raise PathRefused(f"Another command is writing {self.path}", self.flag, ", or wait") from None
            except OSError as error:
                raise self._unwritable(error) from None
            stack.callback(_remove, lock)
            yield

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a draft's path, which becomes the output when the block ends. Call it in `claimed`."""
        if self._is_stream:
            yield self.path
            return
        target = self.path.resolve()
        draft = draft_of(target)  # always the same, so one that a kill left is written over
        try:
            yield draft
            flush(draft)
            self.refuse_taken()  # again, since the work may have taken hours
            digest = sha256(draft)
            move(draft, target)
            record_output(str(target), self.owner, digest)
        except OSError as error:
            raise self._unwritable(error) from None
        finally:
            draft.unlink(missing_ok=True)

    @property
    def _is_stream(self) -> bool:
        return self.path.is_char_device() or self.path.is_fifo()  # such as /dev/stdout

    def _obstacle(self) -> str | None:
        """Why replacing the existing file needs --overwrite. None if it does not."""
        if self.path.is_dir():
            raise InputError(f"{self.flag} {self.path} is a folder. Name a file.")
        if self._is_stream or not self.path.stat().st_size:
            return None
        try:
            return why_not_own(str(self.path.resolve()), self.owner, sha256(self.path))
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> Exception:
        if error.errno in DISK_FULL or isinstance(error, BrokenPipeError):
            return error
        return PathRefused(f"Cannot write {self.path}: {error.strerror}", self.flag)


def record_output(name: str, owner: str, digest: str) -> None:
    """Remember who wrote an output. The record is in the cache, since a table has no place for one."""
    with suppress(OSError):  # without the record, the next command asks for --overwrite
        _record_of(name).parent.mkdir(parents=True, exist_ok=True)
        write_json(_record_of(name), [owner, digest])


def is_recorded(name: str) -> bool:
    return os.path.exists(_record_of(name))


def why_not_own(name: str, owner: str, digest: str) -> str | None:
    """Why this output is not `owner`'s own unedited one, or None if it is."""
    with suppress(OSError, ValueError):
        recorded_owner, recorded_digest = read_json(_record_of(name))
        if recorded_owner == owner:
            return None if recorded_digest == digest else "has changed since this command wrote it"
    return "is not this command's earlier output for this run"


def _record_of(name: str) -> Path:
    return cache_folder() / "outputs" / hashlib.sha256(os.fsencode(name)).hexdigest()


def _is_within(path: Path, other: Path) -> bool:
    """Whether `path` is `other` or lies in it, also through links."""
    path, other = path.resolve(), other.resolve()
    if not os.path.exists(other):
        return path.is_relative_to(other)
    return any(os.path.exists(each) and each.samefile(other) for each in (path, *path.parents))


def _remove(lock: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is open
        lock.unlink()
