"""Taking a run folder for this job: locking it, cleaning up after a kill, and finding where to resume."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from looptrain.checkpoint.final import set_damaged_final_aside
from looptrain.checkpoint.load import Checkpoint, newest_intact
from looptrain.config.schema import CheckpointConfig
from looptrain.errors import InputError
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import clean_up_after_kill, entries_of
from looptrain.storage.locks import locked_folder
from looptrain.terminal import say


@contextmanager
def claimed(
    folder: RunFolder, settings: CheckpointConfig, processes: Processes
) -> Iterator[Checkpoint | None]:
    """Keep other runs out of the run's folders, and yield the checkpoint to continue from. A collective."""
    checkpoints = folder.checkpoints(settings)
    with ExitStack() as locks:

        def lock() -> None:
            locks.enter_context(locked_folder(folder.path))
            if settings.dir and checkpoints.resolve() != folder.path.resolve():
                _refuse_vanished(folder, settings)
                locks.enter_context(locked_folder(checkpoints))
            clean_up_after_kill(folder.path)

        def check(newest: Checkpoint | None) -> None:
            starts_over = newest is None and folder.config.exists()
            if starts_over:
                _refuse_to_leave_behind(folder.checkpoints(folder.read_config().checkpoint), checkpoints)
            if set_damaged_final_aside(folder, has_checkpoint=newest is not None):
                folder.summary.forget_final()
            if starts_over and not folder.final.exists():
                say(f"{checkpoints} has no checkpoint, so the run starts from its beginning.")

        processes.on_main(lock)
        newest = newest_intact(checkpoints, processes)
        processes.on_main(lambda: check(newest))
        yield newest


def _refuse_vanished(folder: RunFolder, settings: CheckpointConfig) -> None:
    """Refuse a `checkpoint.dir` that an earlier start made and that is gone: it may not be mounted yet."""
    checkpoints = folder.checkpoints(settings)
    if checkpoints.exists() or folder.final.exists() or not folder.config.exists():
        return
    if folder.read_config().checkpoint.dir == settings.dir:
        raise InputError(
            f"checkpoint.dir: {checkpoints} is gone. Mount it or put it back. To start this run from its "
            "beginning, make it an empty folder."
        )


def _refuse_to_leave_behind(earlier: Path, now: Path) -> None:
    if entries_of(earlier, "step-*"):
        raise InputError(
            f"checkpoint.dir has changed: move the checkpoints from {earlier} to {now}, or set it back."
        )
