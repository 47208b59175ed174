"""The one place that builds everything that the loop needs."""

import os
import uuid
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from looptrain.autotune.memory_budget import MemoryBudget
from looptrain.autotune.memory_estimate import estimate_memory
from looptrain.autotune.setup import set_up
from looptrain.batching.collators import collate
from looptrain.batching.plan import Plan
from looptrain.batching.prefetch import Prefetcher
from looptrain.checkpoint.load import Checkpoint, require_checkpoint
from looptrain.checkpoint.rank_agreement import own_copy, refuse_disagreement, refuse_unshared
from looptrain.checkpoint.save import CheckpointWriter
from looptrain.checkpoint.signature import refuse_changes, run_signature
from looptrain.checkpoint.state import TrainingState
from looptrain.config.load import as_toml
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.evaluation.answers import questions
from looptrain.model.assemble import assemble
from looptrain.model.base import Base
from looptrain.model.policy import Policy
from looptrain.reporting.preflight import preflight, print_short
from looptrain.reporting.reporter import Reporter
from looptrain.runtime.cpu_allocator import tune_cpu
from looptrain.runtime.device import Choice
from looptrain.runtime.memory import reclaim_memory
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.stopping import StopRequests
from looptrain.storage.files import write_json, write_text
from looptrain.terminal import say, warn
from looptrain.training.optimizers import build_optimizers

_PROMPTS_FOR_EXPORT_CHECKS = 8


@dataclass
class Run:
    config: Config
    folder: RunFolder
    processes: Processes
    stop: StopRequests
    data: PreparedData
    plan: Plan
    feed: Prefetcher
    policy: Policy
    wrapped: nn.Module  # the objective under DDP, where there are several unsharded processes
    weights: list[nn.Parameter]  # the trained ones, listed once since a walk over the model is slow
    optimizers: list[Optimizer]
    memory: MemoryBudget
    checkpoints: CheckpointWriter
    reporter: Reporter
    state: TrainingState
    updating: bool = False  # while set, the weights belong to no step and must not be saved

    def begin_save(self) -> None:
        """Training may go on while the disk catches up."""
        self.reporter.flush()  # or a power cut could leave a checkpoint without the history up to it
        self.checkpoints.begin(self.state, self.policy.model, self.optimizers)

    def save(self) -> None:
        self.begin_save()
        self.checkpoints.wait_until_durable()

    def release_model(self) -> None:
        """Make room for an export, which loads the result as any user would."""
        self.updating = True
        self.optimizers.clear()
        self.processes.accelerator.free_memory()  # it holds DDP's wrapper too
        del self.policy, self.wrapped, self.weights, self.memory
        reclaim_memory(self.processes.device)

    def summarize(self, status: str, **more: Any) -> None:
        if self.processes.is_main:
            self.folder.update_summary(status=status, **self.state.outline(), **more)


def checkpoint_folder(config: Config, folder: RunFolder) -> Path:
    return Path(config.checkpoint.dir).expanduser() if config.checkpoint.dir else folder.path / "checkpoints"


