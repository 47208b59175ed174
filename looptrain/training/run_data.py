"""Preparing the data of a run that may have begun before."""

from contextlib import suppress
from pathlib import Path

from looptrain.checkpoint.load import STATE_FILE, checkpoint_path, saved_steps
from looptrain.checkpoint.signature import COMMITS, Signature, how_to_go_on, other_reader
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import read_json


def run_data(config: Config, base: Base, folder: RunFolder, processes: Processes) -> PreparedData:
    """The data, with each Hub data set at the commit that the run began with. A collective."""
    signature, checkpoint = processes.on_main(lambda: _begun(folder, folder.checkpoints(config.checkpoint)))
    try:
        return prepare_data(config, base.location, base.max_positions, commits=signature.get(COMMITS))
    except InputError as error:
        if not (checkpoint and (cause := other_reader(signature))):
            raise
        remedy = how_to_go_on(checkpoint, bool(config.checkpoint.dir))
        raise InputError(
            f"{error}\n{cause.strip()} Nothing was deleted. If you change the data, {remedy}"
        ) from None


def _begun(folder: RunFolder, checkpoints: Path) -> tuple[Signature, Path | None]:
    """The signature of the run so far and its newest checkpoint, which is verified only when it is loaded."""
    for step in reversed(saved_steps(checkpoints)):
        path = checkpoint_path(checkpoints, step)
        with suppress(OSError, ValueError, KeyError, TypeError):
            return dict(read_json(path / STATE_FILE)["learning"]), path
    summary = folder.summary.read()
    return summary.learning if summary else {}, None
