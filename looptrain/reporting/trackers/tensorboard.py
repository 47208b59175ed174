"""Logging to TensorBoard, in the run folder."""

import textwrap

from looptrain.reporting.history import Line, beside_first
from looptrain.reporting.trackers.tracker import SAMPLE_COLUMNS, TrackedRun
from looptrain.terminal import printable


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from accelerate.tracking import TensorBoardTracker

        # `purge_step` hides what an earlier start logged after the checkpoint.
        self._tracker = TensorBoardTracker("tensorboard", run.folder.path, purge_step=run.step + 1)
        self._tracker.start()
        described = "\n".join(f"{key} = {value!r}" for key, value in (run.settings | run.preflight).items())
        self._tracker.log({"settings": _verbatim(described)}, step=run.step)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(values, step=step)

    def generations(self, history: list[Line]) -> None:
        for number, sample in enumerate(beside_first(history, history[-1]), 1):
            text = "\n\n".join(f"**{key}**\n\n{_verbatim(sample[key])}" for key in SAMPLE_COLUMNS[1:])
            self._tracker.log({f"generations/{number}": text}, step=history[-1]["step"])

    def finish(self, status: str) -> None:
        self._tracker.finish()


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, in which an indented block is shown as it is."""
    return textwrap.indent(printable(text), "    ")
