"""A run from start to end: prepare the data, train, write the result, export. The CLI calls this too."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from looptrain import loop
from looptrain.config.load import with_settings
from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.export.formats import export_run, formats_to_make, refuse_unexportable
from looptrain.model.stored.write import fetch_processor
from looptrain.reporting.report import result_html
from looptrain.runs.checkpoints.load import checkpoint_path
from looptrain.runs.final import final_is_intact
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import read_lines
from looptrain.runs.stored import StoredRun
from looptrain.runs.trusted_code import trust
from looptrain.runtime.memory import reclaim_memory
from looptrain.runtime.processes import Processes, distributed_job
from looptrain.runtime.stopping import Stopped, StopRequests
from looptrain.storage.locks import locked_folder
from looptrain.terminal import is_main_process, say
from looptrain.training.conclusion import refuse_to_lengthen, say_conclusion, say_how_to_train_on
from looptrain.training.lifecycle import (
    claimed,
    recording_status,
    save_result,
    saving_on_interruption,
    try_to_write_report,
)
from looptrain.training.resolve import resolve
from looptrain.training.resume_checks import refuse_changes, run_signature
from looptrain.training.start import start_run, sweep_trial
from looptrain.training.tuning.advice import explaining_lack_of_memory


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands after `train`."""

    status: Literal["finished", "stopped"]
    output_dir: Path
    final: Path | None  # the adapter or model, once the run has finished
    report: Path
    summary: dict[str, Any] = field(repr=False)  # summary.json
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl

    def _repr_html_(self) -> str:
        return result_html(self.status, self.output_dir, self.summary)


def train(config: Config) -> TrainResult:
    """Train, or continue, the run that `config` describes. Raises InputError where the input is at fault."""
    return train_since(config, time.time(), owns_process=False)


def train_since(config: Config, started: float, owns_process: bool) -> TrainResult:
    """Like `train`, but `time_limit` counts from `started`. With `owns_process`, a second Ctrl-C exits."""
    config = _for_this_trial(config)
    folder = RunFolder(Path(config.train.output_dir).expanduser())
    with distributed_job(config.train, config.model.attention) as processes:
        stop = StopRequests(processes, folder.stop_file, config.train.time_limit, started, owns_process)
        try:
            with stop.handling_signals():
                # After an overflow in mid-run, the second call resumes from the last step.
                finished = processes.with_fp32_fallback(lambda: _train(config, folder, processes, stop))
        except Stopped as reason:
            if reason.on_every_rank:
                folder.stop_file.unlink(missing_ok=True)
            say(f"Stopped by {reason} while starting. Run the same command again to continue.")
            finished = False
    stored = StoredRun.at(folder.path)
    if (
        finished
        and is_main_process()
        and stored
        and formats_to_make(config, stored)
        and _is_held_back(config, stored)
    ):
        raise InputError(  # raised this late so that the run still counts as finished
            f"The model got worse, so export.formats was not made. {folder.final} is kept. To export it "
            "anyway, run this command again with --export.allow_worse true."
        )
    return TrainResult(
        status="finished" if finished else "stopped",
        output_dir=folder.path,
        final=folder.final if finished else None,
        report=folder.report,
        summary=stored.summary.as_dict() if stored else {},
        metrics=read_lines(folder.metrics),
    )


def _train(config: Config, folder: RunFolder, processes: Processes, stop: StopRequests) -> bool:
    """Train or resume the run, and return whether it has finished."""
    checkpoints = folder.checkpoints(config.checkpoint)
    with stop.interruptible(alone=True):
        processes.on_main(folder.refuse_foreign)
        resolved = resolve(config, processes.on_main)
        config, base = resolved.config, resolved.base
        if config.lora is None or config.export.formats:
            fetch_processor(base)  # download it now, since the network may be gone when training ends
        data = resolved.read_data()
        processes.on_main(lambda: refuse_unexportable(config, base, data.prompting.image_settings))
        if data.processor:
            fetch_processor(base)
        trained = processes.on_main(lambda: StoredRun.at(folder.path) if folder.final.exists() else None)
        if trained and trained.summary.final_files:
            processes.on_main(lambda: refuse_to_lengthen(config, trained))
            last = checkpoint_path(checkpoints, trained.summary.final_step)
            refuse_changes(trained.signature, run_signature(config, base, data), last)
        if (
            trained
            and trained.summary.status == "finished"
            and processes.on_main(lambda: final_is_intact(trained))
        ):
            say(f"This run has already finished. Its result is in {folder.final}.")
            if processes.is_main and formats_to_make(config, folder):
                with locked_folder(folder.path):
                    _export(config, folder, stop)
            elif processes.is_main:
                say_how_to_train_on(config, trained)
            return True

    with claimed(folder, config.checkpoint, processes) as checkpoint:
        if trained and not checkpoint:  # only an export failed, and the checkpoints were deleted since
            if processes.is_main:
                _export(config, folder, stop)
                folder.summary_file.record_status("finished", None)
                try_to_write_report(folder)
            return True
        with (
            stop.interruptible(alone=True),
            explaining_lack_of_memory(config, base, processes),
        ):
            run = start_run(resolved, data, folder, checkpoint, processes, stop)
        if processes.is_main:
            trust(StoredRun(folder.path))  # its config.toml has just been written from this user's own config
        with recording_status(folder, checkpoints, run.plan.total_steps, run.state, run.reporter, processes):
            with explaining_lack_of_memory(config, base, processes), saving_on_interruption(run, folder):
                loop.train(run)
            save_result(run, folder, base)
            # An export loads the result from the disk, so the trained model's memory is freed first.
            del run, resolved  # the method holds the policy, and any teacher
            processes.accelerator.free_memory()
            reclaim_memory(processes.device)
            if processes.is_main:
                if config.model.trust_remote_code:  # final/ now has a copy of the model's code
                    trust(StoredRun(folder.path))
                _export(config, folder, stop)
            return True
    return False


def _export(config: Config, folder: RunFolder, stop: StopRequests) -> None:
    """Make the exports that the config asks for, and print the closing lines."""
    settings, run = config.export, StoredRun(folder.path)
    if not _is_held_back(config, run):
        for format in formats_to_make(config, run):
            with stop.interruptible(alone=True):
                export_run(run, format, gguf_type=settings.gguf_type, ollama_name=settings.ollama_name)
    say_conclusion(config, run)


def _is_held_back(config: Config, run: StoredRun) -> bool:
    return run.summary.got_worse and not config.export.allow_worse


def _for_this_trial(config: Config) -> Config:
    """Give each trial of a W&B sweep its own folders."""
    trial = sweep_trial()
    if trial is None or Path(config.train.output_dir).name == trial:
        return config
    folders = {"train.output_dir": config.train.output_dir, "checkpoint.dir": config.checkpoint.dir}
    return with_settings(config, {key: str(Path(path, trial)) for key, path in folders.items() if path})
