"""The run folder: its paths, its lock, and writes that are whole or absent."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looptrain.config.load import as_tables, build_config, load_config
from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.storage.files import (
    entries_of,
    read_json,
    write_json,
)

FORMAT_VERSION = 1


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
    def memory_record(self) -> Path:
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
            or all(file.exists() for file in (self.preflight, self.prompts, self.memory_record))
        )
        if set(entries) - {self.stop_file.name} and not ours:
            raise InputError(
                f"train.output_dir: {self.path} holds files that are not a looptrain run's, such as "
                f"{min(entries)}. Choose a new or empty folder."
            )

    def update_summary(self, **fields: Any) -> None:
        write_json(self.summary, self.read_summary() | {"looptrain_format": FORMAT_VERSION} | fields)


def _holds_anything(path: Path) -> bool:
    return not path.is_dir() or any(map(_holds_anything, entries_of(path, "[!.]*")))


def refuse_newer(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} was written by a newer looptrain (format {version}; this one reads up to "
            f"{FORMAT_VERSION}). Upgrade looptrain."
        )
