"""`learning_rate = "auto"`: short trials from the run's own start, or a rule where the run is too short."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from looptrain.batching.collators import Prefetcher
from looptrain.batching.plan import Plan, Step
from looptrain.config.schema import LoraConfig
from looptrain.errors import NotFiniteError
from looptrain.evaluation.held_out_loss import measure_examples
from looptrain.methods.method import mean
from looptrain.reporting.reporter import StepRecorder
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runtime.weights import restoring
from looptrain.terminal import say, warn
from looptrain.training.optimizers import reset_optimizers
from looptrain.training.run import Run

MAX_COST = 0.2  # of the run's own tokens
_FACTOR = 3  # between neighbouring trials
_MIN_TRIALS, _MAX_TRIALS = 3, 5
_MIN_STEPS, _MAX_STEPS = 3, 24  # of a trial
_JUDGING_COST = 0.5  # of a token without a backward pass
_POOR = 1.25  # a trial ends at a loss this many times both its first, and the best trial's on the same rows
_HORIZON_EXPONENT, _MOST_LOWERED = 0.3, 5  # a longer run wants a lower rate than a short trial does
_ROUND = 1, 1.5, 2, 3, 5, 7, 10  # so that the last digits of a loss, which differ by hardware, seldom matter
TakeStep = Callable[[Run], Step]


@dataclass(frozen=True)
class Trial:
    rate: float
    steps: int
    loss: float | None  # on the judging rows; None if it was ended early, or was not finite
    step_losses: list[float | None]


def rule_of_thumb(hidden_size: int, lora: LoraConfig | None) -> float:
    """A rate that falls with the model's width. LoRA's is ten times a full fine-tune's, at an alpha of 32."""
    rate = 5e-5 * math.sqrt(2048 / hidden_size)
    if lora:
        rate *= 10 * math.sqrt(32 / (lora.alpha * (math.sqrt(lora.rank) if lora.rslora else 1)))
    return _rounded(rate)


def choose_rate(run: Run, take_step: TakeStep) -> dict[str, Any]:
    """The rate's `value`, `reason` and `trials`. The weights end as they began. A collective."""
    start = rule_of_thumb(run.policy.model.get_input_embeddings().weight.shape[1], run.config.lora)
    start = _rounded(start * run.config.method.rate_share)
    search, by_rule = _planned(run), "from the model's size and the method"
    if run.config.method.samples_answers:
        return {
            "value": start,
            "reason": f"{by_rule}, since short trials tell little of sampled answers",
            "trials": [],
        }
    if search is None:
        return {"value": start, "reason": f"{by_rule}, since the run is too short for trials", "trials": []}
    say(f"Choosing the learning rate by trials of {search.steps} steps.")
    trials: list[Trial] = []
    rate: float | None = _FACTOR * start
    while rate and len(trials) < _MAX_TRIALS and search.can_afford_another(trials):
        trials.append(search.trial(rate, trials, take_step))
        outcome = "ended early" if trials[-1].loss is None else f"loss {trials[-1].loss:.4f}"
        say(f"  {rate:.1e}: {outcome}")
        rate = _next_rate(trials)
    tried = [{"rate": each.rate, "steps": each.steps, "loss": each.loss} for each in trials]
    if all(trial.loss is None for trial in trials):
        warn("no trial of a learning rate kept a usable loss, even at tiny rates. Check train.precision.")
        return {"value": start, "reason": f"{by_rule}, since every trial failed", "trials": tried}
    lowered = min((run.plan.total_steps / search.steps) ** _HORIZON_EXPONENT, _MOST_LOWERED)
    best, share = _best_rate(trials), search.spent(trials) / search.run_tokens
    beyond = "" if rate is None else " or more" if rate > best else " or less"
    return {
        "value": _rounded(best / lowered),
        "reason": f"{len(trials)} trials of {search.steps} steps cost {share:.0%} of the run and point to "
        f"{best:.1e}{beyond}; that is lowered for a run of {run.plan.total_steps:,} steps",
        "trials": tried,
    }


