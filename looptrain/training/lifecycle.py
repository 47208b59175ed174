"""A run's life cycle: locking its folder, saving after a stop or a failure, and writing the result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from looptrain.config.schema import CheckpointConfig
from looptrain.data.example import PlacedImages, without_targets
from looptrain.errors import InputError, LooptrainError, cause_of
from looptrain.evaluation.answers import questions_for_export_checks
from looptrain.model.architecture import is_multimodal
from looptrain.model.base import Base
from looptrain.model.policy import Policy
from looptrain.reporting.report import write_report
from looptrain.reporting.reporter import Reporter
from looptrain.runs.base_identity import changes_since
from looptrain.runs.card import write_card
from looptrain.runs.checkpoints.load import Checkpoint, checkpoint_path, newest_intact, shard_files_in
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runs.final import load_best_weights, set_damaged_final_aside, write_final
from looptrain.runs.folder import RunFolder
from looptrain.runs.predictions import predict_cases, write_predictions
from looptrain.runs.stored import StoredRun
from looptrain.runs.summary import Status
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.processes import Processes
from looptrain.runtime.stopping import Stopped
from looptrain.storage.files import clean_up_after_kill, entries_of
from looptrain.storage.locks import locked_folder
from looptrain.terminal import say, warn
from looptrain.training.conclusion import final_step, record_verdict
from looptrain.training.run import Run


@contextmanager
def claimed(
    folder: RunFolder, settings: CheckpointConfig, processes: Processes
) -> Iterator[Checkpoint | None]:
    """Lock the run's folders, and yield the checkpoint to continue from. Call it on every rank."""
    checkpoints = folder.checkpoints(settings)
    with ExitStack() as locks:

        def lock() -> None:
            locks.enter_context(locked_folder(folder.path))
            if settings.dir and checkpoints.resolve() != folder.path.resolve():
                _refuse_vanished(folder, settings)
                locks.enter_context(locked_folder(checkpoints))
            clean_up_after_kill(folder.path)

        def check(newest: Checkpoint | None) -> None:
            starts_over = newest is None and folder.config_file.exists()
            if starts_over:
                _refuse_to_leave_behind(
                    folder.checkpoints(StoredRun(folder.path).config.checkpoint), checkpoints
                )
            set_damaged_final_aside(folder, has_checkpoint=newest is not None)
            if starts_over and not folder.final.exists():
                say(f"{checkpoints} has no checkpoint, so the run starts from its beginning.")

        processes.on_main(lock)
        newest = newest_intact(checkpoints, processes)
        processes.on_main(lambda: check(newest))
        yield newest


def _refuse_vanished(folder: RunFolder, settings: CheckpointConfig) -> None:
    """Refuse a `checkpoint.dir` that an earlier start made and that is gone: it may not be mounted yet."""
    checkpoints = folder.checkpoints(settings)
    if checkpoints.exists() or folder.final.exists() or not folder.config_file.exists():
        return
    if StoredRun(folder.path).config.checkpoint.dir == settings.dir:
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
def recording_status(
    folder: RunFolder,
    checkpoints: Path,
    total_steps: int,
    state: TrainingState,
    reporter: Reporter,
    processes: Processes,
) -> Iterator[None]:
    """However the work inside ends, tell summary.json, the trackers and the report. Swallows `Stopped`."""

    def record(status: Status) -> Status:
        if processes.is_main:
            folder.summary_file.record_status(status, state.progress())
        return status

    outcome: Status = "failed"
    all_ranks_stopped = False
    try:
        try:
            record("running")
            yield
            outcome = record("finished")
        except Stopped as stop:
            outcome, all_ranks_stopped = record("stopped"), stop.on_every_rank
            folder.stop_file.unlink(missing_ok=True)  # on all ranks, since each machine may have one
            say(
                f"Stopped by {stop} at step {state.step} of {total_steps}, and saved in "
                f"{checkpoint_path(checkpoints, state.step)}. Run the same command again to continue."
            )
    except Exception as error:
        _record_failure(folder, state, processes, error)
        raise
    finally:
        reporter.close(outcome)
        if processes.is_main:
            try_to_write_report(folder)
    if all_ranks_stopped:
        processes.barrier()  # once one rank exits, the launcher kills the others


@contextmanager
def saving_on_interruption(run: Run, folder: RunFolder) -> Iterator[None]:
    """Save the last completed step if the work inside is stopped or fails."""
    try:
        try:
            yield
        except Stopped:
            run.save()
            raise
        except LooptrainError as error:  # such as a reward's; sharded weights can be saved only together
            if error.on_every_rank and run.processes.is_sharded and run.state.step:
                run.save()
            raise
    except Exception as error:
        if _may_write(folder, run.state, run.processes):
            _save_after_failure(run, error)
        raise


