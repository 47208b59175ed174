"""The run folder: where each of a run's files is."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looptrain.config import load
from looptrain.config.load import as_tables, build_config
from looptrain.config.schema import CheckpointConfig, Config
from looptrain.data.prompting import PROMPTING_FILE
from looptrain.errors import InputError
from looptrain.runs.summary import Summary, SummaryFile, recorded_commit
from looptrain.storage.files import entries_of, is_upload_marker, read_json, sha256
from looptrain.storage.tables import PYTHON_ROWS


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """The run at `path`, which may also name the run's `final/` or one of its checkpoints."""
        path = Path(path).expanduser()
        if is_checkpoint(path):
            return cls(_run_of_checkpoint(path))
        for folder in (cls(path), cls(path.parent)) if path.name == "final" else (cls(path),):
            if folder.summary.read():
                return folder
        raise _not_a_run(path)

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        """What the names of its exports end in. A checkpoint's have one, so as not to replace the run's."""
        return ""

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
    def reference(self) -> Path:
        """The reference model's log-probability of each answer."""
        return self.path / "reference.safetensors"

    @property
    def preflight(self) -> Path:
        """What `inspect --json` prints."""
        return self.path / "preflight.json"

    @property
    def prompts(self) -> Path:
        """A few held-out prompts and their reference answers as token ids, for checking exports."""
        return self.path / "prompts.json"

    @property
    def predictions(self) -> Path:
        """What the trained model predicted on those prompts, when final/ was written."""
        return self.path / "predictions.safetensors"

    def measurement(self, step: int) -> Path:
        """Each held-out row's loss and answer at an evaluation."""
        return self.path / "held-out" / f"step-{step}.json"

    @property
    def general_text(self) -> Path:
        """What the model predicted on general text at step 0, for measuring forgetting."""
        return self.path / "held-out" / "general.safetensors"

    @property
    def trained_rows(self) -> Path:
        """Hashes of the training rows, by which `eval` knows them in any file, also once the data is gone."""
        return self.path / "trained-rows.safetensors"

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

    def require_final(self) -> None:
        if not (self.final / PROMPTING_FILE).exists():
            newest = max(
                self.path.glob("checkpoints/step-*"), key=lambda p: (len(p.name), p.name), default=None
            )
            other = f", or name a checkpoint such as {newest}" if newest else ""
            raise InputError(
                f"{self.path} has no final/ yet. Run its training command to the end first{other}."
            )

    def changed_in_final(self) -> list[str]:
        """The names of the files in final/ that are gone, or not as training wrote them."""
        summary = self.summary.read()
        hashes = (summary.final_files if summary else None) or {}
        # The summary of a run that an earlier release made on SageMaker can list upload markers.
        files = {self.final / name: digest for name, digest in hashes.items() if not is_upload_marker(name)}
        return [file.name for file, digest in files.items() if not file.is_file() or sha256(file) != digest]

    def read_summary(self) -> Summary:
        """The summary of a run that is known to have started."""
        if summary := self.summary.read():
            return summary
        raise _not_a_run(self.path)

    def read_config(self) -> Config:
        """The run's config, with its relative paths made to work from the current directory."""
        tables, summary = as_tables(load.load_config(self.config)), self.summary.read()
        model = tables["model"]
        if summary and (commit := recorded_commit(summary.learning, model["name"], model.get("revision"))):
            model["revision"] = commit
        origin = (self.path / ((summary and summary.working_directory) or Path.cwd())).resolve()
        for table in (
            (tables["model"], tables["data"], *tables["data"]["sources"]) if origin != Path.cwd() else ()
        ):
            for key in ("name", "chat_template") if table is tables["model"] else ("path", "eval_path"):
                if table.get(key):
                    table[key] = _seen_from_here(table[key], origin)
            if table.get("transform"):
                table["transform"] = _function_from_here(table["transform"], origin)
        for name, key in (("lora", "adapter"), ("train", "init_from"), ("method", "teacher")) * (
            origin != Path.cwd()
        ):
            if tables.get(name, {}).get(key):
                tables[name][key] = _seen_from_here(tables[name][key], origin)
        if rewards := tables.get("method", {}).get("rewards"):
            rewards[:] = [_function_from_here(name, origin) if ":" in name else name for name in rewards]
        settings = tables["eval"]
        settings["scores"] = [
            _function_from_here(name, origin) if ":" in name else name for name in settings["scores"]
        ]
        if isinstance(settings["forgetting"], str):
            settings["forgetting"] = _seen_from_here(settings["forgetting"], origin)
        if Path(tables["data"].get("path", "")).name == PYTHON_ROWS and (self.path / PYTHON_ROWS).exists():
            tables["data"]["path"] = str(self.path / PYTHON_ROWS)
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


