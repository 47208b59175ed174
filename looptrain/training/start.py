"""Starting a run: building the parts that the loop needs, in the order in which they depend on each other."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from looptrain.batching.plan import Plan
from looptrain.config.load import as_toml, with_settings
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.prompting import Task
from looptrain.errors import InputError
from looptrain.evaluation.answers import questions_for_export_checks, rows_for_export_checks
from looptrain.evaluation.evaluate import Evaluator
from looptrain.evaluation.forgetting import texts_of_file
from looptrain.evaluation.images import set_up_images
from looptrain.evaluation.measurement import in_chunks
from looptrain.evaluation.scorer import Scorer, default_scores
from looptrain.evaluation.task import find_task
from looptrain.methods.build import begin_method
from looptrain.methods.context import Context, Rows
from looptrain.methods.method import Method
from looptrain.methods.reference import ReferenceFile
from looptrain.methods.rewards import judge_of
from looptrain.model.assemble import CheckpointLayout, assemble
from looptrain.model.lora_targets import trained_rows
from looptrain.model.policy import Policy
from looptrain.reporting.preflight import preflight, print_short, weights_fault
from looptrain.reporting.reporter import Reporter
from looptrain.rollouts.probe import SAMPLER, probed_sampler
from looptrain.rollouts.sampler import GRAPHS, Sampler
from looptrain.runs.checkpoints.load import Checkpoint, has_expert_adapters, require_checkpoint
from looptrain.runs.checkpoints.save import CheckpointWriter
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runs.folder import RunFolder
from looptrain.runs.predictions import write_prompts
from looptrain.runs.signature import Signature
from looptrain.runs.stored import StoredRun
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.stopping import StopRequests
from looptrain.runtime.torch_settings import tune_cpu
from looptrain.storage.files import atomic_file, write_json, write_text
from looptrain.terminal import say, warn
from looptrain.training.ddp import wrap_in_ddp
from looptrain.training.eval_data import record_trained_rows
from looptrain.training.optimizers import build_optimizers
from looptrain.training.resolve import Resolved, refuse_unfit_start, signature_of_start
from looptrain.training.resume_checks import (
    own_copy,
    refuse_changes,
    refuse_disagreement,
    refuse_unshared,
    run_signature,
)
from looptrain.training.run import Callbacks, Run
from looptrain.training.tuning.estimates import MemoryEstimate, place_weights
from looptrain.training.tuning.setup import Setup, set_up_policy


def start_run(
    resolved: Resolved,
    data: PreparedData,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    processes: Processes,
    stop: StopRequests,
) -> Run:
    """Build a new run, or one that continues from `checkpoint`. Call it on every rank."""
    config, method, base = resolved.config, resolved.method, resolved.base
    settings, saved_in = config.train, folder.checkpoints(config.checkpoint)

    # First, the checks that need no model weights.
    if not checkpoint and (fault := data.fault or weights_fault(data, settings.global_batch_size)):
        raise InputError(fault)
    plan = Plan(data, settings)
    estimate = place_weights(config, base, data, processes)
    report = preflight(config, method, data, plan, estimate.as_dict())
    print_short(report)
    if processes.is_sharded:  # every rank writes into this folder; under DDP, each machine may have a copy
        refuse_unshared(saved_in, processes)
    elif checkpoint:
        checkpoint = own_copy(checkpoint, saved_in, processes)
    method.setup(config, data)
    if not checkpoint:
        refuse_unfit_start(config, base)
        processes.on_main(method.refuse_unusable_rows)
    callbacks = Callbacks(settings.callbacks, processes)
    # A run of format 1 has measured its start by generated answers, and must end in the same way.
    task = Task() if data.stored_format == 1 else find_task(config, data)
    scorer, general_texts = Scorer(default_scores(config, data, task), data, judge_of(config)), None
    if task.labels:
        say(f"The answers are {len(task.labels):,} classes. For free answers, set eval.classes = false.")
    if isinstance(config.eval.forgetting, str) and (not checkpoint or checkpoint.state.evaluated_step < 0):
        general_texts = texts_of_file(config.eval.forgetting, config, base)

    # Load the model, and check that this is the same run on every rank and in the checkpoint.
    if processes.device.type == "cpu":
        tune_cpu(returns_memory=processes.is_sharded)
    layout = processes.on_main(lambda: _checkpoint_layout(folder, checkpoint, config))
    policy, loading_choices = assemble(
        config.model, config.lora, settings.seed, base, data, processes, layout, config.images.train_tower
    )
    further = {
        "has_auto_rate": checkpoint.signature.has_auto_rate if checkpoint else resolved.has_auto_rate,
        "scores": scorer.digests,
        "rewards": method.code_digests,
        "token_rows": trained_rows(policy.model),
    }
    signature = run_signature(config, base, data).model_copy(update=further)
    refuse_disagreement(signature, processes)
    if checkpoint:
        refuse_changes(checkpoint.signature, signature, checkpoint.path)
    if processes.is_main:
        folder.summary_file.mark_as_ours()

    loading_choices |= set_up_images(
        policy, base, data, _rows_to_show(plan, data), config.images, processes, stop.raise_before
    )

    # Choose the fast paths and the micro-batch size for this machine.
    resumed_at = checkpoint.state.step if checkpoint else None
    setup, sampler = fit_to_machine(
        policy, method, estimate, data, plan, resumed_at, processes, folder.memory_record
    )
    choices = _announce_choices(processes, loading_choices, setup)
    if resolved.has_auto_rate:
        choices["learning_rate"] = {
            "value": config.learning_rate,
            "reason": "from the model's width and the method",
        }

    # The method sees the starting weights, and only then are the checkpoint's loaded.
    if settings.init_from and not (checkpoint and config.method.is_supervised):
        remedy = "Name a step-N folder as train.init_from."
        require_checkpoint(Path(settings.init_from).expanduser(), remedy).load(policy.model)
    reference_file = ReferenceFile(folder.reference, checkpoint is not None, stop.raise_before)
    begin_method(method, policy, _all_rows(plan, data), reference_file)
    optimizers = build_optimizers(policy.model, settings)
    if checkpoint:
        checkpoint.load(policy.model, optimizers)
        state = checkpoint.state
        say(f"Resuming from {checkpoint.path}, at step {state.step} of {plan.total_steps}.")
        _forget_outdated_evaluations(checkpoint.signature, signature, state, folder)
    else:
        state = TrainingState(run_id=sweep_trial() or processes.on_main(lambda: uuid.uuid4().hex[:12]))
    wrap_in_ddp(policy, processes, setup.has_unused_weights)

    # Write the run folder, and start the trackers.
    if processes.is_main:
        origin = _working_directory_from(folder.path)
        folder.summary_file.record_setup(plan.total_steps, choices, setup.fallbacks, signature, origin)
        _write_inputs(folder, config, data, asdict(report))
        write_json(folder.task_file, asdict(task))
        if not (checkpoint and folder.trained_rows.exists()):
            record_trained_rows(folder, config, data)
        setup.memory.write_record()
    reporter = Reporter(
        config,
        folder,
        run_id=state.run_id,
        step=state.step,
        evaluated_step=state.evaluated_step,
        total_steps=plan.total_steps,
        preflight=asdict(report),
        choices=choices,
    )
    return Run(
        config=config,
        processes=processes,
        stop=stop,
        data=data,
        plan=plan,
        method=method,
        policy=policy,
        weights=[weight for weight in policy.parameters() if weight.requires_grad],
        optimizers=optimizers,
        learning_rate=float(config.learning_rate),
        evaluator=Evaluator(config, folder, data, method, sampler, scorer, task, general_texts),
        memory=setup.memory,
        checkpoints=CheckpointWriter(saved_in, config.checkpoint, processes, signature, checkpoint),
        reporter=reporter,
        callbacks=callbacks,
        state=state,
    )


def fit_to_machine(
    policy: Policy,
    method: Method,
    estimate: MemoryEstimate,
    data: PreparedData,
    plan: Plan,
    resumed_at: int | None,
    processes: Processes,
    memory_record: Path,
) -> tuple[Setup, Sampler]:
    """Probe and tune the policy with the method's loss, and attach the method. Call it on every rank."""
    config = estimate.footprint.config
    method.load_models(processes)
    setup = set_up_policy(
        policy, estimate, data, plan, resumed_at, processes, memory_record, method.trial_loss
    )
    sampler, setup = _with_sampler(policy, setup, config, data, processes)
    method.attach(
        policy, Context(config, data, processes, sampler, lambda: setup.memory.layout, plan.total_steps)
    )
    return setup, sampler


