"""The run folder: its paths, its lock, and writes that are whole or absent."""

import errno
import glob
import hashlib
import itertools
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from looptrain.config.load import as_tables, build_config, load_config
from looptrain.config.schema import Config
from looptrain.errors import NO_ROOM, InputError
from looptrain.storage.locks import holding

FORMAT_VERSION = 1
PARTIAL = ".partial"
_REPLACED = ".replaced"
# SageMaker puts such an empty file beside each one that it copies to S3, and removes it at any moment.
_UPLOAD_MARKERS = ".sagemaker-uploading", ".sagemaker-uploaded"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """The run at `path`, which may also name the run's `final/`."""
        path = Path(path)
        for folder in (cls(path), cls(path.parent)) if path.name == "final" else (cls(path),):
            if folder.read_summary():
                return folder
        raise InputError(f"{path} is not a looptrain run. Name the folder that train.output_dir named.")

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        """One line for each evaluation: its generated answers and its worst rows."""
        return self.path / "samples.jsonl"

    @property
    def preflight(self) -> Path:
        """What `inspect --json` prints."""
        return self.path / "preflight.json"

    @property
    def prompts(self) -> Path:
        """A few held-out prompts and their references as token ids, for checking exports."""
        return self.path / "prompts.json"

    @property
    def budget(self) -> Path:
        """The size of pass that fits, which a resume on the same hardware takes over."""
        return self.path / "memory.json"

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def stop_file(self) -> Path:
        return self.path / "STOP"

    def read_config(self) -> Config:
        """With its paths made to work from here, where that is not the folder it was trained from."""
        tables = as_tables(load_config(self.config))
        origin = (self.path / self.read_summary().get("working_directory", Path.cwd())).resolve()
        for table in (tables["model"], tables["data"], *tables["data"]["sources"]):
            for key in ("name", "chat_template") if table is tables["model"] else ("path", "eval_path"):
                if origin != Path.cwd() and table.get(key) and glob.glob(table[key], root_dir=origin):
                    table[key] = str(origin / table[key])
        return build_config(tables)

    def read_summary(self) -> dict[str, Any]:
        """The summary, or nothing where this folder is not a run of ours."""
        try:
            summary = read_json(self.summary)
        except (OSError, ValueError):
            return {}
        if not isinstance(summary, dict) or "looptrain_format" not in summary:
            return {}
        refuse_newer(summary["looptrain_format"], self.path)
        return summary

    def refuse_foreign(self) -> None:
        """Only a run of ours, or a folder with nothing in it that we would write over, may be trained in."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"train.output_dir: {self.path} is a file. Choose another folder.")
        entries = [entry.name for entry in entries_of(self.path, "[!.]*") if _holds_anything(entry)]
        ours = (
            self.read_summary()
            or any(self.path.glob("checkpoints/step-*/manifest.json"))
            or all(file.exists() for file in (self.preflight, self.prompts, self.budget))
        )
        if set(entries) - {self.stop_file.name} and not ours:
            raise InputError(
                f"train.output_dir: {self.path} holds files that are not a looptrain run's, such as "
                f"{min(entries)}. Choose a new or empty folder."
            )

    def update_summary(self, **fields: Any) -> None:
        write_json(self.summary, self.read_summary() | {"looptrain_format": FORMAT_VERSION} | fields)


def is_upload_marker(name: str) -> bool:
    return name.endswith(_UPLOAD_MARKERS)


def entries_of(folder: Path, pattern: str = "*") -> list[Path]:
    """What matches in the folder, in order, without the markers of a service that uploads it."""
    return sorted(path for path in folder.glob(pattern) if not is_upload_marker(path.name))


def _holds_anything(path: Path) -> bool:
    return not path.is_dir() or any(map(_holds_anything, entries_of(path, "[!.]*")))


def refuse_newer(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} was written by a newer looptrain (format {version}; this one reads up to "
            f"{FORMAT_VERSION}). Upgrade looptrain."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(holding(folder / ".lock", wait=False))
        except Timeout:
            raise InputError(
                f"Another run is using {folder}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
        yield


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace the file in one move, once its new content is on the disk."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")  # failing ranks may write at once
    try:
        draft.write_text(text, encoding="utf-8", newline="\n")
        flush(draft)
        move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> Path:
    """Windows refuses for as long as a reader or a virus scanner has either of them open."""
    for pause in 0.05, 0.2, 0.5, 1.0:
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(pause)
    return source.replace(target)


def remedy_for(error: Exception) -> str:
    full = not isinstance(error, OSError) or error.errno in NO_ROOM
    return "Make room" if full else "Mend that"


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def flush(path: Path) -> None:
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
def publishing(target: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` once it is whole and durable."""
    draft, previous = draft_of(target), target.with_name(f".{target.name}{_REPLACED}")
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
        shutil.rmtree(draft, ignore_errors=True)
        raise
    if target.exists():
        _delete(previous)
        move(target, previous)
    move(draft, target)
    flush(target.parent)
    shutil.rmtree(previous, ignore_errors=True)


def tidy(folder: Path) -> None:
    """Undo what a kill left: drop drafts, and put back a folder whose successor never arrived."""
    for draft in folder.glob(f".*{PARTIAL}"):
        _delete(draft) if draft.is_dir() else draft.unlink()
    for previous in folder.glob(f".*{_REPLACED}"):
        target = previous.with_name(previous.name[1 : -len(_REPLACED)])
        _delete(previous) if target.exists() else move(previous, target)


def set_aside(folder: Path) -> Path:
    names = (folder.with_name(f"damaged-{folder.name}-{number}") for number in itertools.count(1))
    return move(folder, next(name for name in names if not name.exists()))


def discard(folder: Path) -> None:
    """Rename first, so that a kill never leaves half a folder under its own name."""
    _delete(move(folder, draft_of(folder)))


def _delete(folder: Path) -> None:
    """An upload marker that comes or goes meanwhile spoils a try, so only the last one may fail."""
    for tries_left in reversed(range(4)):
        if folder.exists():
            shutil.rmtree(folder, ignore_errors=tries_left > 0)


def cache_folder() -> Path:
    """Where tokenized data and converted base models are kept. All of it can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "looptrain"
    return Path(os.environ.get("LOOPTRAIN_CACHE") or default)
