"""Starting a run: a list of steps, each of which returns one of the parts that the loop needs."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from looptrain.batching.collators import Prefetcher
from looptrain.batching.plan import Plan
from looptrain.config.load import as_toml
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.evaluation.answers import questions
from looptrain.evaluation.evaluate import Evaluator
from looptrain.evaluation.forgetting import texts_of_file
from looptrain.evaluation.held_out_loss import in_chunks
from looptrain.evaluation.scorer import Scorer, holds_classes
from looptrain.methods import METHODS
from looptrain.methods.context import Context, Rows
from looptrain.methods.rewards import Rewards
from looptrain.model.assemble import Begun, assemble
from looptrain.model.base import Base
from looptrain.model.lora_targets import TOKEN_ROWS, trained_rows
from looptrain.model.policy import Policy
from looptrain.reporting.preflight import preflight, print_short
from looptrain.reporting.reporter import Reporter, StepRecorder
from looptrain.rollouts.probe import SAMPLER, probed_sampler
from looptrain.rollouts.sampler import GRAPHS, Sampler
from looptrain.runs.checkpoints.load import Checkpoint, has_expert_adapters, require_checkpoint
from looptrain.runs.checkpoints.rank_agreement import own_copy, refuse_disagreement, refuse_unshared
from looptrain.runs.checkpoints.save import CheckpointWriter
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runs.folder import RunFolder
from looptrain.runs.signature import (
    RATE_SEARCH,
    REWARDS,
    SCORE_CODE,
    Signature,
    changed_rewards,
    differences,
    refuse_changes,
    run_signature,
    with_chosen_rate,
)
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.runtime.stopping import StopRequests
from looptrain.runtime.torch_settings import tune_cpu
from looptrain.storage.files import atomic_file, write_json, write_text
from looptrain.storage.tables import PYTHON_ROWS
from looptrain.terminal import say, warn
from looptrain.training.ddp import wrap_in_ddp
from looptrain.training.eval_data import record_trained_rows
from looptrain.training.optimizers import build_optimizers
from looptrain.training.rate_search import TakeStep, choose_rate
from looptrain.training.resolve import refuse_unfit_start, signature_of_start
from looptrain.training.run import Run
from looptrain.training.tuning.estimates import estimate_memory
from looptrain.training.tuning.setup import Setup, set_up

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
    take_step: TakeStep,
) -> Run:
    """Build a new run, or one that continues from `checkpoint`. `take_step` is the loop's. A collective."""
    settings, saved_in = config.train, folder.checkpoints(config.checkpoint)
    if data.fault and not checkpoint:
        raise InputError(data.fault)
    plan = Plan(data, settings)
    report = _announce_plan(config, base, data, plan, processes.is_sharded)
    checkpoint = _as_seen_by_this_rank(checkpoint, saved_in, processes)
    if processes.device.type == "cpu":
        tune_cpu(returns_memory=processes.is_sharded)
    if not checkpoint:
        refuse_unfit_start(config, base)
    # A classifier's loss falls even if it names one class for every row, so its answers are always scored.
    is_classifier = config.method.name == "sft" and config.eval.samples and holds_classes(data)
    scores = config.eval.scores or (["accuracy"] if is_classifier else [])
    rewards = Rewards(config.method, data, plan.total_steps)
    if not checkpoint:
        processes.on_main(rewards.refuse_unusable)
    scorer, general_texts = Scorer(scores, data), None
    if isinstance(config.eval.forgetting, str) and (not checkpoint or checkpoint.state.evaluated_step < 0):
        general_texts = texts_of_file(config.eval.forgetting, config, base)
    begun = processes.on_main(lambda: _begun(folder, checkpoint, config))
    policy, loaded = assemble(config.model, config.lora, settings.seed, base, data, processes, begun)
    signature = run_signature(config, base, data) | {SCORE_CODE: scorer.digests, REWARDS: rewards.digests}
    signature[TOKEN_ROWS] = trained_rows(policy.model)
    signature = _checked_signature(signature, checkpoint, folder, processes)
    if processes.is_main:
        folder.summary.mark_as_ours()

    # The method comes first, so that a teacher takes its memory before the micro-batches are sized.
    load_start = cache(partial(_load_start, policy, settings.init_from))
    context = Context(
        config,
        data,
        processes,
        sampler=lambda: sampler,
        layout=lambda: setup.memory.layout,
        all_rows=partial(_all_rows, plan, data),
        reward=lambda samples, step: processes.on_main(lambda: rewards(samples, step)),
        load_start=load_start,
        stop_before=stop.raise_before,
        reference_file=folder.reference,
        is_resumed=checkpoint is not None,
    )
    method = METHODS[config.method.name](context)
    steps_done = checkpoint.state.step if checkpoint else None
    setup = set_up(policy, settings, config.method, data, plan, steps_done, processes, folder.memory_record)
    sampler, setup = _with_sampler(policy, setup, config, data, processes)
    policy.temperature = config.method.temperature or 1.0  # after the probes, which compare at 1
    choices = _announce_choices(processes, loaded, setup)
    method.begin(policy)
    optimizers = build_optimizers(policy.model, settings)
    if checkpoint:
        state = _resume(checkpoint, policy, optimizers, plan)
        if changed := changed_rewards(checkpoint.signature, signature):
            _forget_evaluations(changed, state, folder)
    else:
        load_start()
        state = TrainingState(run_id=sweep_trial() or processes.on_main(lambda: uuid.uuid4().hex[:12]))
    wrap_in_ddp(policy, processes, setup.has_unused_weights)

    run = Run(
        config=config,
        processes=processes,
        stop=stop,
        data=data,
        plan=plan,
        prefetcher=Prefetcher(plan, processes.rank),
        method=method,
        policy=policy,
        weights=[weight for weight in policy.parameters() if weight.requires_grad],
        optimizers=optimizers,
        learning_rate=0.0,
        evaluator=Evaluator(config, folder, data, method, sampler, scorer, general_texts),
        memory=setup.memory,
        checkpoints=CheckpointWriter(saved_in, config.checkpoint, processes, signature, checkpoint),
        reporter=StepRecorder(),
        state=state,
    )
    # The rate goes into the signature, the stored config and the trackers, so those wait for its trials.
    if signature["settings"]["train.learning_rate"] == "auto":
        signature = with_chosen_rate(signature, choose_rate(run, take_step))
    rate = signature["settings"]["train.learning_rate"]
    if search := signature.get(RATE_SEARCH):
        say(f"learning_rate: {rate:g} ({search['reason']})")
        choices["learning_rate"] = {"value": rate, "reason": search["reason"]}
        config = config.model_copy(update={"train": settings.model_copy(update={"learning_rate": rate})})

    if processes.is_main:
        origin = _working_directory_from(folder.path)
        folder.summary.record_setup(plan.total_steps, choices, setup.fallbacks, signature, origin)
        _write_inputs(folder, config, data, report)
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
        preflight=report,
        choices=choices,
    )
    writer = CheckpointWriter(saved_in, config.checkpoint, processes, signature, checkpoint)
    return replace(run, config=config, learning_rate=rate, checkpoints=writer, reporter=reporter)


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


