"""The folder that an export is written to. Its record is inside it, so that the folder can be moved."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looptrain.config.schema import Config
from looptrain.runs.folder import RunFolder
from looptrain.runs.outputs import owner_of, protected_files
from looptrain.storage.files import atomic_folder, entries_of, read_json, sha256, write_json
from looptrain.storage.outputs import Output, PathRefused

RECORD_FILE = "looptrain-export.json"  # marks a folder as an export, and lists its files and checks
_AROUND = "the run around this folder"  # the stored owner of an export inside its run's folder


@dataclass(frozen=True)
class ExportFolder(Output):
    @classmethod
    def of(cls, run: RunFolder, config: Config, path: Path, overwrite: bool = False) -> "ExportFolder":
        is_inside = path.resolve().is_relative_to(run.path.resolve()) or path.parent == run.path
        owner = _AROUND if is_inside else owner_of("export", [run])
        return cls(path, owner, protected_files(path, {run: config}), overwrite)

    def refuse_taken(self) -> None:
        existing = next(path for path in (self.path.resolve(), *self.path.resolve().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise PathRefused(f"Cannot write to {self.path}: {existing} is not a writable folder")
        super().refuse_taken()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with atomic_folder(self.path.resolve()) as draft:
            yield draft
            self.refuse_taken()

    def write_record(self, draft: Path, format: str, checks: list[str]) -> None:
        hashes = {path.name: _hash_of(path) for path in entries_of(draft)}
        record = {"format": format, "files": list(hashes), "checks": checks}
        write_json(draft / RECORD_FILE, record | {"owner": self.owner, "sha256": hashes})

    def _obstacle(self) -> str | None:
        try:
            record: dict[str, Any] = read_json(self.path / RECORD_FILE)
            exported = {RECORD_FILE, *record["files"]}
        except (OSError, ValueError, KeyError, TypeError):
            record, exported = {}, set()
        present = {path.name for path in entries_of(self.path)}
        if others := sorted(present - exported):  # the whole folder is replaced, so no flag allows this
            raise PathRefused(
                f"{self.path} holds {others[0]}, which no export wrote", "--out", ", or move it"
            )
        if not present or self.overwrite:
            return None
        # Earlier releases recorded neither an owner nor hashes.
        if record.get("owner", _AROUND) != self.owner:
            return "is not known to be an export of this run"
        for name, digest in record.get("sha256", {}).items():
            if name in present and _hash_of(self.path / name) != digest:
                return f"its {name} has changed since it was exported"
        return None


def _hash_of(path: Path) -> str:
    return sha256(path) if path.is_file() else " ".join(map(_hash_of, entries_of(path)))
