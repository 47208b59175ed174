"""Progress on the console: one bar on a terminal, and plain lines anywhere else."""

import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from looptrain.methods.metric import LOSS, Metric
from looptrain.reporting.text import (
    StoredMetrics,
    excerpt,
    find_metric,
    format_metric,
    format_value,
    prompt_excerpt,
)
from looptrain.runs.history import Line
from looptrain.terminal import say, shows_bars

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Shows the step, the loss or the metric that replaces it, the speed and the time left."""

    def __init__(self, step: int, total_steps: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._first_step, self._total_steps, self._clock = step, total_steps, clock
        self._started = clock()
        self._printed = -math.inf
        self._bar = tqdm(
            initial=step,
            total=total_steps,
            disable=not _on_terminal(),
            ncols=_terminal_width(),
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
            self._bar.ncols = _terminal_width()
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


def _terminal_width() -> int:
    for descriptor in (2, 1):
        try:
            return (os.get_terminal_size(descriptor).columns or 80) - 1
        except OSError:
            continue
    return 79


def show_evaluation(line: Line, first: Line, samples: list[dict[str, Any]], metrics: StoredMetrics) -> None:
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
