"""For `looptrain eval`: a run's result beside its base model, or beside another run's."""

import math
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS, Layout
from looptrain.config.schema import SCORES, Config
from looptrain.data.prepare import PreparedData
from looptrain.data.store.overlap import Digests, is_overlapping
from looptrain.errors import InputError, NotFiniteError
from looptrain.evaluation.answers import answer_rows, last_turn, rows_to_answer, without_stop
from looptrain.evaluation.compare import compare, compared_metrics
from looptrain.evaluation.forgetting import (
    BaseOnText,
    measure_forgetting,
    own_answers,
    predict_as_base,
    texts_of_file,
)
from looptrain.evaluation.images import set_up_images
from looptrain.evaluation.measurement import Measurement, in_chunks, measure_loss
from looptrain.evaluation.scorer import Scorer, holds_classes
from looptrain.evaluation.verdict import STARTED_FROM, add_verdict, count_steps_tried
from looptrain.methods.build import begin_method
from looptrain.methods.context import Context
from looptrain.methods.method import Method, logged_means
from looptrain.methods.rewards import row_of
from looptrain.model.base import find_base
from looptrain.model.lora import load_adapter
from looptrain.model.probes import use_savings
from looptrain.reporting.comparison import Comparison, RowResult
from looptrain.rollouts.probe import inference_sampler, sampler_that_sees
from looptrain.rollouts.sampler import Sampler
from looptrain.runs.result import load_checked_result, read_format, trained_prompts
from looptrain.runs.stored import StoredRun
from looptrain.runtime.device import configured
from looptrain.runtime.memory import reclaim_memory
from looptrain.runtime.processes import Processes
from looptrain.terminal import say, warn
from looptrain.user_code import is_loadable

_WORST_ANSWERS = 3


@dataclass(frozen=True)
class ComparedModel:
    """One of the two models, with the eval rows as its run tokenizes them."""

    run: StoredRun
    data: PreparedData
    trained: Digests  # hashes of the rows that its run was trained on
    warnings: Sequence[str] = ()  # warnings about the eval rows
    is_base: bool = False  # the model before the run, and not its result
    start: StoredRun | None = None  # the checkpoint that stands in for the base

    def with_rows(self, indices: Iterable[int]) -> "ComparedModel":
        """A copy with only these eval rows, in this order."""
        return replace(self, data=replace(self.data, eval=self.data.eval.only(list(indices))))


@dataclass(frozen=True)
class EvalOptions:
    """The flags of `looptrain eval`."""

    data: str | None = None  # None for the run's own eval rows
    scores: Sequence[Any] | None = None  # None for the run's own, or else all that suit the rows
    limit: int | None = None
    max_new_tokens: int | None = None
    forgetting: bool | str = True  # as `eval.forgetting`


