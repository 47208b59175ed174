"""The training loop: accumulate, clip, update, evaluate, save.

The data, the seed and a step's number determine its examples, and the method defines their loss.
Ranks and micro-batches only divide the work, so they never change the update.
"""

import math
import time
from contextlib import nullcontext

import numpy as np
import torch
from accelerate import Accelerator
from torch.nn import Parameter
from torch.optim import Optimizer

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Plan, Step
from looptrain.config.schema import TrainConfig
from looptrain.errors import InputError, LooptrainError
from looptrain.methods.loss import Loss
from looptrain.runtime.sharding import full_tensor
from looptrain.terminal import say, warn
from looptrain.training.retries import with_retries
from looptrain.training.run import Run
from looptrain.training.step_metrics import StepMetrics, gather_step_metrics

MAX_SKIPPED_IN_A_ROW = 10
MAX_IDLE_STEPS = 20


def train(run: Run) -> None:
    """Train from the current step to the last. A request to stop raises `Stopped`."""
    state = run.state
    if evaluation_due(run):  # before step 1, or on a resume if a stop interrupted the evaluation
        evaluate(run)
    while state.step < run.plan.total_steps:
        if reason := reason_to_end_early(run):
            refuse_idle(run)
            say(f"{reason}: ending at step {state.step}.")
            break
        run.raise_if_stop_requested()
        step = take_step(run)
        state.idle = step.idle if step.number == 1 or state.idle else None
        if step.number >= min(MAX_IDLE_STEPS, run.plan.total_steps):
            refuse_idle(run)
        if evaluation_due(run):
            evaluate(run)
        if run.checkpoints.due(step.number, step.ends_epoch):
            run.save(wait=False)
    run.save()


def reason_to_end_early(run: Run) -> str | None:
    state, patience = run.state, run.config.eval.patience
    if patience and state.evals_since_best >= patience:
        return f"No new best in {patience} evaluations"
    return f"The callback {state.ended_by} returned True" if state.ended_by else None


def refuse_idle(run: Run) -> None:
    """End a run in which no step had a gradient, and delete its checkpoints so its settings can change."""
    if run.state.idle:
        run.checkpoints.discard_all()  # they hold only the starting weights
        steps, run.state.step = run.state.step, 0
        raise InputError(f"Nothing was learnt up to step {steps}, since {run.state.idle}")


def take_step(run: Run) -> Step:
    """Compute the next step's gradient, and update the weights with it."""
    started, settings = time.perf_counter(), run.config.train
    step = run.plan.step(run.state.step + 1)
    seed_generators(settings.seed, step.number)  # without the rank, so that all ranks prepare the same step
    with run.stop.interruptible(), torch.no_grad():
        step = run.method.prepare(step, run.policy)

    def compute_gradient(batches: list[Batch], loss_scale: float) -> StepMetrics:
        with run.stop.interruptible():
            losses = accumulate(run, step, batches, loss_scale)
        grad_norm = clip(run.weights, run.processes.accelerator, loss_scale, settings.max_grad_norm)
        return gather_step_metrics(step, batches, losses, grad_norm, started, run.processes)

    metrics = with_retries(
        compute_gradient, step, run.processes.rank, run.memory, run.state, run.policy.dtype
    )
    learning_rate = run.learning_rate * schedule(step.number, run.plan, settings)
    update(run, learning_rate, metrics.is_finite)

    run.stop.record_step_time(metrics.seconds)
    line = metrics.to_log(learning_rate, run.method, run.data.sources, run.policy.device)
    run.policy.release_buffers()
    run.reporter.step(line)
    run.state.ended_by = run.callbacks.call(line)
    return step


