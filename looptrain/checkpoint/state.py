"""All that a run remembers besides its weights and its optimizer's state."""

from dataclasses import dataclass
from typing import Any

Line = dict[str, Any]
FIRST_LOSS_SCALE = 2.0**14
_STEPS_BETWEEN_SCALE_DOUBLINGS = 1000


@dataclass
class TrainingState:
    run_id: str
    step: int = 0  # the steps completed
    loss_scale: float = FIRST_LOSS_SCALE  # used under fp16 alone
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    first_eval: Line | None = None
    best_eval: Line | None = None
    last_eval: Line | None = None
    evals_since_best: int = 0

    @property
    def evaluated_step(self) -> int:
        return self.last_eval["step"] if self.last_eval else -1

    @property
    def best_step(self) -> int | None:
        return self.best_eval["step"] if self.best_eval else None

    def outline(self) -> dict[str, Any]:
        """Its part of summary.json."""
        keys = "run_id", "step", "skipped_steps", "first_eval", "best_eval", "last_eval"
        return {key: getattr(self, key) for key in keys}

    def record_step(self, applied: bool) -> None:
        self.step += 1
        self.skipped_steps += not applied
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        if self.step % _STEPS_BETWEEN_SCALE_DOUBLINGS == 0:
            self.loss_scale = min(2 * self.loss_scale, 2.0**24)

    def record_evaluation(self, line: Line) -> None:
        self.first_eval, self.last_eval = self.first_eval or line, line
        loss = line["eval/loss"]
        if loss is not None and (self.best_eval is None or loss < self.best_eval["eval/loss"]):
            self.best_eval, self.evals_since_best = line, 0
        else:
            self.evals_since_best += 1