def compare_models(
    before: ComparedModel,
    after: ComparedModel,
    config: Config,
    method: Method,
    options: EvalOptions,
    processes: Processes,
) -> tuple[Comparison, list[RowResult]]:
    """Compare two models, loading one at a time, and return each row's result too. Call it on every rank."""
    if config.train.precision == before.run.config.train.precision == "fp32":  # for a teacher too
        processes.placement = replace(processes.placement, precision=configured("fp32"))
    before, after, notes = _on_the_same_rows(before, after, config)
    if options.limit:
        before, after = (each.with_rows(each.data.eval.spread(options.limit)) for each in (before, after))
    scores = _default_scores(config, method, after.data) if options.scores is None else options.scores
    scorer = Scorer(scores, after.data)
    scorer.refuse_same_name(method.metric)
    count = (options.limit or config.eval.score_rows) if scores else 0
    if not scores and options.scores is None and config.method.row_kind != "prompts":
        count = config.eval.samples  # as in training, to see whether the answers still stop
    limit, texts = options.max_new_tokens or config.eval.max_new_tokens, None
    if isinstance(options.forgetting, str):
        texts = texts_of_file(options.forgetting, config, find_base(config.model))

    measured, means, forgetting, drop = [], [], None, None
    method.setup(config, after.data)
    method.load_models(processes)
    of_base: list[BaseOnText] = []
    for model in before, after:
        name, data = "the base model" if model.is_base else model.run.name, model.data
        say(f"Measuring {name} on {len(data.eval):,} rows.")
        sampler = _load(model, config, processes)
        method.attach(sampler.policy, Context(config, data, processes, sampler, partial(_layout, sampler)))
        if model is before:  # the first model is the reference of both
            begin_method(method, sampler.policy, in_chunks(data.eval))
        groups = measure_loss(sampler.policy, method, data.eval, _layout(sampler), processes)
        if not all(math.isfinite(group.sums.get("loss", 0)) for group in groups):
            raise NotFiniteError(f"The loss of {name} is not finite. Its weights may be damaged.")
        answers = answer_rows(
            sampler, data, rows_to_answer(data, count), limit, scorer.needs_calls, lets_finish=True
        )
        measured.append(Measurement.of(groups, method, answers, limit))
        means.append(logged_means("eval", groups, method, data.sources))
        drop = method.chosen_drop(means[0], means[-1])
        if model.is_base and options.forgetting:
            texts = texts or own_answers(sampler, read_format(model.run), trained_prompts(model.run))
            of_base = predict_as_base(sampler.policy, texts)
        elif of_base:
            forgetting = measure_forgetting(sampler.policy, of_base)
        del sampler, method.context
        reclaim_memory(processes.device)
    first, second = _with_row_keys_of(measured[0], before.data, after.data), measured[1]

    def conclude() -> tuple[Comparison, list[RowResult]]:
        is_trained = is_overlapping(before.trained, before.data.eval)
        is_trained |= is_overlapping(after.trained, after.data.eval)
        overlapping = {key[:2] for key in compress(after.data.eval.row_keys(), is_trained)}
        comparison = compare(first, second, method, scorer, overlapping)
        tried = [1 if options.data else _steps_tried(each) for each in (before, after)]
        add_verdict(comparison, scorer, config.method.learns_answers, drop, tried, notes)
        comparison["warnings"] += dict.fromkeys([*before.warnings, *after.warnings])
        rows = _row_results(first, second, method, scorer, after.data)
        comparison["worst"] = _worst_answers(rows, method)
        if forgetting:
            comparison["forgetting"] = forgetting
        if not before.is_base:
            comparison["runs"] = [before.run.name, after.run.name]
        return comparison, rows

    return processes.on_main(conclude)


def _on_the_same_rows(
    before: ComparedModel, after: ComparedModel, config: Config
) -> tuple[ComparedModel, ComparedModel, list[str]]:
    """Both models with the same eval rows in one order, and notes on what is compared."""
    if before.is_base:
        if not (start := config.starting_point):
            return before, after, []
        note = f"This run started from {start}. To compare with that, give it to `eval` first."
        return before, after, [note if config.method.is_supervised else STARTED_FROM.format(start)]
    if not (config.method.is_supervised and before.run.config.method.learns_answers):
        if before.data.tokenizer.get_vocab() != after.data.tokenizer.get_vocab():
            raise InputError("These runs have different tokenizers. Evaluate each by itself.")
        note = f"Both use the method of {after.run.name}. The first may have trained on these rows."
        return replace(before, data=after.data), after, [note]

    ours, theirs = _by_place(before.data), _by_place(after.data)
    if ours.keys().isdisjoint(theirs):  # another file may still have the same rows
        ours, theirs = _by_content(before.data), _by_content(after.data)
    if not (common := [row for row in theirs if row in ours]):
        raise InputError(
            "The two runs hold out no row in common. Name rows that neither was trained on with --data FILE."
        )
    before, after = before.with_rows(ours[row] for row in common), after.with_rows(theirs[r] for r in common)
    notes = []
    if len(common) < max(len(ours), len(theirs)):
        notes.append(
            f"The runs have {len(ours):,} and {len(theirs):,} rows to measure. Only the {len(common):,} "
            "that they have in common count."
        )
    if not np.array_equal(before.data.eval.row_field("digest"), after.data.eval.row_field("digest")):
        notes.append(
            "The runs turn these rows into different tokens. The change in loss is for each of the first "
            "run's targets, and is fair only if both train the same text."
        )
    return before, after, notes


def _by_place(data: PreparedData) -> dict[Hashable, int]:
    """Each eval row's index, keyed by its file and row number."""
    configs = {id(each.store): each.config for each in data.loaded}
    sources = {part.source: configs[id(part.store)] for part in data.eval.parts}
    files = {at: (os.path.realpath(each.path), each.subset, each.split) for at, each in sources.items()}
    return {(files[source], *rest): index for index, (source, *rest) in enumerate(data.eval.row_keys())}


def _by_content(data: PreparedData) -> dict[Hashable, int]:
    """Each eval row's index, keyed by the hash of its tokens and the number of equal rows before it."""
    seen = Counter[int]()
    indices: dict[Hashable, int] = {}
    for index, digest in enumerate(data.eval.row_field("digest").tolist()):
        indices[digest, seen[digest]] = index
        seen[digest] += 1
    return indices