def _begun(folder: RunFolder, checkpoint: Checkpoint | None, config: Config) -> Begun | None:
    if checkpoint:
        summary, rows = folder.summary.read(), checkpoint.signature.get(TOKEN_ROWS, [])
        return Begun(True, not summary or summary.packs_experts, has_expert_adapters(checkpoint.path), rows)
    if start := config.train.init_from:
        rows = signature_of_start(config).get(TOKEN_ROWS, [])
        return Begun(False, True, has_expert_adapters(Path(start).expanduser()), rows)
    return None


def _checked_signature(
    signature: Signature, checkpoint: Checkpoint | None, folder: RunFolder, processes: Processes
) -> Signature:
    """The signature, once it matches every other rank's and the checkpoint's, with any rate chosen before."""
    refuse_disagreement(signature, processes)
    if checkpoint:
        refuse_changes(checkpoint.signature, signature, checkpoint.path)
        return with_chosen_rate(signature, checkpoint.signature.get(RATE_SEARCH))
    # A start that was killed before its first checkpoint may have chosen the rate for these very settings.
    earlier = processes.on_main(lambda: summary.learning if (summary := folder.summary.read()) else {})
    recalled = with_chosen_rate(signature, earlier.get(RATE_SEARCH))
    return recalled if RATE_SEARCH in recalled and not differences(earlier, recalled, "", "") else signature


