"""What each tracker implements, and what it is told about the run."""

from dataclasses import dataclass
from typing import Any, Protocol

from looptrain.config.schema import LogConfig
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import Line, with_initial_answers

FINISH_SECONDS = 120  # how long the end of a run waits for a tracker
SAMPLE_COLUMNS = ["step", "prompt", "reference", "before", "answer"]


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told when a run starts or resumes."""

    log: LogConfig
    folder: RunFolder
    run_id: str
    step: int
    settings: dict[str, Any]
    data_counts: dict[str, float]

    @property
    def name(self) -> str:
        return self.log.run_name or self.folder.path.resolve().name


class Tracker(Protocol):
    """`generations` gets all lines of samples.jsonl so far. `status` is finished, stopped or failed."""

    def __init__(self, run: TrackedRun) -> None: ...
    def metrics(self, step: int, values: dict[str, float]) -> None: ...
    def generations(self, history: list[Line]) -> None: ...
    def finish(self, status: str) -> None: ...


def sample_table(history: list[Line], shown: list[Line]) -> dict[str, Any]:
    """The `columns` and `data` of a table for the `shown` lines. `history` supplies the answers at step 0."""
    samples = [
        {"step": line["step"]} | each for line in shown for each in with_initial_answers(history, line)
    ]
    columns = SAMPLE_COLUMNS + ["reward"] * any("reward" in sample for sample in samples)
    return {"columns": columns, "data": [[sample[key] for key in columns] for sample in samples]}
