"""How a loaded model will run here: probe its fast paths, fit its passes to memory, then time the options."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from looptrain.autotune.memory_budget import MemoryBudget
from looptrain.autotune.timing import TimingTrials
from looptrain.batching.step import Step
from looptrain.config.schema import TrainConfig
from looptrain.data.prepare import PreparedData
from looptrain.model.policy import Policy
from looptrain.model.probes import choose_paths, compilation_fault
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.torch_settings import allow_tf32


@dataclass(frozen=True)
class Setup:
    memory: MemoryBudget
    choices: dict[str, Choice[Any]]
    fallbacks: dict[str, str]  # each fast path that was tried and is off, with the cause
    has_unused_weights: bool


def set_up(
    policy: Policy,
    settings: TrainConfig,
    data: PreparedData,
    first_step: Step,
    steps_left: int,
    processes: Processes,
    record: Path,
    resuming: bool,
) -> Setup:
    """A collective. It leaves the objective ready to train, with its weights as they were."""
    longest = data.train.longest()
    if settings.gradient_checkpointing is True:  # so that the probes need no more memory than training
        policy.layers.recomputed = len(policy.layers)
    probed = choose_paths(policy, longest, settings.packing, data.max_length, processes.any_rank)
    if settings.tf32 and policy.device.type == "cuda":  # only now, since the probes want fp32 to be exact
        allow_tf32(policy)
    policy.train()

    packing, most_step_tokens = probed.packing.value, _most_step_tokens(data, settings.global_batch_size)
    memory = MemoryBudget(policy, settings, processes, packing, longest, most_step_tokens, record)
    budget = memory.choose(first_step, resuming)
    check = partial(compilation_fault, policy, longest, packing, data.max_length, processes.any_rank)
    tuned = TimingTrials(policy, memory, processes, settings, first_step, steps_left, check).tune()
    choices: dict[str, Choice[Any]] = {"packing": probed.packing, "fast_paths": probed.fast_paths}
    return Setup(
        memory,
        choices | budget | tuned.choices,
        probed.fallbacks | tuned.fallbacks,
        probed.has_unused_weights,
    )


def _most_step_tokens(data: PreparedData, rows: int) -> int:
    examples = rows * int(data.train.row_field("examples").max())
    return int(np.resize(np.sort(data.train.example_lengths)[::-1], examples).sum())
