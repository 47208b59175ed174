"""Setting a policy up for this machine: probe the fast paths, fit the memory, then time the options."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from looptrain.autotune.memory_budget import MemoryBudget
from looptrain.autotune.timing import TimingTrials
from looptrain.batching.plan import Plan
from looptrain.config.schema import TrainConfig
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import Split
from looptrain.model.policy import FLASH, Policy
from looptrain.model.probes import choose_paths, compilation_fault
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.torch_settings import allow_tf32


@dataclass(frozen=True)
class Setup:
    memory: MemoryBudget
    choices: dict[str, Choice[Any]]
    fallbacks: dict[str, str]  # each fast path that was tried and is off, with the cause
    has_unused_weights: bool  # some trainable weight gets no gradient, which DDP must be told


def set_up(
    policy: Policy,
    settings: TrainConfig,
    data: PreparedData,
    plan: Plan,
    resumed_at: int | None,
    processes: Processes,
    record: Path,
) -> Setup:
    """Leave the policy ready to train, with its weights unchanged. A collective.

    `resumed_at` is the checkpoint's step, if there is one. `record` is the path of memory.json.
    """
    longest, first_step = data.train.longest(), plan.step(1)
    if settings.gradient_checkpointing is True:  # on for the probes too, which might not fit without it
        policy.layers.recomputed = len(policy.layers)
    probed = choose_paths(policy, longest, settings.packing, data.max_length, processes.any_rank)
    if settings.tf32 and policy.device.type == "cuda":  # after the probes, which need exact fp32
        allow_tf32(policy)
    policy.train()

    max_step_tokens = _max_step_tokens(data.train, settings.global_batch_size)
    memory = MemoryBudget(policy, settings, processes, longest, max_step_tokens, record)
    policy.tree_attention.kinds.clear()
    fitted = memory.choose(first_step, resuming=resumed_at is not None)
    # The probes ran without dropout. The memory trials were the first to show the kernel that training takes.
    if FLASH in policy.paths and all(kind.kernel != "flash" for kind in policy.tree_attention.kinds):
        probed = replace(probed, faults=probed.faults | {FLASH: "the model has attention dropout"})
        policy.use_paths([path for path in policy.paths if path != FLASH])

    check = partial(compilation_fault, policy, longest, policy.packing, data.max_length, processes.any_rank)
    steps_left = plan.total_steps - (resumed_at or 0)
    timed = TimingTrials(policy, memory, processes, settings, first_step, steps_left, check).tune()
    choices: dict[str, Choice[Any]] = {"packing": probed.packing, "fast_paths": probed.fast_paths}
    return Setup(
        memory,
        choices | fitted | timed.choices,
        probed.fallbacks | timed.fallbacks,
        probed.has_unused_weights,
    )


def _max_step_tokens(split: Split, rows: int) -> int:
    """An upper bound on the tokens in a step of this many rows."""
    examples = rows * int(split.row_field("examples").max())
    return int(np.resize(np.sort(split.example_lengths)[::-1], examples).sum())