def sweep_trial() -> str | None:
    """The trial's id, where a W&B sweep agent started this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def _checkpoint_layout(
    folder: RunFolder, checkpoint: Checkpoint | None, config: Config
) -> CheckpointLayout | None:
    """What the model must be built with, so that the checkpoint which it continues from fits it."""
    if checkpoint:
        run, rows = StoredRun.at(folder.path), checkpoint.signature.token_rows
        return CheckpointLayout(
            True, not run or run.summary.packs_experts, has_expert_adapters(checkpoint.path), rows
        )
    if start := config.train.init_from:
        rows = signature.token_rows if (signature := signature_of_start(config)) else []
        return CheckpointLayout(False, True, has_expert_adapters(Path(start).expanduser()), rows)
    return None


def _with_sampler(
    policy: Policy, setup: Setup, config: Config, data: PreparedData, processes: Processes
) -> tuple[Sampler, Setup]:
    """Build the sampler, and record its choices in the setup. It is probed only if the run generates."""
    stop_ids, settings = data.prompting.stop_token_ids, config.eval
    shows_answers = len(data.eval) and (settings.samples or settings.scores or settings.forgetting is True)
    budget = setup.memory.cache_budget()
    if not (shows_answers or config.method.sampled_tokens):
        return Sampler(policy, processes, stop_ids, budget, "it was not probed"), setup
    sampler, fallbacks = probed_sampler(policy, processes, stop_ids, budget), dict(setup.fallbacks)
    graphs = ", as CUDA graphs" if sampler.use_graphs else ""
    choice = Choice("tree", f"matches `generate`{graphs}; a cache of up to {budget.limit / 1e9:.1f} GB")
    if sampler.fault:
        choice = Choice("generate", sampler.fault)
        if policy.packing == "tree":  # without the tree, there is a warning already
            fallbacks[SAMPLER] = sampler.fault
    if sampler.graph_fault:
        fallbacks[GRAPHS] = sampler.graph_fault
    return sampler, replace(setup, choices=setup.choices | {"sampler": choice}, fallbacks=fallbacks)


def _announce_choices(
    processes: Processes, loaded: dict[str, Choice[str]], setup: Setup
) -> dict[str, dict[str, Any]]:
    """Print what a user might act on. Returns every choice's value and reason, for summary.json."""
    for path, cause in setup.fallbacks.items():
        warn(f"{path} is off, so training may be slower: {cause}.")
    parallelism = "FSDP" if processes.is_sharded else "DDP" if processes.world_size > 1 else "alone"
    choices: dict[str, Choice[Any]] = {
        "device": processes.placement.device,
        "processes": Choice(processes.world_size, f"{parallelism}; CPU threads: {torch.get_num_threads()}"),
        "precision": processes.placement.precision,
        "offload_weights": Choice(processes.offloads_weights, "from the config and the memory estimate"),
        **loaded,
        **setup.choices,
    }
    ranks = f", with {processes.world_size} processes ({parallelism})" if processes.world_size > 1 else ""
    say(f"Training on {choices['device'].value} in {choices['precision'].value}{ranks}.")
    on_host = {"the layers' inputs": choices["offload"], "the frozen weights": choices["offload_weights"]}
    if offloaded := [what for what, choice in on_host.items() if choice.value]:
        say(f"To save device memory, {' and '.join(offloaded)} are kept in host memory, which is slower.")
    return {name: asdict(choice) for name, choice in choices.items()}


