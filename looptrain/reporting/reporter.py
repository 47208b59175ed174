"""What the loop calls. Each figure goes to the run folder, to the console and to the trackers."""

import time
from typing import Any

from looptrain.config.load import dotted
from looptrain.config.schema import Config
from looptrain.reporting.console import Progress, show_evaluation
from looptrain.reporting.history import Line, append_line, beside_first, cut_back, finite, is_evaluation
from looptrain.reporting.trackers.thread import Message, TrackerThread
from looptrain.reporting.trackers.tracker import FINISH_SECONDS, TrackedRun
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import flush
from looptrain.terminal import is_main_process

_STOP_SECONDS = 2  # the launcher kills a process five seconds after SIGTERM


class Reporter:
    """Every rank has one, and only the first rank's does anything."""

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
        self._open = is_main_process()
        if not self._open:
            return
        self._log, self._folder, self._total_steps = config.log, folder, total_steps
        kept = cut_back(
            folder.metrics, lambda line: line["step"] <= (evaluated_step if is_evaluation(line) else step)
        )
        self._evaluations = [line for line in kept if is_evaluation(line)]
        self._generations = cut_back(folder.samples, lambda line: line["step"] <= evaluated_step)

        run = TrackedRun(config.log, folder, run_id, step, _settings(config, choices), _figures(preflight))
        self._threads = [TrackerThread(name, run) for name in dict.fromkeys(config.log.trackers)]
        self._progress = Progress(step, total_steps)

    def step(self, line: Line) -> None:
        if not self._open:
            return
        line = finite(line)
        append_line(self._folder.metrics, line)
        self._progress.step(line)
        if (
            line["step"] % self._log.every == 0
            or line["step"] == self._total_steps
            or line.get("train/skipped")
        ):
            self._track_metrics(line)

    def evaluation(self, line: Line, samples: list[dict[str, str]], worst: list[dict[str, Any]]) -> None:
        if not self._open:
            return
        line, generated = finite(line), finite({"step": line["step"], "samples": samples, "worst": worst})
        append_line(self._folder.metrics, line)
        append_line(self._folder.samples, generated)
        self._evaluations.append(line)
        self._generations.append(generated)
        show_evaluation(line, self._evaluations[0], beside_first(self._generations, generated))

        losses = [each["eval/loss"] for each in self._evaluations if each["eval/loss"] is not None]
        self._track_metrics(line | {"eval/best_loss": min(losses, default=None)})
        if self._log.data_text and (samples or worst):
            history = list(self._generations)
            self._track(lambda tracker: tracker.generations(history))
        if line["step"] == 0:
            self._progress.restart_clock()  # or the first steps would seem to take an evaluation each

    def flush(self) -> None:
        for file in (self._folder.metrics, self._folder.samples) if self._open else ():
            if file.exists():
                flush(file)

    def close(self, status: str) -> None:
        if not self._open:
            return
        self._open = False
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

    def _track(self, message: Message) -> None:
        for thread in self._threads:
            thread.send(message)


def _settings(config: Config, choices: dict[str, Any]) -> dict[str, Any]:
    """Flat, with the names that a sweep uses."""
    settings = dotted(config) | {f"chosen.{name}": choice["value"] for name, choice in choices.items()}
    if not config.log.data_text:
        settings.pop("data.system", None)
        for source in settings["data.sources"]:
            source.pop("system", None)
    return settings


def _figures(preflight: dict[str, Any]) -> dict[str, float]:
    """The pre-flight's counts, and none of its text."""
    counts = preflight | {"dropped": sum(preflight.get("dropped", {}).values())}
    return {f"data/{key}": value for key, value in counts.items() if isinstance(value, int | float)}
