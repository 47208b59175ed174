"""A run from start to end: prepare the data, train, write the result, export. The CLI calls this too."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from looptrain import loop
from looptrain.autotune.memory_remedies import explaining_lack_of_memory
from looptrain.checkpoint.final import final_is_intact
from looptrain.checkpoint.load import checkpoint_path
from looptrain.checkpoint.signature import refuse_changes, run_signature
from looptrain.config.load import as_tables, build_config
from looptrain.config.schema import Config, ExportConfig
from looptrain.data.prepare import prepare_data
from looptrain.export.formats import export_run, refuse_unexportable
from looptrain.model.base import find_base
from looptrain.reporting.history import read_lines
from looptrain.runtime.memory import reclaim_memory
from looptrain.runtime.processes import Processes, distributed_job
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.stopping import Stopped, StopRequests
from looptrain.terminal import quoted, say
from looptrain.training.claim import claimed
from looptrain.training.lifecycle import (
    recording_status,
    save_result,
    saving_on_interruption,
    try_to_write_report,
)
from looptrain.training.start import start_run, sweep_trial


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands after `train`."""

    status: Literal["finished", "stopped"]
    output_dir: Path
    final: Path | None  # the adapter or model, once the run has finished
    report: Path
    summary: dict[str, Any]  # summary.json
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


def train(config: Config) -> TrainResult:
    """Train, or continue, the run that `config` describes. Raises InputError where the input is at fault."""
    return train_since(config, time.time(), owns_process=False)


def train_since(config: Config, started: float, owns_process: bool) -> TrainResult:
    """Internal. `train.time_limit` counts from `started`. With `owns_process`, a second Ctrl-C exits."""
    config = _for_this_trial(config)
    folder = RunFolder(Path(config.train.output_dir).expanduser())
    with distributed_job(config.train, config.model.attention) as processes:
        stop = StopRequests(processes, folder.stop_file, config.train.time_limit, started, owns_process)
        try:
            with stop.handling_signals():
                finished = _train(config, folder, processes, stop)
        except Stopped as reason:
            say(f"Stopped by {reason} while starting. Run the same command again to continue.")
            finished = False
    summary = folder.summary.read()
    return TrainResult(
        status="finished" if finished else "stopped",
        output_dir=folder.path,
        final=folder.final if finished else None,
        report=folder.report,
        summary=summary.as_dict() if summary else {},
        metrics=read_lines(folder.metrics),
    )


def _train(config: Config, folder: RunFolder, processes: Processes, stop: StopRequests) -> bool:
    """Returns whether the run has finished."""
    checkpoints = folder.checkpoints(config.checkpoint)
    with stop.interruptible(alone=True):
        processes.on_main(folder.refuse_foreign)
        base = find_base(config.model)
        refuse_unexportable(config, base)
        data = prepare_data(config, base.location, base.max_positions)
        trained = processes.on_main(lambda: folder.summary.read() if folder.final.exists() else None)
        if trained and trained.final_files:
            signature = run_signature(config, base, data)
            refuse_changes(trained.learning, signature, checkpoint_path(checkpoints, trained.final_step))
        if trained and trained.status == "finished" and processes.on_main(lambda: final_is_intact(folder)):
            say(f"This run has already finished, and nothing was changed. Its result is in {folder.final}.")
            return True

    with claimed(folder, config.checkpoint, processes) as checkpoint:
        if (
            trained and not checkpoint
        ):  # only an export failed, and the user has deleted the checkpoints since
            if processes.is_main:
                _export(config.export, folder, stop)
                folder.summary.record_status("finished", None)
                try_to_write_report(folder)
            return True
        with (
            stop.interruptible(alone=True),
            explaining_lack_of_memory(config.model, config.train, processes.device),
        ):
            run = start_run(config, folder, processes, stop, base, data, checkpoint)
        with recording_status(folder, checkpoints, run.plan.total_steps, run.state, run.reporter, processes):
            with saving_on_interruption(run, folder):
                loop.train(run)
            save_result(run, folder)
            # An export loads the result from the disk, so the trained model's memory is freed first.
            del run
            processes.accelerator.free_memory()
            reclaim_memory(processes.device)
            if processes.is_main:
                _export(config.export, folder, stop)
            return True
    return False


def _export(settings: ExportConfig, folder: RunFolder, stop: StopRequests) -> None:
    """Make the exports that the config asks for, and print the closing lines."""
    for format in settings.formats:
        with stop.interruptible(alone=True):
            export_run(folder, format)
    summary = folder.read_summary()
    skipped = f", of which {summary.skipped_steps} were skipped" if summary.skipped_steps else ""
    say(f"Finished after {summary.step} steps{skipped}. The result is in {folder.final}.")
    say(f"Next: open {folder.report}, or run: looptrain chat {quoted(folder.path)}")


def _for_this_trial(config: Config) -> Config:
    """Give each trial of a W&B sweep its own folders."""
    trial = sweep_trial()
    if trial is None or Path(config.train.output_dir).name == trial:
        return config
    folders = {"train.output_dir": config.train.output_dir, "checkpoint.dir": config.checkpoint.dir}
    return build_config(
        as_tables(config), {key: str(Path(path, trial)) for key, path in folders.items() if path}
    )
