"""What an output must know of runs: whose it is, and which files it must leave alone."""

from collections.abc import Sequence
from pathlib import Path

from looptrain.config.schema import Config
from looptrain.runs.folder import RunFolder
from looptrain.storage.outputs import Protected
from looptrain.storage.tables import PYTHON_ROWS


def owner_of(command: str, folders: Sequence[RunFolder]) -> str:
    """A run is known by its id, since a new run may take an old one's folder."""
    summaries = {folder.path.resolve(): folder.summary.read() for folder in folders}
    names = [summary.run_id if summary and summary.run_id else path for path, summary in summaries.items()]
    return " ".join([command, *sorted(map(str, names))])


def protected_files(path: Path, configs: dict[RunFolder, Config], *inputs: str | Path | None) -> Protected:
    """The files that these runs read and keep, those of any other run around `path`, and the `inputs`."""
    read, kept = list(inputs), []
    for folder, config in configs.items():
        sources, general = config.data.all_sources(), config.eval.forgetting
        functions = [*(each.transform or "" for each in sources), *config.eval.scores]
        read += [name.rpartition(":")[0] for name in (*functions, *(config.method.rewards or ()))]
        read += [*(each.path for each in sources), config.data.eval_path, config.starting_point]
        read += [config.model.name, config.model.chat_template, config.method.teacher]
        read.append(general if isinstance(general, str) else None)
        kept += [*_own_files(RunFolder(folder.path)), *folder.checkpoints(config.checkpoint).glob("step-*")]
    for around in map(RunFolder, path.resolve().parents):
        if around.summary.read():
            kept += _own_files(around)
    return Protected(read, kept)


def _own_files(folder: RunFolder) -> list[Path]:
    """Every path that RunFolder names, so that a file which is added there is protected too."""
    named = [getattr(folder, name) for name, kind in vars(RunFolder).items() if isinstance(kind, property)]
    others = [folder.summary.path, folder.general_text.parent, folder.path / "checkpoints"]
    return [*(each for each in named if isinstance(each, Path)), *others, folder.path / PYTHON_ROWS]