def _forget_outdated_evaluations(
    saved: Signature, now: Signature, state: TrainingState, folder: RunFolder
) -> None:
    """Drop evaluations made with other rewards or another loss, so they pick no best step or verdict."""
    before, after = saved.rewards, now.rewards
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        warn(
            f"these rewards or losses have changed: {', '.join(changed)}. The best step is chosen again "
            "from here, and the verdict is left to `looptrain eval`."
        )
        state.best_eval, state.evals_since_best, state.loss_changed = None, 0, True
        folder.measurement(0).unlink(missing_ok=True)


def _all_rows(plan: Plan, data: PreparedData) -> Iterator[Rows]:
    """Each step's rows, without the steps that only repeat rows, and then the eval rows."""
    seen = np.zeros(len(data.train), bool)
    for rows in map(plan.rows, range(1, plan.total_steps + 1)):
        if not seen[rows].all():
            seen[rows] = True
            yield Rows(data.train, rows)
    yield from in_chunks(data.eval)


def _rows_to_show(plan: Plan, data: PreparedData) -> Iterator[Rows]:
    """The rows whose images the run needs: those of its steps and evaluations, and those of its trials."""
    yield from _all_rows(plan, data)
    yield Rows(data.train, [data.train.longest_row()])
    yield Rows(*rows_for_export_checks(data))


def _working_directory_from(run_folder: Path) -> str | None:
    with suppress(ValueError):  # Windows has no relative path to another drive
        return os.path.relpath(Path.cwd(), run_folder.resolve())
    return None


def _write_inputs(folder: RunFolder, config: Config, data: PreparedData, report: dict[str, Any]) -> None:
    """Store what `chat`, `eval`, `export` and `report` need to know about the run's config and data."""
    given, kept = Path(config.data.path or ""), folder.python_rows
    if given.name == kept.name and given.resolve() != kept.resolve():  # the cache may be emptied
        with atomic_file(kept) as draft:
            shutil.copyfile(given, draft)
        config = with_settings(config, {"data.path": str(kept)})
    write_text(folder.config_file, as_toml(config))
    write_json(folder.preflight_file, report)
    write_prompts(folder, list(map(asdict, questions_for_export_checks(data))))
