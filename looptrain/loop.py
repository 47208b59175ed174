"""The training loop: accumulate, update, evaluate, save.

A step is a set of examples that the data, the seed and its number fix. Its loss is the mean over all of
its target tokens. Ranks and passes only lay that set out, so they never change the update.
"""

import math
import time
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from looptrain.batching.collators import Batch
from looptrain.batching.step import Step
from looptrain.errors import LooptrainError
from looptrain.evaluation.answers import answer, questions
from looptrain.evaluation.held_out_loss import loss_metrics, measure, token_accuracy, worst_rows
from looptrain.evaluation.scores import score
from looptrain.model.policy import CrossEntropy
from looptrain.runtime.memory import is_out_of_memory, release_cache_if_short
from looptrain.runtime.sharding import full_tensor
from looptrain.terminal import say, warn
from looptrain.training.run import Run
from looptrain.training.schedules import rate_factor
from looptrain.training.step_metrics import add_up

MOST_SKIPPED_IN_A_ROW = 10
Passes = list[tuple[Batch, CrossEntropy]]


def train(run: Run) -> None:
    """From wherever `run.state` stands to the last step. A request to stop leaves as `Stopped`."""
    state, plan, patience = run.state, run.plan, run.config.eval.patience
    if evaluation_due(run):  # at step 0, or where a stop cut an evaluation short
        evaluate(run)
    while state.step < plan.total_steps:
        if patience and state.evals_since_best >= patience:
            say(f"No better held-out loss in {patience} evaluations: ending at step {state.step}.")
            break
        run.stop.vote(run.checkpoints.save_seconds)
        step = take_step(run)
        if evaluation_due(run):
            evaluate(run)
        if run.checkpoints.due(step.number, step.ends_epoch):
            run.begin_save()
    run.save()


def take_step(run: Run) -> Step:
    state, plan, started = run.state, run.plan, time.perf_counter()
    loss_scale = state.loss_scale if run.policy.dtype == torch.float16 else 1.0
    while True:  # once, unless memory runs out or fp16 overflows: neither may cost the step its update
        step, batches = run.feed.get(state.step + 1, run.memory.layout)
        with run.stop.interruptible():
            passes = accumulate(run, step, batches, loss_scale)
        if passes is None:
            run.memory.shrink(max(batch.size for batch in batches))
            continue
        grad_norm = clip(run, loss_scale)  # the first wait for the device in this step
        totals = add_up(run, step, passes, grad_norm, started)
        overflowed = loss_scale > 1 and totals.loss_is_finite and not totals.is_finite
        if not overflowed:
            break
        loss_scale /= 2
    if run.policy.dtype == torch.float16 and totals.is_finite:  # or else the scale was not the cause
        state.loss_scale = loss_scale

    factor = rate_factor(step.number, plan.total_steps, plan.warmup_steps, run.config.train)
    rate = factor * run.config.learning_rate
    update(run, rate, totals.is_finite)

    run.stop.step_took(totals.seconds)
    run.reporter.step(totals.line(rate, time.perf_counter() - started, run.policy.device))
    release_cache_if_short(run.policy.device)
    return step


def accumulate(run: Run, step: Step, batches: list[Batch], loss_scale: float) -> Passes | None:
    """Leave the gradient of the step's mean loss on every rank. None means that memory ran out."""
    processes, accelerator = run.processes, run.processes.accelerator
    # Seeded by the step, so that dropout needs no state in a checkpoint.
    seed = np.random.SeedSequence([run.config.train.seed, step.number, processes.rank])
    torch.manual_seed(int(seed.generate_state(1)[0]))
    # Ranks average their gradients, so the world size turns that back into a sum.
    weight = loss_scale * processes.world_size / step.targets
    clear_gradients(run)
    passes = []
    try:
        for batch in batches:
            last = batch is batches[-1]
            # DDP syncs once, in the last pass. FSDP has no `no_sync` here: it would keep whole gradients.
            with nullcontext() if last else accelerator.no_sync(run.wrapped):
                result = run.wrapped(batch.to(run.policy.device))
                accelerator.backward(result.total * weight)
            passes.append((batch, result._replace(total=result.total.detach())))
            if not last:
                run.stop.check_between_micro_batches()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return None
    return passes


def clip(run: Run, loss_scale: float) -> float:
    """Returns the norm before clipping. It comes from synced gradients, so it is the same on every rank."""
    weights = [weight for weight in run.weights if weight.grad is not None]
    if loss_scale != 1:
        torch._foreach_div_([weight.grad for weight in weights if weight.grad is not None], loss_scale)
    norm = run.processes.accelerator.clip_grad_norm_(weights, run.config.train.max_grad_norm or math.inf)
    return float(full_tensor(norm))


def update(run: Run, rate: float, finite: bool) -> None:
    state = run.state
    if not finite and state.skipped_in_a_row + 1 >= MOST_SKIPPED_IN_A_ROW:
        raise LooptrainError(
            f"The loss or the gradient was not finite in {MOST_SKIPPED_IN_A_ROW} steps in a row, up to step "
            f'{state.step + 1}. Try train.precision = "bf16" or "fp32", or a lower train.learning_rate.'
        )
    run.updating = True
    for optimizer in run.optimizers if finite else ():
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    state.record_step(applied=finite)
    run.updating = False
    clear_gradients(run)
    if not finite:
        warn(f"step {state.step} is skipped on every rank: its loss or gradient is not finite (NaN or inf).")


def clear_gradients(run: Run) -> None:
    for optimizer in run.optimizers:
        optimizer.zero_grad()


def evaluation_due(run: Run) -> bool:
    step, every = run.state.step, run.config.eval.every
    interval = run.plan.steps_per_epoch if every == "epoch" else every
    on_schedule = step % interval == 0 or step == run.plan.total_steps
    return on_schedule and run.state.evaluated_step < step and len(run.data.eval) > 0


def evaluate(run: Run) -> None:
    data, settings, state = run.data, run.config.eval, run.state
    asked = questions(data.eval, max(settings.samples, settings.score_rows if settings.scores else 0))
    vote = partial(run.stop.vote, run.checkpoints.save_seconds)
    run.policy.eval()
    with run.stop.interruptible():
        tallies = measure(run.policy, data.eval, run.memory.layout, run.processes, vote)
        answers = answer(run.policy, asked, data, settings.max_new_tokens, run.processes, vote)
    run.policy.train()

    line = {"step": state.step, **loss_metrics("eval", tallies, data.sources)}
    line["eval/token_accuracy"] = token_accuracy(tallies)
    line |= {f"eval/{name}": score(name, answers).value for name in settings.scores}
    samples = [
        {"prompt": data.tokenizer.decode(question.prompt), "reference": given.reference, "answer": given.text}
        for question, given in zip(asked[: settings.samples], answers, strict=False)
    ]
    run.reporter.evaluation(line, samples, worst_rows(tallies, data.eval, data.sources, data.tokenizer))
    state.record_evaluation(line)
    if state.best_step == state.step and (state.step > 0 or settings.patience):
        run.save()  # and wait for it: a later checkpoint would name it, and delete the former best
