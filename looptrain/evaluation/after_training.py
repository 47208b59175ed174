"""For `looptrain eval`: a run's result beside its base model, or beside another run's."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS, Layout
from looptrain.config.schema import SCORES, Config
from looptrain.data.prepare import PreparedData
from looptrain.data.store.overlap import Digests, is_overlapping
from looptrain.errors import InputError, NotFiniteError
from looptrain.evaluation.answers import answer_rows
from looptrain.evaluation.common_rows import on_common_rows, with_row_keys_of, with_rows
from looptrain.evaluation.compare import Comparison, compare
from looptrain.evaluation.forgetting import (
    BaseOnText,
    measure_forgetting,
    own_answers,
    predict_as_base,
    texts_of_file,
)
from looptrain.evaluation.held_out_loss import in_chunks, measure_loss
from looptrain.evaluation.held_out_rows import HeldOutRows
from looptrain.evaluation.measurement import Measurement
from looptrain.evaluation.row_results import row_results, worst_answers
from looptrain.evaluation.scorer import Scorer, holds_classes
from looptrain.evaluation.verdict import with_verdict
from looptrain.methods.build import begin_method
from looptrain.methods.context import Context
from looptrain.methods.method import Method, logged_means
from looptrain.model.base import find_base
from looptrain.model.lora import load_adapter
from looptrain.rollouts.probe import inference_sampler
from looptrain.rollouts.sampler import Sampler
from looptrain.runs.history import evaluated_steps
from looptrain.runs.result import load_checked_result, read_format, trained_prompts
from looptrain.runs.stored import StoredRun
from looptrain.runtime.device import configured
from looptrain.runtime.memory import reclaim_memory
from looptrain.runtime.processes import Processes
from looptrain.terminal import say, warn
from looptrain.user_code import is_loadable


@dataclass(frozen=True)
class Side:
    """One of the two models, with the rows as its run tokenizes them."""

    folder: StoredRun
    data: PreparedData
    trained: Digests  # of the rows that its run was trained on
    warnings: Sequence[str] = ()  # about those rows
    is_base: bool = False
    start: StoredRun | None = None  # the checkpoint that stands in for the base


@dataclass(frozen=True)
class Options:
    scores: Sequence[Any] | None = None  # None for the run's own, or else all that suit the rows
    limit: int | None = None
    max_new_tokens: int | None = None
    forgetting: bool | str = True  # as the setting
    on_own_rows: bool = True  # the rows are the run's own


def evaluate_sides(
    before: Side, after: Side, config: Config, method: Method, options: Options, processes: Processes
) -> tuple[Comparison, list[dict[str, Any]]]:
    """The comparison with its verdict, and each row's result. One model is loaded at a time. A collective."""
    if config.train.precision == before.folder.config.train.precision == "fp32":  # for a teacher too
        processes.placement = replace(processes.placement, precision=configured("fp32"))
    notes: list[str] = []
    is_supervised = config.method.is_supervised
    if before.is_base and (start := config.starting_point):
        own = f"This run started from {start}. To compare with that, give it to `eval` first."
        notes.append(own if is_supervised else f"Here the base is what this run started from: {start}")
    if not before.is_base and not (is_supervised and before.folder.config.method.is_supervised):
        if before.data.tokenizer.get_vocab() != after.data.tokenizer.get_vocab():
            raise InputError("These runs have different tokenizers. Evaluate each by itself.")
        before = replace(before, data=after.data)
        notes.append(
            f"Both are measured by the method of {after.folder.name}, on rows that the first may know."
        )
    elif not before.is_base:
        ours, theirs, notes = on_common_rows(before.data, after.data)
        before, after = replace(before, data=ours), replace(after, data=theirs)
    if options.limit:
        before, after = (
            replace(side, data=with_rows(side.data, side.data.eval.spread(options.limit)))
            for side in (before, after)
        )
    scores = _default_scores(config, after.data) if options.scores is None else options.scores
    scorer = Scorer(scores, after.data)
    count = (options.limit or config.eval.score_rows) if scores else 0
    if not scores and options.scores is None and config.method.row_kind != "prompts":
        count = config.eval.samples  # as in training, to see whether the answers still stop
    limit = options.max_new_tokens or config.eval.max_new_tokens
    texts = None
    if isinstance(options.forgetting, str):
        texts = texts_of_file(options.forgetting, config, find_base(config.model))

    measured, metrics, forgetting, drop = [], [], None, None
    method.setup(config, after.data)
    method.load_models(processes)
    of_base: list[BaseOnText] = []
    for side in before, after:
        name = "the base model" if side.is_base else side.folder.name
        say(f"Measuring {name} on {len(side.data.eval):,} rows.")
        sampler = _sampler(side, config, processes)
        layout = _layout(sampler)
        method.attach(
            sampler.policy, Context(config, side.data, processes, sampler, partial(_layout, sampler))
        )
        if side is before:  # the first model is the reference of both
            begin_method(method, sampler.policy, in_chunks(side.data.eval))
        groups = measure_loss(sampler.policy, method, side.data.eval, layout, processes)
        if not all(math.isfinite(group.sums["loss"]) for group in groups):
            raise NotFiniteError(f"The loss of {name} is not finite. Its weights may be damaged.")
        answers = answer_rows(sampler, side.data, count, limit, scorer.needs_calls, lets_finish=True)
        metrics.append(logged_means("eval", groups, method, side.data.sources))
        measured.append(
            Measurement.of(groups, answers, limit, method.metric.name if method.metric else "loss")
        )
        drop = method.chosen_drop(metrics[0], metrics[-1])
        if side.is_base and options.forgetting:
            texts = texts or own_answers(sampler, read_format(side.folder), trained_prompts(side.folder))
            of_base = predict_as_base(sampler.policy, texts)
        elif of_base:
            forgetting = measure_forgetting(sampler.policy, of_base)
        del sampler, method.context
        reclaim_memory(processes.device)
    first, second = with_row_keys_of(measured[0], before.data, after.data), measured[1]

    def conclude() -> tuple[Comparison, list[dict[str, Any]]]:
        overlaps = is_overlapping(before.trained, before.data.eval)
        overlaps |= is_overlapping(after.trained, after.data.eval)
        comparison = compare(first, second, scorer, HeldOutRows.of(after.data, overlaps))
        if drop is not None:
            comparison["chosen_drop"] = drop
        tried = [_steps_tried(side) if options.on_own_rows else 1 for side in (before, after)]
        may_guess = is_supervised and scorer.is_empty and bool(scorer.classes)
        comparison = with_verdict(comparison, notes, tried, may_guess)
        rows = row_results(first, second, scorer, after.data)
        comparison["warnings"] += dict.fromkeys([*before.warnings, *after.warnings])
        comparison |= {"worst": worst_answers(rows)}
        comparison |= {"forgetting": forgetting} if forgetting else {}
        return comparison | (
            {} if before.is_base else {"runs": [before.folder.name, after.folder.name]}
        ), rows

    return processes.on_main(conclude)