def save_result(run: Run, folder: RunFolder, base: Base) -> None:
    """Write final/ from the last or the best step, and record the verdict. Call it on every rank."""
    config, state, model, processes = run.config, run.state, run.policy.model, run.processes
    processes.barrier()  # rank 0 may still be flushing the last checkpoint
    wanted = processes.on_main(lambda: final_step(run, folder))
    step = load_best_weights(model, wanted, state.step, run.checkpoints.folder, processes)
    if config.lora is None:
        processes.on_main(lambda: _refuse_changed_base(folder, base, config.model.name))
    _record_predictions(run, folder)
    record_verdict(run, folder, step)

    def add_card(draft: Path) -> None:
        stored = StoredRun(folder.path)
        summary = stored.summary.model_copy(update={**state.progress(), "final_step": step})
        write_card(draft, config, summary, stored.preflight, is_multimodal(base.config))

    if processes.is_main:
        shards = shard_files_in(run.checkpoints.path(step)) if processes.is_sharded else None
        hashes = write_final(
            folder.final, model, base, config.model, run.data, run.evaluator.task, add_card, shards
        )
        folder.summary_file.record_status("running", state.progress())
        folder.summary_file.record_final(step, hashes)


def try_to_write_report(folder: RunFolder) -> None:
    try:
        write_report([StoredRun(folder.path)], folder.report)
    except OSError as error:
        warn(f"{folder.report} could not be written: {error.strerror}")


def _refuse_changed_base(folder: RunFolder, base: Base, name: str) -> None:
    """Refuse a base that changed in training: a full fine-tune's final/ copies from the base's files."""
    try:
        changes = changes_since(StoredRun(folder.path).signature, base)
    except (OSError, ValueError):
        changes = ["its files are gone"]
    if changes:
        raise InputError(
            f"model.name: {name} has changed during training: {'; '.join(changes)}. The last step is saved. "
            "Put the original back, and run the same command again."
        )


def _record_predictions(run: Run, folder: RunFolder) -> None:
    """Store what the weights that become final/ predict, for checking exports. Call it on every rank."""
    processes = run.processes
    rows = list(map(vars, questions_for_export_checks(run.data)))
    if not processes.is_main and not processes.is_sharded:
        return
    try:
        cases = run.policy.eval().call_model(
            lambda model: predict_cases(model, rows, partial(_showing, run.policy))
        )
    except Exception as error:
        # The model's own attention can need more memory than the tree's. No fault here may cost the result.
        run.policy.recover_from_exception()
        folder.predictions.unlink(missing_ok=True)
        cause = "out of memory" if is_out_of_memory(error) else cause_of(error)
        warn(f"{cause}: the model's predictions are not stored, so exports are compared with final/.")
        return
    if processes.is_main:
        write_predictions(folder.predictions, cases)


@contextmanager
def _showing(policy: Policy, input_ids: list[int], images: PlacedImages) -> Iterator[dict[str, Any]]:
    """Show a row's images as training did."""
    row = without_targets(input_ids, images)
    with policy.showing([row], [np.arange(len(row))], (1, len(row))) as shown:
        yield shown.inputs


def _save_after_failure(run: Run, error: Exception) -> None:
    """Save without a collective, which other ranks might never join. A second failure is only a warning."""
    try:
        run.checkpoints.wait_until_durable()
        if run.state.step and not run.is_mid_update and not run.processes.is_sharded:
            run.policy.zero_grad()
            if run.processes.is_main:
                run.save()
            else:
                run.checkpoints.save_in_place_of_main(run.state, run.policy.model, run.optimizers)
            say(f"Step {run.state.step} is saved. The same command continues from there.")
    except Exception as second:
        if str(second) != str(error):
            warn(f"step {run.state.step} could not be saved: {second}")


def _record_failure(folder: RunFolder, state: TrainingState, processes: Processes, error: Exception) -> None:
    try:
        if _may_write(folder, state, processes):
            folder.summary_file.record_status("failed", state.progress(), type(error).__name__)
    except OSError as second:
        warn(f"{folder.summary_file.path} could not be written: {second.strerror}")


def _may_write(folder: RunFolder, state: TrainingState, processes: Processes) -> bool:
    """Whether this rank may write to the folder after a failure.

    Only rank 0 holds the lock. Another rank may write only if it sees this very run still going there.
    """
    if processes.is_main:
        return True
    summary = folder.summary_file.read()
    return summary is not None and (summary.run_id, summary.status) == (state.run_id, "running")
