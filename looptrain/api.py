"""Train from Python. The command line goes through here too."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from looptrain import loop
from looptrain.autotune.memory_remedies import explaining_lack_of_memory
from looptrain.checkpoint.final import final_is_intact, write_final
from looptrain.checkpoint.signature import refuse_changes, run_signature
from looptrain.config.load import as_tables, build_config
from looptrain.config.schema import Config
from looptrain.data.prepare import prepare_data
from looptrain.export.formats import export_run, refuse_unexportable
from looptrain.model.base import find_base
from looptrain.reporting.history import read_lines
from looptrain.runtime.processes import Processes, distributed_job
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.stopping import Stopped, StopRequests
from looptrain.terminal import quoted, say
from looptrain.training.lifecycle import claimed, recorded, try_to_report
from looptrain.training.run import build_run, checkpoint_folder, sweep_trial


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
    """Internal. `train.time_limit` counts from `started`. A second Ctrl-C ends an owned process."""
    config = _for_this_trial(config)
    folder = RunFolder(Path(config.train.output_dir).expanduser())
    with distributed_job(config) as processes:
        stop = StopRequests(processes, folder.stop_file, config.train.time_limit, started, owns_process)
        try:
            with stop.listening():
                finished = _train(config, folder, processes, stop)
        except Stopped as reason:
            say(f"Stopped by {reason} while starting. Run the same command again to continue.")
            finished = False
    return TrainResult(
        status="finished" if finished else "stopped",
        output_dir=folder.path,
        final=folder.final if finished else None,
        report=folder.report,
        summary=folder.read_summary(),
        metrics=read_lines(folder.metrics),
    )


def _train(config: Config, folder: RunFolder, processes: Processes, stop: StopRequests) -> bool:
    with stop.interruptible(alone=True):
        processes.on_main(folder.refuse_foreign)
        base = find_base(config.model)
        refuse_unexportable(config, base)
        data = prepare_data(config, base.location, base.max_positions)
        summary = processes.on_main(lambda: folder.read_summary() if folder.final.exists() else {})
        if summary.get("final_files"):
            last = checkpoint_folder(config, folder) / f"step-{summary['final_step']}"
            refuse_changes(summary["learning"], run_signature(config, base, data), last)
        if summary.get("status") == "finished" and processes.on_main(lambda: final_is_intact(folder)):
            say(f"This run has already finished, and nothing was changed. Its result is in {folder.final}.")
            return True
    with claimed(config, folder, processes) as resumed:
        if resumed is None and summary:  # an export was cut short, and the checkpoints went to make room
            if processes.is_main:
                _finish(config, folder, stop)
                folder.update_summary(status="finished", error=None)
                try_to_report(folder)
            return True
        with stop.interruptible(alone=True), explaining_lack_of_memory(config, processes.device):
            run = build_run(config, folder, processes, stop, base, data, resumed)
        with recorded(run):
            loop.train(run)
            write_final(run)
            run.release_model()
            if processes.is_main:
                _finish(config, folder, stop)
            return True
    return False


def _finish(config: Config, folder: RunFolder, stop: StopRequests) -> None:
    for format in config.export.formats:
        with stop.interruptible(alone=True):
            export_run(folder, format)
    summary = folder.read_summary()
    skipped = f", of which {summary['skipped_steps']} were skipped" if summary["skipped_steps"] else ""
    say(f"Finished after {summary['step']} steps{skipped}. The result is in {folder.final}.")
    say(f"Next: open {folder.report}, or run: looptrain chat {quoted(folder.path)}")


def _for_this_trial(config: Config) -> Config:
    """Each trial of a W&B sweep has folders of its own."""
    trial = sweep_trial()
    if trial is None or Path(config.train.output_dir).name == trial:
        return config
    folders = {"train.output_dir": config.train.output_dir, "checkpoint.dir": config.checkpoint.dir}
    return build_config(
        as_tables(config), {key: str(Path(path, trial)) for key, path in folders.items() if path}
    )