@dataclass(frozen=True)
class _Search:
    """A trial takes the run's first steps. It is judged on the training rows of the steps after those."""

    run: Run
    steps: int
    judging_steps: int
    step_tokens: list[int]  # of the run's first steps
    run_tokens: float

    def cost(self, steps: int, is_judged: bool) -> float:
        judged = sum(self.step_tokens[self.steps : self.steps + self.judging_steps])
        return sum(self.step_tokens[:steps]) + is_judged * _JUDGING_COST * judged

    def spent(self, trials: list[Trial]) -> float:
        return sum(self.cost(trial.steps, trial.steps == self.steps) for trial in trials)

    def can_afford_another(self, trials: list[Trial]) -> bool:
        return self.spent(trials) + self.cost(self.steps, True) <= MAX_COST * self.run_tokens

    def trial(self, rate: float, earlier: list[Trial], take_step: TakeStep) -> Trial:
        """The whole run in miniature, with its schedule."""
        run, recorder = self.run, StepRecorder()
        settings = run.config.train.model_copy(update={"max_steps": self.steps, "warmup": 0.25})
        plan = Plan(run.data, settings)
        short = replace(
            run,
            learning_rate=rate,
            plan=plan,
            prefetcher=Prefetcher(plan, run.processes.rank),
            reporter=recorder,
            state=TrainingState(run.state.run_id),
        )
        best = min(earlier, key=_loss_of, default=None)
        losses: list[float | None] = []
        at_random = math.log(run.policy.model.get_input_embeddings().weight.shape[0])
        with _undoing_updates(run), suppress(NotFiniteError):  # a model that has diverged cannot sample
            while len(losses) < self.steps:
                run.stop.raise_if_requested()
                take_step(short)
                run.stop.forget_step_times()  # the time limit waits for a step that counts
                losses.append(recorder.lines[-1]["train/loss"])
                if _is_poor(losses, best, at_random):
                    break
            else:
                return Trial(rate, self.steps, self._judged(), losses)
        run.policy.train()
        return Trial(rate, len(losses), None, losses)

    def _judged(self) -> float | None:
        run = self.run
        numbers = range(self.steps + 1, self.steps + self.judging_steps + 1)
        examples = [example for number in numbers for example in run.plan.step(number).examples]
        groups = measure_examples(run.policy.eval(), run.method, examples, run.memory.layout, run.processes)
        run.policy.train()
        return mean(groups, "loss")


def _planned(run: Run) -> _Search | None:
    """The longest trials that the run can afford. They stay within an epoch, so the judging rows are new."""
    plan = run.plan
    count = min(plan.steps_per_epoch, plan.total_steps, 2 * _MAX_STEPS)
    tokens = [plan.step(number).tokens for number in range(1, count + 1)]
    run_tokens = float(run.data.train.example_lengths.sum()) * plan.total_steps / plan.steps_per_epoch
    for steps in range(_MAX_STEPS, _MIN_STEPS - 1, -1):
        search = _Search(run, steps, math.ceil(steps / 3) + 1, tokens, run_tokens)
        trials = min(_MIN_TRIALS + steps // 8, _MAX_TRIALS)
        if (
            steps + search.judging_steps <= count
            and trials * search.cost(steps, True) <= MAX_COST * run_tokens
        ):
            return search
    return None


@contextmanager
def _undoing_updates(run: Run) -> Iterator[None]:
    with restoring(run.weights):
        yield
    reset_optimizers(run.optimizers)


def _loss_of(trial: Trial) -> float:
    return math.inf if trial.loss is None else trial.loss


def _is_poor(losses: list[float | None], best: Trial | None, at_random: float) -> bool:
    """Whether to end a trial: its loss is far above the best trial's on these rows, or a random guess's."""
    first, latest = losses[0], losses[-1]
    if latest is None:  # one such step is skipped, as it will be in the run
        return losses[-2:] == [None, None]
    rival = best.step_losses[len(losses) - 1] if best and best.loss is not None else None
    # Above the rival alone is not enough, as a low rate that is still on its way down would be too.
    return latest > _POOR * max(first or 0, at_random if rival is None else rival)


def _next_rate(trials: list[Trial]) -> float | None:
    """A neighbour of the best trial that has not been tried, the lower first. None once both have been."""
    ordered = sorted(trials, key=lambda trial: trial.rate)
    best = min(ordered, key=_loss_of)
    if best is ordered[0]:
        return best.rate / (_FACTOR**2 if best.loss is None else _FACTOR)
    return best.rate * _FACTOR if best is ordered[-1] else None


def _best_rate(trials: list[Trial]) -> float:
    """The lowest point of a parabola through the best trial and its neighbours, on a logarithmic scale."""
    ordered = sorted(trials, key=lambda trial: trial.rate)
    at = ordered.index(min(ordered, key=_loss_of))
    losses = [_loss_of(trial) for trial in ordered[max(at - 1, 0) : at + 2]]
    if len(losses) < 3 or not 0 < (curvature := losses[0] - 2 * losses[1] + losses[2]) < math.inf:
        return ordered[at].rate / (math.sqrt(_FACTOR) if losses[-1] == math.inf else 1)
    return float(ordered[at].rate * _FACTOR ** ((losses[0] - losses[2]) / (2 * curvature)))


def _rounded(rate: float) -> float:
    exponent = math.floor(math.log10(rate))
    digits = min(_ROUND, key=lambda each: abs(math.log(each * 10.0**exponent / rate)))
    return float(f"{digits}e{exponent}")
