"""Protecting runs from a command's output file: who owns the output, and which files it may not replace."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from looptrain.config.fields import Target
from looptrain.config.schema import Config
from looptrain.runs.folder import RunFolder
from looptrain.runs.stored import StoredRun
from looptrain.storage.outputs import Protected
from looptrain.storage.tables import PYTHON_ROWS


def owner_of(command: str, runs: Sequence[RunFolder]) -> str:
    """A run is known by its id, since a new run may take an old one's folder."""
    stored = {run.path.resolve(): StoredRun.at(run.path) for run in runs}
    names = [str(run.summary.run_id if run and run.summary.run_id else path) for path, run in stored.items()]
    return " ".join([command, *sorted(names)])


def protected_files(path: Path, configs: Mapping[Any, Config], *inputs: str | Path | None) -> Protected:
    """The files that these runs read and keep, those of any other run around `path`, and the `inputs`."""
    read, kept = list(inputs), []
    for folder, config in configs.items():
        for _, target, name in config.pointers():
            read.append(name.rpartition(":")[0] if target is Target.CODE else name)
        kept += [*_own_files(RunFolder(folder.path)), *folder.checkpoints(config.checkpoint).glob("step-*")]
    for around in map(RunFolder, path.resolve().parents):
        if around.summary_file.read():
            kept += _own_files(around)
    return Protected(read, kept)


def _own_files(folder: RunFolder) -> list[Path]:
    """Every path that RunFolder names, so that a file which is added there is protected too."""
    named = [getattr(folder, name) for name, kind in vars(RunFolder).items() if isinstance(kind, property)]
    others = [folder.summary_file.path, folder.general_text.parent, folder.path / "checkpoints"]
    return [*(each for each in named if isinstance(each, Path)), *others, folder.path / PYTHON_ROWS]