def _with_sampler(
    policy: Policy, setup: Setup, config: Config, data: PreparedData, processes: Processes
) -> tuple[Sampler, Setup]:
    """The sampler, and the setup with its outcome added. A run that generates nothing skips its probe."""
    stop_ids, settings = data.prompting.stop_token_ids, config.eval
    shows_answers = len(data.eval) and (settings.samples or settings.scores or settings.forgetting is True)
    budget = setup.memory.cache_budget()
    if not (shows_answers or config.method.samples_answers):
        return Sampler(policy, processes, stop_ids, budget, "it was not probed"), setup
    sampler, fallbacks = probed_sampler(policy, processes, stop_ids, budget), dict(setup.fallbacks)
    graphs = ", as CUDA graphs" if sampler.use_graphs else ""
    choice = Choice("tree", f"matches `generate`{graphs}; a cache of up to {budget.limit / 1e9:.1f} GB")
    if sampler.fault:
        choice = Choice("generate", sampler.fault)
        if policy.packing == "tree":  # the lack of the tree is warned of already
            fallbacks[SAMPLER] = sampler.fault
    if sampler.graph_fault:
        fallbacks[GRAPHS] = sampler.graph_fault
    return sampler, replace(setup, choices=setup.choices | {"sampler": choice}, fallbacks=fallbacks)


def _announce_choices(processes: Processes, loaded: dict[str, Choice[str]], setup: Setup) -> Choices:
    for path, cause in setup.fallbacks.items():
        warn(f"{path} is off, so training may be slower: {cause}.")
    parallelism = "FSDP" if processes.is_sharded else "DDP" if processes.world_size > 1 else "alone"
    choices: dict[str, Choice[Any]] = {
        "device": processes.placement.device,
        "processes": Choice(processes.world_size, f"{parallelism}; CPU threads: {torch.get_num_threads()}"),
        "precision": processes.placement.precision,
        **loaded,
        **setup.choices,
    }
    for name, choice in choices.items():
        say(f"{name}: {choice.value} ({choice.reason})")
    return {name: asdict(choice) for name, choice in choices.items()}


def _resume(checkpoint: Checkpoint, policy: Policy, optimizers: list[Optimizer], plan: Plan) -> TrainingState:
    checkpoint.load(policy.model, optimizers)
    say(f"Resuming from {checkpoint.path}, at step {checkpoint.state.step} of {plan.total_steps}.")
    return checkpoint.state


def _forget_evaluations(changed: list[str], state: TrainingState, folder: RunFolder) -> None:
    """Figures under the old rewards must neither pick the best checkpoint nor give a verdict."""
    warn(
        f"these rewards have changed: {', '.join(changed)}. The best checkpoint is chosen anew from here, "
        "and the verdict is left to `looptrain eval`."
    )
    state.best_eval, state.evals_since_best = None, 0
    folder.measurement(0).unlink(missing_ok=True)


def _load_start(policy: Policy, init_from: str | None) -> None:
    """A policy that was just built has its starting weights, unless `init_from` names a checkpoint."""
    if init_from:
        remedy = "Name a step-N folder as train.init_from."
        require_checkpoint(Path(init_from).expanduser(), remedy).load(policy.model)


def _all_rows(plan: Plan, data: PreparedData) -> Iterator[Rows]:
    """Each step's rows, without the steps that only repeat rows, and then the held-out ones."""
    seen = np.zeros(len(data.train), bool)
    for rows in map(plan.rows, range(1, plan.total_steps + 1)):
        if not seen[rows].all():
            seen[rows] = True
            yield Rows(data.train, rows)
    yield from in_chunks(data.eval)


def _working_directory_from(run_folder: Path) -> str | None:
    with suppress(ValueError):  # Windows has no relative path to another drive
        return os.path.relpath(Path.cwd(), run_folder.resolve())
    return None


def _write_inputs(folder: RunFolder, config: Config, data: PreparedData, report: dict[str, Any]) -> None:
    """Store what `chat`, `eval`, `export` and `report` need to know about the run's config and data."""
    given, kept = Path(config.data.path or ""), folder.path / PYTHON_ROWS
    if given.name == PYTHON_ROWS and given.resolve() != kept.resolve():  # the cache may be emptied
        with atomic_file(kept) as draft:
            shutil.copyfile(given, draft)
        config = config.model_copy(update={"data": config.data.model_copy(update={"path": str(kept)})})
    write_text(folder.config, as_toml(config))
    write_json(folder.preflight, report)
    prompts = questions(data.eval if len(data.eval) else data.train, _PROMPTS_FOR_EXPORT_CHECKS)
    write_json(folder.prompts, [asdict(question) for question in prompts])
