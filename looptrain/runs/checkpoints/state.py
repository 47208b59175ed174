"""All that a checkpoint stores about a run's progress, besides the weights and the optimizer's state."""

from dataclasses import dataclass, field

from looptrain.runs.history import is_conclusive
from looptrain.runs.summary import Metrics, Progress

FIRST_LOSS_SCALE = 2.0**14
_STEPS_BETWEEN_SCALE_DOUBLINGS = 1000


@dataclass
class TrainingState:
    run_id: str
    step: int = 0  # the steps completed
    loss_scale: float = field(default_factory=lambda: FIRST_LOSS_SCALE)  # used in fp16 only
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    first_eval: Metrics | None = None
    best_eval: Metrics | None = None
    last_eval: Metrics | None = None
    evals_since_best: int = 0
    idle: str | None = None  # why the last step had no gradient, until some step has one
    ended_by: str | None = None  # the callback that has asked to end the run
    loss_changed: bool = False  # a loss or reward was edited, so earlier values cannot be compared

    @property
    def evaluated_step(self) -> int:
        """The last step that was evaluated, or -1."""
        return self.last_eval["step"] if self.last_eval else -1

    @property
    def best_step(self) -> int | None:
        return self.best_eval["step"] if self.best_eval else None

    def progress(self) -> Progress:
        """The part that summary.json shows."""
        return Progress(
            run_id=self.run_id,
            step=self.step,
            skipped_steps=self.skipped_steps,
            first_eval=None if self.loss_changed else self.first_eval,
            best_eval=self.best_eval,
            last_eval=self.last_eval,
        )

    def record_step(self, applied: bool) -> None:
        self.step += 1
        self.skipped_steps += not applied
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        if self.step % _STEPS_BETWEEN_SCALE_DOUBLINGS == 0:
            self.loss_scale = min(2 * self.loss_scale, 2.0**24)

    def record_evaluation(self, metrics: Metrics, is_best: bool) -> None:
        self.first_eval, self.last_eval = self.first_eval or metrics, metrics
        if not is_conclusive(metrics):
            return
        if is_best:
            self.best_eval, self.evals_since_best = metrics, 0
        else:
            self.evals_since_best += 1