def sweep_trial() -> str | None:
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def build_run(
    config: Config,
    folder: RunFolder,
    processes: Processes,
    stop: StopRequests,
    base: Base,
    data: PreparedData,
    resumed: Checkpoint | None,
) -> Run:
    train, plan, longest = config.train, Plan(data, config), data.train.longest()
    sharded = train.sharding == "fsdp" and processes.world_size > 1
    report = preflight(config, data, plan, None if sharded else estimate_memory(config, base, len(longest)))
    print_short(report)
    saved_in = checkpoint_folder(config, folder)
    if sharded:
        refuse_unshared(saved_in, processes)
    elif resumed:
        resumed = own_copy(resumed, saved_in, processes)

    if processes.device.type == "cpu":
        tune_cpu(sharded)
    policy, attention = assemble(config, base, data, processes.placement, processes.device, sharded)
    signature = run_signature(config, base, data)
    refuse_disagreement(signature, processes)
    if resumed:
        refuse_changes(resumed.signature, signature, resumed.path)
    if processes.is_main and not folder.read_summary():  # from here on, the folder is known as ours
        folder.update_summary(status="starting", step=0)
    steps_left = plan.total_steps - (resumed.state.step if resumed else 0)
    setup = set_up(
        policy, train, data, plan.step(1), steps_left, processes, folder.memory_record, resumed is not None
    )
    for path, cause in setup.fallbacks.items():
        warn(f"{path} is off, so training may be slower: {cause}.")
    memory = setup.memory
    together = "FSDP" if sharded else "DDP" if processes.world_size > 1 else "alone"
    choices = _announced(
        device=processes.placement.device,
        processes=Choice(processes.world_size, f"{together}; CPU threads: {torch.get_num_threads()}"),
        precision=processes.placement.precision,
        attention=attention,
        **setup.choices,
    )

    optimizers = build_optimizers(policy.model, train)
    checkpoints = CheckpointWriter(saved_in, config.checkpoint, processes, sharded, signature)
    if resumed:
        resumed.load(policy.model, optimizers)
        state, checkpoints.saved = resumed.state, replace(resumed.state)
        say(f"Resuming from {resumed.path}, at step {state.step} of {plan.total_steps}.")
    else:
        state = TrainingState(run_id=sweep_trial() or processes.on_main(lambda: uuid.uuid4().hex[:12]))
    if train.init_from and not resumed:
        start = require_checkpoint(Path(train.init_from), "Name a step-N folder as train.init_from.")
        start.load(policy.model)
    wrapped = policy if sharded else _replicate(policy, processes, setup.has_unused_weights)

    if processes.is_main:
        folder.update_summary(
            total_steps=plan.total_steps,
            choices=choices,
            fallbacks=setup.fallbacks,
            learning=signature,
            error=None,
        )
        _describe(folder, config, data, report)
        memory.write_record()
    reporter = Reporter(
        config,
        folder,
        run_id=state.run_id,
        step=state.step,
        evaluated_step=state.evaluated_step,
        total_steps=plan.total_steps,
        preflight=report,
        choices=choices,
    )
    return Run(
        config=config,
        folder=folder,
        processes=processes,
        stop=stop,
        data=data,
        plan=plan,
        feed=Prefetcher(plan, processes.rank),
        policy=policy,
        wrapped=wrapped,
        weights=[weight for weight in policy.parameters() if weight.requires_grad],
        optimizers=optimizers,
        memory=memory,
        checkpoints=checkpoints,
        reporter=reporter,
        state=state,
    )


def _announced(**choices: Choice[Any]) -> dict[str, dict[str, Any]]:
    for name, choice in choices.items():
        say(f"{name}: {choice.value} ({choice.reason})")
    return {name: asdict(choice) for name, choice in choices.items()}


def _describe(folder: RunFolder, config: Config, data: PreparedData, report: dict[str, Any]) -> None:
    """Write what the other commands need to know of this run."""
    with suppress(ValueError):  # Windows has no relative path to another drive
        folder.update_summary(working_directory=os.path.relpath(Path.cwd(), folder.path.resolve()))
    write_text(folder.config, as_toml(config))
    write_json(folder.preflight, report)
    checked = questions(data.eval if len(data.eval) else data.train, _PROMPTS_FOR_EXPORT_CHECKS)
    write_json(folder.prompts, [asdict(question) for question in checked])


def _replicate(policy: Policy, processes: Processes, has_unused_weights: bool) -> nn.Module:
    if processes.world_size == 1:
        return policy
    processes.ddp.find_unused_parameters = has_unused_weights
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="`broadcast_buffers`")  # Accelerate lacks its new name
        wrapped: nn.Module = processes.accelerator.prepare_model(policy)
    # DDP regroups its buckets after its first pass, which changes the order of its sums. With that pass
    # made here, a resumed step adds up exactly as it would have in the unbroken run.
    wrapped(collate([], "padded").to(policy.device)).total.backward()
    policy.zero_grad()
    return wrapped
