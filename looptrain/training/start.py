"""Starting a run: a list of steps, each of which returns one of the parts that the loop needs."""

import os
import uuid
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from looptrain.autotune.memory_estimate import estimate_memory
from looptrain.autotune.setup import Setup, set_up
from looptrain.batching.plan import Plan
from looptrain.batching.prefetch import Prefetcher
from looptrain.checkpoint.load import Checkpoint, require_checkpoint
from looptrain.checkpoint.rank_agreement import own_copy, refuse_disagreement, refuse_unshared
from looptrain.checkpoint.save import CheckpointWriter
from looptrain.checkpoint.signature import Signature, refuse_changes, run_signature
from looptrain.checkpoint.state import TrainingState
from looptrain.config.load import as_toml
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.evaluation.answers import questions
from looptrain.methods import METHODS
from looptrain.model.assemble import assemble
from looptrain.model.base import Base
from looptrain.model.policy import Policy
from looptrain.reporting.preflight import preflight, print_short
from looptrain.reporting.reporter import Reporter
from looptrain.runtime.cpu_allocator import tune_cpu
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.stopping import StopRequests
from looptrain.storage.files import write_json, write_text
from looptrain.terminal import say, warn
from looptrain.training.ddp import wrap_in_ddp
from looptrain.training.optimizers import build_optimizers
from looptrain.training.run import Run

_PROMPTS_FOR_EXPORT_CHECKS = 8
Choices = dict[str, dict[str, Any]]  # each automatic choice's value and reason


def start_run(
    config: Config,
    folder: RunFolder,
    processes: Processes,
    stop: StopRequests,
    base: Base,
    data: PreparedData,
    checkpoint: Checkpoint | None,
) -> Run:
    """Build a new run, or one that continues from `checkpoint`. A collective."""
    settings, saved_in = config.train, folder.checkpoints(config.checkpoint)
    plan = Plan(data, settings)
    report = _announce_plan(config, base, data, plan, processes.is_sharded)
    checkpoint = _as_seen_by_this_rank(checkpoint, saved_in, processes)
    if processes.device.type == "cpu":
        tune_cpu(processes.is_sharded)
    policy, attention = assemble(config.model, config.lora, settings.seed, base, data, processes)
    signature = _checked_signature(run_signature(config, base, data), checkpoint, processes)
    if processes.is_main:
        folder.summary.mark_as_ours()

    steps_done = checkpoint.state.step if checkpoint else None
    setup = set_up(policy, settings, data, plan, steps_done, processes, folder.memory_record)
    choices = _announce_choices(processes, attention, setup)
    optimizers = build_optimizers(policy.model, settings)
    if checkpoint:
        state = _resume(checkpoint, policy, optimizers, plan)
    else:
        state = _begin(policy, settings.init_from, processes)
    wrap_in_ddp(policy, processes, setup.has_unused_weights)

    if processes.is_main:
        origin = _working_directory_from(folder.path)
        folder.summary.record_setup(plan.total_steps, choices, setup.fallbacks, signature, origin)
        _write_inputs(folder, config, data, report)
        setup.memory.write_record()
    return Run(
        config=config,
        processes=processes,
        stop=stop,
        data=data,
        plan=plan,
        prefetcher=Prefetcher(plan, processes.rank),
        method=METHODS["sft"](),
        policy=policy,
        weights=[weight for weight in policy.parameters() if weight.requires_grad],
        optimizers=optimizers,
        memory=setup.memory,
        checkpoints=CheckpointWriter(saved_in, config.checkpoint, processes, signature, checkpoint),
        reporter=Reporter(
            config,
            folder,
            run_id=state.run_id,
            step=state.step,
            evaluated_step=state.evaluated_step,
            total_steps=plan.total_steps,
            preflight=report,
            choices=choices,
        ),
        state=state,
    )


def sweep_trial() -> str | None:
    """The trial's id, where a W&B sweep agent started this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def _announce_plan(config: Config, base: Base, data: PreparedData, plan: Plan, sharded: bool) -> Any:
    """Print what will be trained, and return the report that `inspect --json` would print."""
    memory = None if sharded else estimate_memory(config, base, len(data.train.longest()))
    report = preflight(config, data, plan, memory)
    print_short(report)
    return report


def _as_seen_by_this_rank(
    found: Checkpoint | None, saved_in: Path, processes: Processes
) -> Checkpoint | None:
    """FSDP needs one checkpoint folder for all machines. Under DDP, each may have a copy of its own."""
    if processes.is_sharded:
        refuse_unshared(saved_in, processes)
        return found
    return own_copy(found, saved_in, processes) if found else None


def _checked_signature(
    signature: Signature, checkpoint: Checkpoint | None, processes: Processes
) -> Signature:
    """The signature, once it is known to match every other rank's and the checkpoint's."""
    refuse_disagreement(signature, processes)
    if checkpoint:
        refuse_changes(checkpoint.signature, signature, checkpoint.path)
    return signature


def _announce_choices(processes: Processes, attention: Choice[str], setup: Setup) -> Choices:
    for path, cause in setup.fallbacks.items():
        warn(f"{path} is off, so training may be slower: {cause}.")
    parallelism = "FSDP" if processes.is_sharded else "DDP" if processes.world_size > 1 else "alone"
    choices: dict[str, Choice[Any]] = {
        "device": processes.placement.device,
        "processes": Choice(processes.world_size, f"{parallelism}; CPU threads: {torch.get_num_threads()}"),
        "precision": processes.placement.precision,
        "attention": attention,
        **setup.choices,
    }
    for name, choice in choices.items():
        say(f"{name}: {choice.value} ({choice.reason})")
    return {name: asdict(choice) for name, choice in choices.items()}


def _resume(checkpoint: Checkpoint, policy: Policy, optimizers: list[Optimizer], plan: Plan) -> TrainingState:
    checkpoint.load(policy.model, optimizers)
    say(f"Resuming from {checkpoint.path}, at step {checkpoint.state.step} of {plan.total_steps}.")
    return checkpoint.state


def _begin(policy: Policy, init_from: str | None, processes: Processes) -> TrainingState:
    """The state at step 0, with the weights of another run's checkpoint if `init_from` names one."""
    state = TrainingState(run_id=sweep_trial() or processes.on_main(lambda: uuid.uuid4().hex[:12]))
    if init_from:
        require_checkpoint(Path(init_from), "Name a step-N folder as train.init_from.").load(policy.model)
    return state


def _working_directory_from(run_folder: Path) -> str | None:
    with suppress(ValueError):  # Windows has no relative path to another drive
        return os.path.relpath(Path.cwd(), run_folder.resolve())
    return None


def _write_inputs(folder: RunFolder, config: Config, data: PreparedData, report: dict[str, Any]) -> None:
    """Store what `chat`, `eval`, `export` and `report` need to know about the run's config and data."""
    write_text(folder.config, as_toml(config))
    write_json(folder.preflight, report)
    prompts = questions(data.eval if len(data.eval) else data.train, _PROMPTS_FOR_EXPORT_CHECKS)
    write_json(folder.prompts, [asdict(question) for question in prompts])
