"""The loop's one way to report: each metric goes to the run folder, the console and the trackers."""

import time
from typing import Any

from looptrain.config.load import dotted
from looptrain.config.schema import Config
from looptrain.reporting.console import Progress, show_evaluation
from looptrain.reporting.text import best_metric
from looptrain.reporting.trackers import FINISH_SECONDS, TrackedRun, TrackerCall, TrackerThread
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import (
    Line,
    append_line,
    is_evaluation,
    keep_lines,
    replace_non_finite,
    with_initial_answers,
)
from looptrain.storage.files import flush
from looptrain.terminal import is_main_process

_STOP_SECONDS = 2  # the launcher kills a process five seconds after SIGTERM
_TEXT_KEYS = ("system", "prompt", "completion")  # the settings of [data] that can hold a user's text


class Reporter:
    """Reports a run from `step` on. Every rank has one, but only rank 0's does anything.

    Creating it drops the lines that an earlier start logged after `step` and `evaluated_step`.
    """

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        *,
        run_id: str,
        step: int,
        evaluated_step: int,
        total_steps: int,
        preflight: dict[str, Any],
        choices: dict[str, Any],
    ) -> None:
        self._active = is_main_process()
        if not self._active:
            return
        self._log, self._folder, self._total_steps = config.log, folder, total_steps
        self._metrics = preflight.get("metrics", {})
        self._best_metric = best_metric(self._metrics)
        kept = keep_lines(
            folder.metrics, lambda line: line["step"] <= (evaluated_step if is_evaluation(line) else step)
        )
        self._evaluations = [line for line in kept if is_evaluation(line)]
        self._generations = keep_lines(folder.samples, lambda line: line["step"] <= evaluated_step)

        run = TrackedRun(
            config.log, folder, run_id, step, _tracked_settings(config, choices), _data_counts(preflight)
        )
        self._threads = [TrackerThread(name, run) for name in dict.fromkeys(config.log.trackers)]
        self._progress = Progress(step, total_steps)

    def step(self, line: Line) -> None:
        """Report one training step. Trackers get every `log.every`-th, the last, and any skipped one."""
        if not self._active:
            return
        line = replace_non_finite(line)
        append_line(self._folder.metrics, line)
        self._progress.step(line, self._best_metric)
        is_due = line["step"] % self._log.every == 0 or line["step"] == self._total_steps
        if is_due or line.get("train/skipped"):
            self._track_metrics(line)

    def evaluation(self, line: Line, samples: list[dict[str, Any]], worst: list[dict[str, Any]]) -> None:
        """Report one evaluation: its metrics, its sample answers and the worst rows."""
        if not self._active:
            return
        line = replace_non_finite(line)
        generated = replace_non_finite({"step": line["step"], "samples": samples, "worst": worst})
        append_line(self._folder.metrics, line)
        append_line(self._folder.samples, generated)
        self._evaluations.append(line)
        self._generations.append(generated)
        shown = with_initial_answers(self._generations, generated)
        show_evaluation(line, self._evaluations[0], shown, self._metrics)

        name, best = self._best_metric.name, max if self._best_metric.higher_is_better else min
        values = [value for each in self._evaluations if (value := each.get(f"eval/{name}")) is not None]
        self._track_metrics(line | {f"eval/best_{name}": best(values, default=None)})
        if self._log.data_text and (samples or worst):
            history = list(self._generations)
            self._track(lambda tracker: tracker.generations(history))
        if line["step"] == 0:
            self._progress.restart_clock()  # or this evaluation would count as training time

    def flush(self) -> None:
        """Force the logged lines to disk, so that they are not lost if the machine fails."""
        for file in (self._folder.metrics, self._folder.samples) if self._active else ():
            if file.exists():
                flush(file)

    def close(self, status: str) -> None:
        """Give the trackers the final status, and wait for them. Only an upload has no time limit."""
        if not self._active:
            return
        self._active = False
        self._progress.close()
        for thread in self._threads:
            thread.finish(status)
        uploading = status == "finished" and self._log.artifact
        deadline = time.monotonic() + (_STOP_SECONDS if status == "stopped" else FINISH_SECONDS)
        for thread in self._threads:
            thread.wait(None if uploading else max(0, deadline - time.monotonic()))

    def _track_metrics(self, line: Line) -> None:
        values = {key: value for key, value in line.items() if key != "step" and value is not None}
        self._track(lambda tracker: tracker.metrics(line["step"], values))

    def _track(self, call: TrackerCall) -> None:
        for thread in self._threads:
            thread.send(call)


def _tracked_settings(config: Config, choices: dict[str, Any]) -> dict[str, Any]:
    """The settings by dotted name, as a sweep names them. `log.data_text` decides on those that hold text."""
    settings = dotted(config) | {f"chosen.{name}": choice["value"] for name, choice in choices.items()}
    if not config.log.data_text:
        for key in _TEXT_KEYS:
            settings.pop(f"data.{key}", None)
            for source in settings.get("data.sources", ()):
                source.pop(key, None)
        settings.pop("model.template_kwargs")
    return settings


def _data_counts(preflight: dict[str, Any]) -> dict[str, float]:
    """The numbers in the preflight report, without its text."""
    counts = preflight | {"dropped": sum(preflight.get("dropped", {}).values())}
    return {f"data/{key}": value for key, value in counts.items() if isinstance(value, int | float)}
