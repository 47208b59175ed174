"""The run folder: where each of a run's files is."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path

from looptrain.config.load import as_tables, build_config, load_config
from looptrain.config.schema import CheckpointConfig, Config
from looptrain.errors import InputError
from looptrain.runtime.summary import Summary, SummaryFile
from looptrain.storage.files import entries_of


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """The run at `path`, which may also name the run's `final/`."""
        path = Path(path)
        for folder in (cls(path), cls(path.parent)) if path.name == "final" else (cls(path),):
            if folder.summary.read():
                return folder
        raise _not_a_run(path)

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def summary(self) -> SummaryFile:
        return SummaryFile(self.path / "summary.json")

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
        """A few held-out prompts and their reference answers as token ids, for checking exports."""
        return self.path / "prompts.json"

    @property
    def memory_record(self) -> Path:
        """The micro-batch size and the other settings that were found for this hardware."""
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

    def checkpoints(self, settings: CheckpointConfig) -> Path:
        return Path(settings.dir).expanduser() if settings.dir else self.path / "checkpoints"

    def read_summary(self) -> Summary:
        """The summary of a run that is known to have started."""
        if summary := self.summary.read():
            return summary
        raise _not_a_run(self.path)

    def read_config(self) -> Config:
        """The run's config, with its relative paths made to work from the current directory."""
        tables, summary = as_tables(load_config(self.config)), self.summary.read()
        origin = (self.path / ((summary and summary.working_directory) or Path.cwd())).resolve()
        for table in (tables["model"], tables["data"], *tables["data"]["sources"]):
            for key in ("name", "chat_template") if table is tables["model"] else ("path", "eval_path"):
                if origin != Path.cwd() and table.get(key) and glob.glob(table[key], root_dir=origin):
                    table[key] = str(origin / table[key])
        return build_config(tables)

    def refuse_foreign(self) -> None:
        """Refuse to train in a folder that holds other files than a looptrain run's."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"train.output_dir: {self.path} is a file. Choose another folder.")
        entries = [entry.name for entry in entries_of(self.path, "[!.]*") if _holds_anything(entry)]
        ours = (
            self.summary.read()
            or any(self.path.glob("checkpoints/step-*/manifest.json"))
            or all(file.exists() for file in (self.preflight, self.prompts, self.memory_record))
        )
        if set(entries) - {self.stop_file.name} and not ours:
            raise InputError(
                f"train.output_dir: {self.path} holds files that are not a looptrain run's, such as "
                f"{min(entries)}. Choose a new or empty folder."
            )


def _not_a_run(path: Path) -> InputError:
    return InputError(f"{path} is not a looptrain run. Name the folder that train.output_dir named.")


def _holds_anything(path: Path) -> bool:
    return not path.is_dir() or any(map(_holds_anything, entries_of(path, "[!.]*")))