def _with_row_keys_of(measured: Measurement, own: PreparedData, other: PreparedData) -> Measurement:
    """A measurement on `own`, with each row's id replaced by that of the row at its index in `other`."""
    keys = dict(zip(own.eval.row_keys(), other.eval.row_keys(), strict=True))
    rows = {new[:2]: measured.rows[old[:2]] for old, new in keys.items() if old[:2] in measured.rows}
    return replace(measured, rows=rows, answers={keys[key]: each for key, each in measured.answers.items()})


def _default_scores(config: Config, method: Method, data: PreparedData) -> list[str]:
    own = config.eval.scores
    if absent := [name.rpartition(":")[2] for name in own if not is_loadable(name)]:
        warn(f"{', '.join(absent)} was given as a Python function. To use it, add --scores FILE.py:NAME.")
    unsuited = ["token_f1", "rouge_l"] if holds_classes(data) else ["accuracy", "macro_f1"]
    unsuited += ["f1", *(metric.name for metric in compared_metrics(method))]
    suited = [name for name in SCORES if name not in unsuited and config.method.learns_answers]
    return list(filter(is_loadable, own)) or suited


def _steps_tried(model: ComparedModel) -> int:
    run, summary = model.run, model.run.summary
    if model.is_base or (summary.best_eval or {}).get("step") != summary.final_step:
        return 1
    return count_steps_tried(run, summary.final_step, summary.step, run.config.eval.patience)


def _load(compared: ComparedModel, config: Config, processes: Processes) -> Sampler:
    """The model, with every fast path that passes the probes."""
    base_only, data = compared.is_base and not compared.start, compared.data
    result = load_checked_result(compared.start or compared.run, processes, base_only)
    model, stop_ids = result.model, result.prompting.stop_token_ids
    if base_only and not config.method.is_supervised and config.lora and config.lora.adapter:
        model = load_adapter(model, os.path.expanduser(config.lora.adapter))  # the run's reference had it
    sampler = inference_sampler(
        model, processes, stop_ids, eval_example=data.eval.longest(), max_length=data.max_length
    )
    if config.train.tiling is True or compared.run.summary.choices.get("tiling", {}).get("value"):
        use_savings(sampler.policy, True, False, False, data.eval.longest())
    set_up_images(sampler.policy, result.base, data, in_chunks(data.eval), config.images, processes)
    return sampler_that_sees(sampler) if sampler.policy.vision else sampler


def _layout(sampler: Sampler) -> Layout:
    tokens = min(2048, DEFAULT_MICRO_BATCH_TOKENS[sampler.policy.device.type])
    return Layout(sampler.policy.packing, tokens, world_size=sampler.processes.world_size)


def _row_results(
    before: Measurement, after: Measurement, method: Method, scorer: Scorer, data: PreparedData
) -> list[RowResult]:
    """The table that `--out` writes. The first model's columns start with `base_`."""
    models, decode = {"base_": before, "": after}, data.tokenizer.decode
    names = [name for name in scorer.names(after.answers) if not scorer.is_macro_f1(name, after.answers)]
    scores = {
        prefix + name: scorer.by_row(name, each.answers) for name in names for prefix, each in models.items()
    }
    rows = []
    for index, key in enumerate(data.eval.row_keys()):
        question = last_turn(data.eval, index)
        row: RowResult = {
            "source": data.sources[key[0]],
            "row": key[1],
            "prompt": question.text(data.tokenizer),
            "reference": decode(without_stop(question.reference, data.prompting.stop_token_ids)),
        }
        if question.images:
            row["images"] = [each.image.path for each in question.images]
        if known := row_of(data.eval.examples(index)[-1]):
            row["reference"] = known.get("answer") or ""
        for prefix, measured in models.items():
            sums = measured.rows.get(key[:2])
            row |= {prefix + each.name: sums and sums.mean(each) for each in compared_metrics(method)}
            if answer := measured.answers.get(key):
                row |= {f"{prefix}answer": answer.text, f"{prefix}cut": not answer.stopped}
                row |= {f"{prefix}episode": answer.episode} if answer.episode else {}
        rows.append(row | {name: values[key] for name, values in scores.items() if key in values})
    return rows


def _worst_answers(rows: list[RowResult], method: Method) -> list[RowResult]:
    """The worst few of the answers that differ from their reference."""
    name, sign = method.best_metric.name, 1 if method.best_metric.higher_is_better else -1
    wrong = [row for row in rows if "answer" in row and row["answer"].split() != row["reference"].split()]
    wrong.sort(key=lambda row: -math.inf if row[name] is None else sign * row[name])
    return wrong[:_WORST_ANSWERS]
