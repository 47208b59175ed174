"""A run's beginning and end: claiming its folder, and leaving it in order however the loop ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from looptrain.checkpoint.final import set_damaged_final_aside
from looptrain.checkpoint.load import Checkpoint, newest_intact
from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.reporting.report import write_report
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.stopping import Stopped
from looptrain.storage.files import clean_up_after_kill, entries_of
from looptrain.storage.locks import locked_folder
from looptrain.terminal import say, warn
from looptrain.training.run import Run, checkpoint_folder


@contextmanager
def claimed(config: Config, folder: RunFolder, processes: Processes) -> Iterator[Checkpoint | None]:
    """Hold the run's folders, and yield the checkpoint to continue from."""
    checkpoints = checkpoint_folder(config, folder)
    with ExitStack() as locks:

        def claim() -> None:
            locks.enter_context(locked_folder(folder.path))
            if config.checkpoint.dir and checkpoints.resolve() != folder.path.resolve():
                _refuse_absent(checkpoints, config, folder)
                locks.enter_context(locked_folder(checkpoints))
            clean_up_after_kill(folder.path)

        def prepare(newest: Checkpoint | None) -> None:
            if newest is None and folder.config.exists():
                _refuse_to_leave_behind(checkpoint_folder(folder.read_config(), folder), checkpoints)
            set_damaged_final_aside(folder, has_checkpoint=newest is not None)
            if newest is None and folder.config.exists() and not folder.final.exists():
                say(f"{checkpoints} has no checkpoint, so the run starts from its beginning.")

        processes.on_main(claim)
        resumed = newest_intact(checkpoints, processes, sharded=config.train.sharding == "fsdp")
        processes.on_main(lambda: prepare(resumed))
        yield resumed


def _refuse_absent(checkpoints: Path, config: Config, folder: RunFolder) -> None:
    """The first start made this folder, so its volume may only be late."""
    if checkpoints.exists() or folder.final.exists() or not folder.config.exists():
        return
    if folder.read_config().checkpoint.dir == config.checkpoint.dir:
        raise InputError(
            f"checkpoint.dir: {checkpoints} is gone. Mount it or put it back. To start this run from its "
            "beginning, make it an empty folder."
        )


def _refuse_to_leave_behind(earlier: Path, now: Path) -> None:
    if entries_of(earlier, "step-*"):
        raise InputError(
            f"checkpoint.dir has changed: move the checkpoints from {earlier} to {now}, or set it back."
        )


@contextmanager
def recorded(run: Run) -> Iterator[None]:
    """Whatever happens inside, the folder and the trackers say so afterwards."""
    status = "failed"
    try:
        try:
            run.summarize("running")
            yield
            run.summarize("finished")
            status = "finished"
        except Stopped as reason:
            _save_before_stopping(run, reason)
            status = "stopped"
    except Exception as error:
        _save_after_failure(run, error)
        raise
    finally:
        run.reporter.close(status)
        if run.processes.is_main:
            try_to_report(run.folder)
    if status == "stopped" and not run.updating:
        run.processes.barrier()  # or the first rank to exit would make the launcher end the others


def _save_before_stopping(run: Run, reason: Stopped) -> None:
    if not run.updating:
        run.save()
    run.summarize("stopped")
    run.folder.stop_file.unlink(missing_ok=True)  # by every rank, since each machine may have its own
    say(
        f"Stopped by {reason} at step {run.state.step} of {run.plan.total_steps}, and saved in "
        f"{run.checkpoints.path(run.state.step)}. Run the same command again to continue."
    )


def _save_after_failure(run: Run, error: Exception) -> None:
    """No collective is safe now, and no second failure may hide the first."""
    if not run.processes.is_main and not _may_stand_in(run):
        return
    try:
        run.checkpoints.wait_until_durable()
        if run.state.step and not run.updating and not run.checkpoints.sharded:
            run.policy.zero_grad()
            if run.processes.is_main:
                run.save()
            else:
                run.checkpoints.save_in_place_of_main(run.state, run.policy.model, run.optimizers)
            say(f"Step {run.state.step} is saved. The same command continues from there.")
    except Exception as second:
        if str(second) != str(error):
            warn(f"step {run.state.step} could not be saved: {second}")
    try:
        run.folder.update_summary(status="failed", **run.state.outline(), error=type(error).__name__)
    except OSError as second:
        warn(f"{run.folder.summary} could not be written: {second.strerror}")


def _may_stand_in(run: Run) -> bool:
    """Only rank 0 holds the lock, so by now the folder may be closed or another run's, or not be shared."""
    summary = run.folder.read_summary()
    return summary.get("run_id") == run.state.run_id and summary.get("status") == "running"


def try_to_report(folder: RunFolder) -> None:
    try:
        write_report([folder], folder.report)
    except OSError as error:
        warn(f"{folder.report} could not be written: {error.strerror}")