def _default_scores(config: Config, data: PreparedData) -> list[str]:
    own = config.eval.scores
    if absent := [name.rpartition(":")[2] for name in own if not is_loadable(name)]:
        warn(f"{', '.join(absent)} was given as a Python function. To use it, add --scores FILE.py:NAME.")
    unsuited = ("token_f1", "rouge_l") if holds_classes(data) else ("accuracy", "macro_f1")
    suited = [name for name in SCORES if name not in ("f1", *unsuited) and config.method.is_supervised]
    return list(filter(is_loadable, own)) or suited


def _steps_tried(side: Side) -> int:
    """From how many steps the held-out rows picked these weights."""
    summary = side.folder.summary
    is_best = not side.is_base and (summary.best_eval or {}).get("step") == summary.final_step
    was_picked = summary.final_step != summary.step or side.folder.config.eval.patience
    return max(evaluated_steps(side.folder.metrics), 1) if is_best and was_picked else 1


def _sampler(side: Side, config: Config, processes: Processes) -> Sampler:
    """The model, with every fast path that passes the probes."""
    result = load_checked_result(side.start or side.folder, processes, side.is_base and not side.start)
    model, data = result.model, side.data
    if (
        side.is_base
        and not side.start
        and not config.method.is_supervised
        and config.lora
        and config.lora.adapter
    ):
        model = load_adapter(model, os.path.expanduser(config.lora.adapter))
    stop_ids = result.prompting.stop_token_ids
    return inference_sampler(
        model, processes, stop_ids, eval_example=data.eval.longest(), max_length=data.max_length
    )


def _layout(sampler: Sampler) -> Layout:
    tokens = min(2048, DEFAULT_MICRO_BATCH_TOKENS[sampler.policy.device.type])
    return Layout(sampler.policy.packing, tokens, world_size=sampler.processes.world_size)
