"""A run as its folder stores it. Everything that reads a run's summary or config does it through here."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from looptrain.config.fields import Pointer, Target
from looptrain.config.load import build_config, read_tables, with_settings
from looptrain.config.schema import Config, UncheckedMethodConfig
from looptrain.data.prompting import PROMPTING_FILE, Prompting, Task
from looptrain.errors import InputError
from looptrain.runs import migrations
from looptrain.runs.folder import STATE_FILE, RunFolder
from looptrain.runs.signature import Signature
from looptrain.runs.summary import Summary
from looptrain.storage.files import read_json, sha256


@dataclass(frozen=True)
class StoredRun(RunFolder):
    """A run that has started. Each file is read once, when first needed, and comes in today's format."""

    @staticmethod
    def at(path: Path) -> "StoredRun | None":
        """The run in this folder, or None if the folder holds no run."""
        run = StoredRun(path)
        return run if run._summary else None

    @staticmethod
    def existing(path: str | os.PathLike[str]) -> "StoredRun":
        """The run at `path`, which may also name the run's `final/` or one of its checkpoints."""
        path = Path(path).expanduser()
        if is_checkpoint(path):
            return _run_of_checkpoint(path)
        if run := StoredRun.at(path) or (StoredRun.at(path.parent) if path.name == "final" else None):
            return run
        raise _not_a_run(path)

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        """The suffix of its exports' names. Only a checkpoint has one, so as not to replace the run's."""
        return ""

    @cached_property
    def _summary(self) -> Summary | None:
        return self.summary_file.read()

    @property
    def summary(self) -> Summary:
        if self._summary is None:
            raise _not_a_run(self.path)
        return self._summary

    @property
    def signature(self) -> Signature:
        """The run's signature. It is empty if the run stopped before it was set up."""
        return self.summary.signature or Signature(format=migrations.FORMAT_VERSION, settings={})

    @cached_property
    def config(self) -> Config:
        """The run's config, with its base's commit, and with paths that work from the current directory."""
        tables = migrations.config_tables(read_tables(self.config_file), None)
        config, summary = build_config(tables, origin=f"{self.config_file}: "), self._summary
        origin = (self.path / ((summary and summary.working_directory) or Path.cwd())).resolve()
        signature, changes = summary.signature if summary else None, {}
        if commit := signature and signature.base_commit(config.model.name, config.model.revision):
            changes["model.revision"] = commit
        if Path(config.data.path or "").name == self.python_rows.name and self.python_rows.exists():
            changes["data.path"] = str(self.python_rows)
        if signature and isinstance(config.method, UncheckedMethodConfig):
            config.method.remember_row_kind(signature.row_kind)
        if origin != Path.cwd():
            config = config.with_pointers(partial(_seen_from_here, origin))
        return with_settings(config, changes)

    @cached_property
    def preflight(self) -> dict[str, Any]:
        """What `inspect --json` printed for it. Empty if the file is gone."""
        return migrations.preflight(read_json(self.preflight_file)) if self.preflight_file.exists() else {}

    @cached_property
    def _stored_prompting(self) -> dict[str, Any]:
        return dict(read_json(self.final / PROMPTING_FILE))

    @property
    def prompting(self) -> Prompting:
        return Prompting(**migrations.prompting(self._stored_prompting, self.config, self.preflight))

    @cached_property
    def task(self) -> Task:
        """It is empty for a run of format 1."""
        return Task(**read_json(self.task_file)) if self.task_file.exists() else Task()

    @property
    def has_final_of_format_1(self) -> bool:
        """Whether final/ lacks the prompt's form, in prompting.json and in its chat template."""
        return "form" not in self._stored_prompting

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
        files = {self.final / name: digest for name, digest in (self.summary.final_files or {}).items()}
        return [file.name for file, digest in files.items() if not file.is_file() or sha256(file) != digest]


def load_config(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a TOML file. `overrides` maps dotted keys to values, as in `{"train.epochs": 2}`.

    A run's own config.toml continues the folder that it is in, also after that was moved or copied.
    """
    run = StoredRun.at(Path(path).parent) if Path(path) == RunFolder(Path(path).parent).config_file else None
    tables = migrations.config_tables(read_tables(path), run.summary.looptrain_format if run else None)
    config = build_config(tables, overrides, origin=f"{path}: ")
    if not (run and run.summary.signature) or "train.output_dir" in (overrides or {}):
        return config
    named = Path(config.train.output_dir)
    is_as_stored = run.signature.settings.get("train.output_dir") == config.train.output_dir
    if not is_as_stored or named.expanduser().resolve() == run.path.resolve():
        return config
    moved = {"train.output_dir": str(run.path)}
    if config.checkpoint.dir and Path(config.checkpoint.dir).is_relative_to(named):
        moved["checkpoint.dir"] = str(run.path / Path(config.checkpoint.dir).relative_to(named))
    return with_settings(config, moved | dict(overrides or {}))


def is_checkpoint(path: Path) -> bool:
    """Whether the path is named like a checkpoint, and is not a run."""
    return (
        bool(re.fullmatch(r"step-\d+", path.resolve().name))
        and not RunFolder(path).summary_file.path.exists()
    )


def checkpoint_signature(path: Path) -> Signature | None:
    """A checkpoint's signature, read without verifying its files. Loading a damaged one reports the fault."""
    try:
        return Signature.model_validate(read_json(path / STATE_FILE)["learning"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _run_of_checkpoint(path: Path) -> StoredRun:
    """The run around the checkpoint, or with `checkpoint.dir` the run that its state names."""
    around = path.parent.parent if path.parent.name not in ("", "..") else path.resolve().parent.parent
    try:
        stored = read_json(path / STATE_FILE)
        run_id, saved_for = stored["state"]["run_id"], stored["learning"]["settings"]["train.output_dir"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is not a complete checkpoint. Name another step, or the run's folder."
        ) from None
    for folder in around, path.parent, Path(saved_for).expanduser():
        if (run := StoredRun.at(folder)) and run.summary.run_id == run_id:
            return run
    raise InputError(
        f"{path} needs the folder of its run, which was {saved_for}. Run the command where training ran, or "
        "copy the checkpoint into that folder's checkpoints/."
    )


def _seen_from_here(origin: Path, pointer: Pointer) -> str:
    """Resolve a path against `origin`, if it exists there. Otherwise it may be a Hub id or a library."""
    name = pointer.value
    if pointer.target is Target.CODE:
        module = name.rpartition(":")[0]
        file = module if module.endswith(".py") else module.partition(".")[0]
        return (
            str(origin / name)
            if any(os.path.exists(origin / each) for each in (file, f"{file}.py"))
            else name
        )
    if os.path.exists(origin / name):
        return str(origin / name)
    return os.path.join(glob.escape(str(origin)), name) if glob.glob(name, root_dir=origin) else name


def _not_a_run(path: Path) -> InputError:
    return InputError(f"{path} is not a looptrain run. Name the folder that train.output_dir named.")