def load_config(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a TOML file. `overrides` maps dotted keys to values, as in `{"train.epochs": 2}`.

    A run's own config.toml continues the folder that it is in, also after that was moved or copied.
    """
    config, folder = load.load_config(path, overrides), RunFolder(Path(path).parent)
    summary = folder.summary.read() if Path(path) == folder.config else None
    if summary and summary.looptrain_format == 1:  # it stored true as the default, and not as a wish
        overrides = {"log.data_text": False} | dict(overrides or {})
        config = load.load_config(path, overrides)
    stored, named = summary.learning.get("settings", {}) if summary else {}, Path(config.train.output_dir)
    is_as_stored = stored.get("train.output_dir") == config.train.output_dir
    if (
        not is_as_stored
        or "train.output_dir" in (overrides or {})
        or named.expanduser().resolve() == folder.path.resolve()
    ):
        return config
    moved = {"train.output_dir": str(folder.path)}
    if config.checkpoint.dir and Path(config.checkpoint.dir).is_relative_to(named):
        moved["checkpoint.dir"] = str(folder.path / Path(config.checkpoint.dir).relative_to(named))
    return load.load_config(path, moved | dict(overrides or {}))


def is_checkpoint(path: Path) -> bool:
    """Whether the path is meant as one. A run's own folder may be named like that too."""
    return bool(re.fullmatch(r"step-\d+", path.resolve().name)) and not RunFolder(path).summary.path.exists()


def _run_of_checkpoint(path: Path) -> Path:
    """The folder around it, or else the one that it was saved for, as with `checkpoint.dir`."""
    around = path.parent.parent if path.parent.name not in ("", "..") else path.resolve().parent.parent
    try:
        stored = read_json(path / "state.json")
        run_id, saved_for = stored["state"]["run_id"], stored["learning"]["settings"]["train.output_dir"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is not a complete checkpoint. Name another step, or the run's folder."
        ) from None
    for folder in around, path.parent, Path(saved_for).expanduser():
        if (summary := RunFolder(folder).summary.read()) and summary.run_id == run_id:
            return folder
    raise InputError(
        f"{path} needs the folder of its run, which was {saved_for}. Run the command where training ran, or "
        "copy the checkpoint into that folder's checkpoints/."
    )


def _seen_from_here(name: str, origin: Path) -> str:
    """A path or a glob that starts from `origin`, if anything is there. Else it may be a name on the Hub."""
    if os.path.exists(origin / name):
        return str(origin / name)
    return os.path.join(glob.escape(str(origin)), name) if glob.glob(name, root_dir=origin) else name


def _function_from_here(name: str, origin: Path) -> str:
    """A `file.py:function` or `module:function` after `origin`, if its file is there."""
    module = name.rpartition(":")[0]
    file = module if module.endswith(".py") else module.partition(".")[0]
    return str(origin / name) if any(os.path.exists(origin / each) for each in (file, f"{file}.py")) else name


def _not_a_run(path: Path) -> InputError:
    return InputError(f"{path} is not a looptrain run. Name the folder that train.output_dir named.")


def _holds_anything(path: Path) -> bool:
    return not path.is_dir() or any(map(_holds_anything, entries_of(path, "[!.]*")))