def accumulate(run: Run, step: Step, batches: list[Batch], loss_scale: float) -> list[Loss]:
    """Run forward and backward on each micro-batch. Every rank ends with the whole step's gradient."""
    policy, processes, accelerator = run.policy, run.processes, run.processes.accelerator
    seed_generators(run.config.train.seed, step.number, processes.rank)  # for dropout
    # DDP and FSDP average gradients over the ranks. Multiplying by their number makes that a sum.
    weight = loss_scale * processes.world_size / step.denominator
    clear_gradients(run.optimizers)
    if not batches:  # a step with nothing to learn has a gradient of zero
        for trained in run.weights:
            trained.grad = torch.zeros_like(trained)
    losses = []
    for batch in batches:
        is_last = batch is batches[-1]
        # DDP syncs only in the last micro-batch. FSDP syncs in each, so that gradients stay sharded.
        with nullcontext() if is_last else accelerator.no_sync(policy.ddp):
            loss = run.method.loss(policy, batch)
            accelerator.backward(loss.total * (0 if batch.is_filler else weight))
        losses.append(loss.detach())
        if not is_last:
            run.stop.check_between_micro_batches()
    return losses


def clip(weights: list[Parameter], accelerator: Accelerator, loss_scale: float, max_norm: float) -> float:
    """Unscale and clip the gradient. Returns its norm before clipping, which is the same on every rank."""
    if loss_scale != 1:
        torch._foreach_div_([weight.grad for weight in weights if weight.grad is not None], loss_scale)
    return float(full_tensor(accelerator.clip_grad_norm_(weights, max_norm or math.inf)))


def schedule(step: int, plan: Plan, settings: TrainConfig) -> float:
    """A step's learning rate as a share of the peak, never zero. Steps count from 1."""
    if step <= plan.warmup_steps:
        return step / plan.warmup_steps
    done, length = step - 1 - plan.warmup_steps, plan.total_steps - plan.warmup_steps
    match settings.schedule:
        case "cosine":
            remaining = (1 + math.cos(math.pi * done / length)) / 2
        case "cosine_with_restarts":
            remaining = (1 + math.cos(math.pi * (done * settings.cycles % length) / length)) / 2
        case "linear":
            remaining = 1 - done / length
        case "wsd":
            remaining = min(1.0, (1 - done / length) / settings.decay_share)
        case "constant":
            remaining = 1.0
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * remaining


def update(run: Run, learning_rate: float, is_finite: bool) -> None:
    """Step the optimizers. A step whose loss or gradient is NaN or infinite is counted and skipped."""
    state = run.state
    if not is_finite and state.skipped_in_a_row + 1 >= MAX_SKIPPED_IN_A_ROW:
        in_fp32 = "" if run.policy.dtype == torch.float32 else 'train.precision = "fp32", or '
        raise LooptrainError(
            f"The loss or the gradient was not finite in {MAX_SKIPPED_IN_A_ROW} steps in a row, up to step "
            f"{state.step + 1}. Try {in_fp32}a lower train.learning_rate."
        )
    run.is_mid_update = True
    if is_finite:
        for optimizer in run.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
    state.record_step(applied=is_finite)
    run.is_mid_update = False
    clear_gradients(run.optimizers)
    if not is_finite:
        warn(f"step {state.step} is skipped on every rank: its loss or gradient is not finite (NaN or inf).")


def seed_generators(*numbers: int) -> None:
    """Seed PyTorch from these numbers, so that a checkpoint needs no generator state."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def clear_gradients(optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        optimizer.zero_grad()


def evaluation_due(run: Run) -> bool:
    step, every = run.state.step, run.config.eval.every
    interval = run.plan.steps_per_epoch if every == "epoch" else every
    on_schedule = step % interval == 0 or step == run.plan.total_steps or bool(run.state.ended_by)
    return on_schedule and run.state.evaluated_step < step and len(run.data.eval) > 0


def evaluate(run: Run) -> None:
    """Measure the eval rows, and save a checkpoint if this is the best step so far."""
    state, settings = run.state, run.config.eval
    with run.stop.interruptible():
        result = run.evaluator.evaluate(state.step, run.memory.layout, run.raise_if_stop_requested)
    run.reporter.evaluation(result.metrics, result.samples, result.worst_rows)
    run.evaluator.keep_only(0, state.best_step, state.evaluated_step, state.step)  # what a verdict may need
    state.record_evaluation(result.metrics, run.method.best_metric.beats(result.metrics, state.best_eval))
    state.ended_by = run.callbacks.call(result.metrics) or state.ended_by
    # Step 0 is the untrained model, and is worth saving only if `patience` may go back to it.
    if state.best_step == state.step and (state.step > 0 or settings.patience):
        run.save()  # Block until it is on disk, since later checkpoints name this step as the best.
