"""Which run owns a command's output file, and which files that output must never replace."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from looptrain.config.fields import Target
from looptrain.config.schema import Config
from looptrain.runs.folder import RunFolder
from looptrain.storage.outputs import Protected


def owner_of(command: str, runs: Sequence[RunFolder]) -> str:
    """The owner that is recorded for an output. It uses the run's id, since a folder may be reused."""
    summaries = {run.path.resolve(): run.summary_file.read() for run in runs}
    names = [str(each.run_id if each and each.run_id else path) for path, each in summaries.items()]
    return " ".join([command, *sorted(names)])


def protected_files(path: Path, configs: Mapping[Any, Config], *inputs: str | Path | None) -> Protected:
    """The files that these runs read and keep, those of any other run around `path`, and the `inputs`."""
    read, kept = list(inputs), []
    for folder, config in configs.items():
        for _, target, name in config.pointers():
            read.append(name.rpartition(":")[0] if target is Target.CODE else name)
        kept += [*folder.own_paths(), *folder.checkpoints(config.checkpoint).glob("step-*")]
    for around in map(RunFolder, path.resolve().parents):
        if around.summary_file.read():
            kept += around.own_paths()
    return Protected(read, kept)
