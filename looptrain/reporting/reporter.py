"""The loop's one way to report: each metric goes to the run folder, the console and the trackers."""

import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from looptrain.config.load import dotted
from looptrain.config.schema import Config
from looptrain.methods.metric import LOSS, Metric
from looptrain.reporting.text import (
    StoredMetrics,
    best_metric,
    excerpt,
    find_metric,
    format_metric,
    format_value,
    prompt_excerpt,
)
from looptrain.reporting.trackers import FINISH_SECONDS, TrackedRun, TrackerCall, TrackerThread
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import (
    Line,
    append_line,
    is_conclusive,
    is_evaluation,
    keep_lines,
    with_initial_answers,
)
from looptrain.storage.files import flush, replace_non_finite
from looptrain.terminal import is_main_process, say, shows_bars

_STOP_SECONDS = 2  # the launcher kills a process five seconds after SIGTERM
_SECONDS_BETWEEN_LINES = 10  # between progress lines, if the output is not a terminal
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
        self._progress = StepProgress(step, total_steps)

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
        _show_evaluation(line, self._evaluations[0], shown, self._metrics)

        name, best = self._best_metric.name, max if self._best_metric.higher_is_better else min
        conclusive = filter(is_conclusive, self._evaluations)
        values = [value for each in conclusive if (value := each.get(f"eval/{name}")) is not None]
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
        self._track(status)
        uploading = status == "finished" and self._log.artifact
        deadline = time.monotonic() + (_STOP_SECONDS if status == "stopped" else FINISH_SECONDS)
        for thread in self._threads:
            thread.wait(None if uploading else max(0, deadline - time.monotonic()))

    def _track_metrics(self, line: Line) -> None:
        values = {key: value for key, value in line.items() if key != "step" and value is not None}
        self._track(lambda tracker: tracker.metrics(line["step"], values))

    def _track(self, call: TrackerCall | str) -> None:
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
        for key in "model.template_kwargs", "judge.rubric", "judge.url":
            settings.pop(key, None)
    return settings


def _data_counts(preflight: dict[str, Any]) -> dict[str, float]:
    """The numbers in the preflight report, without its text."""
    counts = preflight | {"dropped": sum(preflight.get("dropped", {}).values())}
    return {f"data/{key}": value for key, value in counts.items() if isinstance(value, int | float)}


class StepProgress:
    """The step, the loss or reward, the speed and the time left: a bar on a terminal, and lines in a log."""

    def __init__(self, step: int, total_steps: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._first_step, self._total_steps, self._clock = step, total_steps, clock
        self._started = clock()
        self._printed = -math.inf
        self._bar = tqdm(
            initial=step,
            total=total_steps,
            disable=not _on_terminal(),
            ncols=shutil.get_terminal_size().columns - 1,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
        )

    def restart_clock(self) -> None:
        """Leave the time spent so far out of the estimate of the time left."""
        self._started = self._clock()

    def step(self, line: Line, metric: Metric = LOSS) -> None:
        step, now = line["step"], self._clock()
        left = (now - self._started) / max(step - self._first_step, 1) * (self._total_steps - step)
        name = metric.name if f"train/{metric.name}" in line else LOSS.name
        speed = line["train/tokens_per_second"] or 0
        text = (
            f"step {step}/{self._total_steps}  {name} {format_value(line[f'train/{name}'])}  "
            f"lr {line['train/lr']:.1e}  {speed:,.0f} tok/s  {tqdm.format_interval(left)} left"
        )
        if not self._bar.disable:
            self._bar.ncols = shutil.get_terminal_size().columns - 1
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
            if step == self._total_steps:
                self._bar.close()  # so that the last evaluation and the closing lines print below it
        elif now - self._printed >= _SECONDS_BETWEEN_LINES or step == self._total_steps:
            self._printed = now
            say(text)

    def close(self) -> None:
        self._bar.close()


def _on_terminal() -> bool:
    # `accelerate launch` pipes a single process's stderr, so there only stdout shows that it is a terminal.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ
    return shows_bars() or (launched and sys.stdout.isatty())


def _show_evaluation(line: Line, first: Line, samples: list[dict[str, Any]], metrics: StoredMetrics) -> None:
    """Print the metrics beside those of the `first` evaluation, then each sample's answers."""
    shown = []
    for key in filter(lambda key: key.startswith("eval/"), line):
        metric = find_metric(key.removeprefix("eval/"), metrics)
        was = f" (from {format_metric(metric, first[key])})" if first is not line and key in first else ""
        shown.append(f"{metric.label or metric.name} {format_metric(metric, line[key])}{was}")
    rows = [f"eval at step {line['step']}: {', '.join(shown)}"]
    # Step 0's answers are shown later, where there is something to compare them with.
    for sample in samples if line["step"] else []:
        rows.append(f"  prompt       {prompt_excerpt(sample['prompt'])}")
        rows.append(f"    reference  {excerpt(sample['reference'])}")
        rows.append(f"    before     {excerpt(sample['before'])}{_marks(sample, 'before_')}")
        rows.append(f"    now        {excerpt(sample['answer'])}{_marks(sample, '')}")
    say("\n".join(rows))


def _marks(sample: dict[str, Any], prefix: str) -> str:
    cut, reward = " [cut]" if sample.get(f"{prefix}cut") else "", sample.get(f"{prefix}reward")
    return cut if reward is None else f"{cut} [reward {format_value(reward)}]"
