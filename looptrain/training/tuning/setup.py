"""Setting a policy up for this machine: probe the fast paths, fit the memory, then time the options."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from looptrain.batching.plan import Plan, Step
from looptrain.batching.tree import input_tokens
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import Split
from looptrain.errors import InputError
from looptrain.kernels.recurrence import fla
from looptrain.model.policy import ATTENTION_KERNELS, COMPILED, Policy
from looptrain.model.probes import MATCHES, choose_paths, compilation_fault
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.torch_settings import allow_tf32
from looptrain.terminal import warn
from looptrain.training.tuning.estimates import MemoryEstimate
from looptrain.training.tuning.memory_budget import MemoryBudget, TrialLoss, trial_example
from looptrain.training.tuning.timing import TimingTrials

_PROBE_TOKENS = 1024  # without the fast paths, the probes' short rows take as much memory as this many


@dataclass(frozen=True)
class Setup:
    memory: MemoryBudget
    choices: dict[str, Choice[Any]]
    fallbacks: dict[str, str]  # each fast path that was tried and is off, with the cause
    has_unused_weights: bool  # some trainable weight gets no gradient, which DDP must be told


def set_up_policy(
    policy: Policy,
    estimate: MemoryEstimate,
    data: PreparedData,
    plan: Plan,
    resumed_at: int | None,
    processes: Processes,
    record: Path,
    trial_loss: TrialLoss,
) -> Setup:
    """Leave the policy ready to train, with its weights unchanged. Call it on every rank.

    `resumed_at` is the checkpoint's step, if there is one. `record` is the path of memory.json.
    `trial_loss` is the method's, which the memory and timing trials run.
    """
    longest, first_step = data.train.longest(), _with_targets(plan.step(1))
    config, of_weights = estimate.footprint.config, estimate.savings.of_weights
    settings, method = config.train, config.method
    if settings.gradient_checkpointing is True or not estimate.footprint.fits(_PROBE_TOKENS, of_weights):
        policy.layers.checkpointed = len(policy.layers)  # for the probes; the memory trials choose again
    if settings.router_loss_weight and not policy.has_balancing_loss():
        kind = policy.model.config.model_type
        raise InputError(f"train.router_loss_weight: {kind} has no balancing loss. Remove that key.")
    if settings.router_loss_weight is not None:
        policy.balancing_weight = settings.router_loss_weight
    if not method.is_supervised:  # with dropout, the policy would differ from its reference and its samples
        policy.has_dropout = False
        policy.balancing_weight = 0.0
    probed = choose_paths(policy, longest, settings.packing, data.max_length, processes.any_rank)
    if probed.untrained:
        names = ", ".join(sorted({_module_name(name) for name in probed.untrained}))
        warn(f"{len(probed.untrained)} trainable tensors get no gradient, and stay unchanged: {names}.")
    if policy.gains_from_fla and not fla.has_fla():
        warn('this model trains faster with flash-linear-attention: pip install "looptrain[fla]"')
    if settings.tf32 and policy.device.type == "cuda":  # after the probes, which need exact fp32
        allow_tf32(policy)
    policy.train()

    max_step_tokens = _max_step_tokens(data.train, settings.global_batch_size)
    if method.sampled_tokens:
        length = min(len(longest) + method.sampled_tokens, policy.max_positions)
        longest = trial_example(np.resize(longest.input_ids, length), longest.images)
        max_step_tokens = len(longest) * settings.global_batch_size * method.answers_per_row
    pair_tokens = int(data.train.by_side("length").sum(1).max())  # 0 unless the rows are pairs
    min_tokens = max(len(input_tokens(longest)), pair_tokens)
    memory = MemoryBudget(
        policy, trial_loss, estimate.footprint, processes, longest, min_tokens, max_step_tokens, record
    )
    policy.tree_attention.kinds.clear()
    memory.choose(first_step, resuming=resumed_at is not None)
    # The probes ran without dropout, so only the memory trials show which attention kernel training uses.
    for path, kernel in ATTENTION_KERNELS.items():
        if path in policy.paths and all(kind.kernel != kernel for kind in policy.tree_attention.kinds):
            probed.fallbacks[path] = "the model has attention dropout"
            policy.use_paths([other for other in policy.paths if other != path])
    fast_paths = Choice(", ".join(policy.paths) or "none", f"each {MATCHES}")

    check = partial(compilation_fault, policy, longest, policy.packing, data.max_length, processes.any_rank)
    timing = TimingTrials(memory, first_step, plan.total_steps - (resumed_at or 0))
    compile = timing.tune(check)
    choices: dict[str, Choice[Any]] = {"packing": probed.packing, "fast_paths": fast_paths}
    choices |= memory.choices() | {"compile": compile}
    fallbacks = probed.fallbacks | ({COMPILED: timing.fault} if timing.fault else {})
    return Setup(memory, choices, fallbacks, probed.has_unused_weights)


def _module_name(weight_name: str) -> str:
    """A weight's module: `dt_proj` for `model.layers.0.mixer.dt_proj.lora_A.default.weight`."""
    return re.sub(r"\.(lora_.*|weight|bias)$", "", weight_name).rpartition(".")[2]


def _with_targets(step: Step) -> Step:
    """The step with a dummy answer for each bare prompt, so that a trial can take its loss."""
    groups = [[each if each.targets else each.with_answer([0]) for each in group] for group in step.groups]
    return replace(step, groups=groups)


def _max_step_tokens(split: Split, rows: int) -> int:
    """An upper bound on the tokens in a step of this many rows."""
    examples = rows * int(split.row_field("examples").max())
    return int(np.resize(np.sort(split.example_lengths)[::-1], examples).sum())
