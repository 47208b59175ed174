"""Repeating a step that ran out of memory or overflowed in fp16, so that its update is not lost."""

from collections.abc import Callable
from functools import partial

import torch

from looptrain.batching.collators import Batch, batches_for_rank
from looptrain.batching.plan import Step
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runtime.memory import unless_out_of_memory
from looptrain.training.step_metrics import StepMetrics
from looptrain.training.tuning.memory_budget import MemoryBudget

ComputeGradient = Callable[[list[Batch], float], StepMetrics]  # takes micro-batches and a loss scale


def with_retries(
    compute_gradient: ComputeGradient,
    step: Step,
    rank: int,
    memory: MemoryBudget,
    state: TrainingState,
    dtype: torch.dtype,
) -> StepMetrics:
    """Call `compute_gradient`; again with smaller micro-batches, or half the loss scale, where needed."""
    is_scaled = dtype == torch.float16
    loss_scale = state.loss_scale if is_scaled else 1.0
    while True:
        batches = batches_for_rank(step.groups, memory.layout, rank)
        metrics = unless_out_of_memory(partial(compute_gradient, batches, loss_scale))
        if metrics is None:
            memory.shrink(max(batch.size for batch in batches))
        elif loss_scale > 1 and metrics.loss_is_finite and not metrics.is_finite:
            loss_scale /= 2
        else:
            break
    # If the gradient is still not finite, the scale was not the cause, and the old one is kept.
    if is_scaled and metrics.is_finite:
        state.loss_scale = loss_scale
    return metrics
