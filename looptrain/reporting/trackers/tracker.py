"""What each tracker implements, and what it is told about the run."""

from dataclasses import dataclass
from typing import Any, Protocol

from looptrain.config.schema import LogConfig
from looptrain.reporting.history import Line, beside_first
from looptrain.runtime.run_folder import RunFolder

FINISH_SECONDS = 120
SAMPLE_COLUMNS = ["step", "prompt", "reference", "before", "answer"]


@dataclass(frozen=True)
class TrackedRun:
    """All that a tracker is told at the start."""

    log: LogConfig
    folder: RunFolder
    run_id: str
    step: int
    settings: dict[str, Any]
    preflight: dict[str, float]

    @property
    def name(self) -> str:
        return self.log.run_name or self.folder.path.resolve().name


class Tracker(Protocol):
    def __init__(self, run: TrackedRun) -> None: ...
    def metrics(self, step: int, values: dict[str, float]) -> None: ...
    def generations(self, history: list[Line]) -> None: ...
    def finish(self, status: str) -> None: ...


def sample_rows(history: list[Line], shown: list[Line]) -> list[list[Any]]:
    return [
        [line["step"], *(sample[key] for key in SAMPLE_COLUMNS[1:])]
        for line in shown
        for sample in beside_first(history, line)
    ]
