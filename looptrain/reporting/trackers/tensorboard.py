"""Logging to TensorBoard, in the run folder."""

import textwrap

from looptrain.reporting.trackers.tracker import SAMPLE_COLUMNS, TrackedRun
from looptrain.runs.history import Line, with_initial_answers
from looptrain.terminal import printable


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from accelerate.tracking import TensorBoardTracker

        # `purge_step` hides what an earlier start logged after the checkpoint.
        self._tracker = TensorBoardTracker("tensorboard", run.folder.path, purge_step=run.step + 1)
        self._tracker.start()
        described = "\n".join(f"{key} = {value!r}" for key, value in (run.settings | run.data_counts).items())
        self._tracker.log({"settings": _verbatim(described)}, step=run.step)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(values, step=step)

    def generations(self, history: list[Line]) -> None:
        for number, sample in enumerate(with_initial_answers(history, history[-1]), 1):
            text = "\n\n".join(f"**{key}**\n\n{_verbatim(sample[key])}" for key in SAMPLE_COLUMNS[1:])
            self._tracker.log({f"generations/{number}": text}, step=history[-1]["step"])

    def finish(self, status: str) -> None:
        self._tracker.finish()


def _verbatim(text: str) -> str:
    """Indent the text, so that TensorBoard does not render it as Markdown."""
    return textwrap.indent(printable(text), "    ")
