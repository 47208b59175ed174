"""For `looptrain eval`: measuring models one at a time, and then comparing two or ranking more."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from looptrain.config.schema import SCORES, Config
from looptrain.data.prepare import PreparedData
from looptrain.data.store.overlap import is_overlapping
from looptrain.data.store.split import RowKey
from looptrain.errors import NotFiniteError
from looptrain.evaluation.answers import (
    answer_rows,
    classify_rows,
    last_turn,
    questions,
    rows_to_answer,
    without_stop,
)
from looptrain.evaluation.compare import compare, compared_metrics
from looptrain.evaluation.compared_models import ComparedModel, on_the_same_rows
from looptrain.evaluation.forgetting import (
    BaseOnText,
    measure_forgetting,
    own_answers,
    predict_as_base,
    texts_of_file,
)
from looptrain.evaluation.measurement import Measurement, in_chunks, measure_loss
from looptrain.evaluation.ranking import rank
from looptrain.evaluation.scorer import Scorer
from looptrain.evaluation.task import answers_schema, trained_classes
from looptrain.evaluation.verdict import add_verdict, count_steps_tried
from looptrain.methods.build import begin_method
from looptrain.methods.context import Context
from looptrain.methods.method import Method, logged_means
from looptrain.methods.rewards import judge_of, row_of
from looptrain.model.base import find_base
from looptrain.model.log_probs import inference_layout
from looptrain.reporting.comparison import Comparison, Forgetting, Ranking, RowResult
from looptrain.runs.result import read_format, trained_prompts
from looptrain.runtime.device import configured
from looptrain.runtime.memory import reclaim_memory
from looptrain.runtime.processes import Processes
from looptrain.scoring.scores import JSON_SCORES, class_name
from looptrain.terminal import say, warn
from looptrain.user_code import is_loadable

_WORST_ANSWERS = 3


@dataclass(frozen=True)
class EvalOptions:
    """The flags of `looptrain eval`."""

    data: str | None = None  # None for the run's own eval rows
    scores: Sequence[Any] | None = None  # None for the run's own, or else all that suit the rows
    limit: int | None = None
    max_new_tokens: int | None = None
    forgetting: bool | str = True  # as `eval.forgetting`
    settings: Mapping[str, Any] = field(default_factory=dict)  # keys of [data] for `data`, and of [judge]


def compare_models(
    models: list[ComparedModel],
    lead: ComparedModel,
    config: Config,
    method: Method,
    options: EvalOptions,
    processes: Processes,
) -> tuple[Comparison | Ranking, list[RowResult]]:
    """Compare two models or rank any other number, with each row's result too. Call it on every rank.

    `config` and `method` are those of `lead`, and measure all.
    """
    if all(each.config.train.precision == "fp32" for each in models):  # for a teacher too
        processes.placement = replace(processes.placement, precision=configured("fp32"))
    place = next(at for at, each in enumerate(models) if each is lead)
    models, notes = on_the_same_rows(models, lead)
    if options.limit:
        models = [each.with_rows(each.data.eval.spread(options.limit)) for each in models]
    rows_of, has_labels = models[place].data, _answers_classes(models[place], config)
    if has_labels and len({frozenset(map(class_name, each.labels)) for each in models}) > 1:
        has_labels = False
        notes.append("Not all models have the same list of classes, so all answered freely.")
    own = _own_scores(config) if options.scores is None else options.scores
    scores = own if own or options.scores is not None else _suited_scores(config, method, rows_of, has_labels)
    scorer = Scorer(scores, rows_of, judge_of(config))
    scorer.refuse_same_name(method.metric)
    method.setup(config, rows_of)
    found = _measure_each(models, rows_of, config, method, scorer, has_labels, options, processes)
    names = [each.name for each in models]
    warnings = list(dict.fromkeys(warning for each in models for warning in each.warnings))
    overlapping = {
        key[:2]
        for each in models
        if each.trained
        for key in compress(rows_of.eval.row_keys(), is_overlapping(each.trained, each.data.eval))
    }

    def as_ranking() -> tuple[Comparison | Ranking, list[RowResult]]:
        by_score = bool(own or has_labels or (lead.run and lead.run.task.schema))
        ranking = rank(names, found.measurements, method, scorer, overlapping, by_score)
        ranking["notes"] += notes
        ranking["warnings"] += warnings
        tables = (_row_results({"": each}, method, scorer, rows_of) for each in found.measurements)
        return ranking, [
            {"model": name} | row for name, own in zip(names, tables, strict=True) for row in own
        ]

    def as_comparison() -> tuple[Comparison | Ranking, list[RowResult]]:
        before, after = found.measurements
        comparison = compare(before, after, method, scorer, overlapping)
        tried = [1 if options.data else _steps_tried(each) for each in models]
        add_verdict(comparison, scorer, config.method.learns_answers, found.chosen_drop, tried, notes)
        comparison["warnings"] += warnings
        rows = _row_results({"base_": before, "": after}, method, scorer, rows_of)
        comparison["worst"] = _worst_answers(rows, method)
        if found.forgetting:
            comparison["forgetting"] = found.forgetting
        if not models[0].is_base:
            comparison["runs"] = names
        return comparison, rows

    return processes.on_main(as_comparison if len(models) == 2 else as_ranking)


class _Measured(NamedTuple):
    measurements: list[Measurement]  # one for each model
    chosen_drop: float | None  # from the first model to the last; see `Method.chosen_drop`
    forgetting: Forgetting | None


def _measure_each(
    models: list[ComparedModel],
    rows_of: PreparedData,
    config: Config,
    method: Method,
    scorer: Scorer,
    has_labels: bool,
    options: EvalOptions,
    processes: Processes,
) -> _Measured:
    """Load and measure one model at a time. The rows are named as in `rows_of`. Call it on every rank."""
    count = 0 if scorer.is_empty else options.limit or config.eval.score_rows
    if scorer.is_empty and options.scores is None and config.method.row_kind != "prompts":
        count = config.eval.samples  # as in training, to see whether the answers still stop
    limit, texts = options.max_new_tokens or config.eval.max_new_tokens, None
    if isinstance(options.forgetting, str):
        texts = texts_of_file(options.forgetting, config, find_base(config.model))

    measured, means, forgetting, drop = [], [], None, None
    method.load_models(processes)
    of_base: list[BaseOnText] = []
    for model in models:
        data = model.data
        say(f"Measuring {model.name} on {len(data.eval):,} rows.")
        sampler = model.load(config, processes)
        layout = partial(inference_layout, sampler.policy, processes)
        method.attach(sampler.policy, Context(config, data, processes, sampler, layout))
        if model is models[0]:  # the first model is the reference of all
            begin_method(method, sampler.policy, in_chunks(data.eval))
        groups = measure_loss(sampler.policy, method, data.eval, layout(), processes)
        if not all(math.isfinite(group.sums.get("loss", 0)) for group in groups):
            raise NotFiniteError(f"The loss of {model.name} is not finite. Its weights may be damaged.")
        rows = rows_to_answer(data, count)
        if has_labels:
            answers = classify_rows(sampler, data, rows, model.labels, layout())
        else:
            answers = answer_rows(sampler, data, rows, limit, scorer.needs_calls, lets_finish=True)
        measured.append(_with_row_keys_of(Measurement.of(groups, method, answers, limit), data, rows_of))
        means.append(logged_means("eval", groups, method, data.sources))
        drop = method.chosen_drop(means[0], means[-1])
        if model.is_base and model.run and options.forgetting and len(models) == 2:
            texts = texts or own_answers(sampler, read_format(model.run), trained_prompts(model.run))
            of_base = predict_as_base(sampler.policy, texts)
        elif of_base:
            forgetting = measure_forgetting(sampler.policy, of_base)
        del sampler, layout, method.context
        reclaim_memory(processes.device)
    return _Measured(measured, drop, forgetting)


def _answers_classes(model: ComparedModel, config: Config) -> bool:
    """Whether most of the eval rows' answers are among the model's classes."""
    if not (model.labels and config.method.learns_answers):
        return False
    names, data = set(map(class_name, model.labels)), model.data
    references = [data.tokenizer.decode(each.reference[:-1]) for each in questions(data.eval, 1000)]
    return 2 * sum(class_name(each) in names for each in references) > len(references)


def _with_row_keys_of(measured: Measurement, own: PreparedData, other: PreparedData) -> Measurement:
    """A measurement on `own`, with each row's id replaced by that of the row at its index in `other`."""
    keys = dict(zip(own.eval.row_keys(), other.eval.row_keys(), strict=True))
    rows = {new[:2]: measured.rows[old[:2]] for old, new in keys.items() if old[:2] in measured.rows}
    return replace(measured, rows=rows, answers={keys[key]: each for key, each in measured.answers.items()})


def _own_scores(config: Config) -> list[str]:
    own = config.eval.scores
    if absent := [name.rpartition(":")[2] for name in own if not is_loadable(name)]:
        warn(f"{', '.join(absent)} was given as a Python function. To use it, add --scores FILE.py:NAME.")
    return list(filter(is_loadable, own))


def _suited_scores(config: Config, method: Method, data: PreparedData, has_labels: bool) -> list[str]:
    if not config.method.learns_answers:
        return []
    if has_labels:
        return ["accuracy", "macro_f1"]
    if answers_schema(data, data.eval):
        return [*JSON_SCORES, "stops"]
    unsuited = ["token_f1", "rouge_l"] if trained_classes(data) else ["accuracy", "macro_f1"]
    unsuited += ["f1", "fields", "judge", *(metric.name for metric in compared_metrics(method))]
    return [name for name in SCORES if name not in unsuited]


def _steps_tried(model: ComparedModel) -> int:
    if model.is_base or not (run := model.run):
        return 1
    summary = run.summary
    if (summary.best_eval or {}).get("step") != summary.final_step:
        return 1
    return count_steps_tried(run, summary.final_step, summary.step, run.config.eval.patience)


def _row_results(
    models: dict[str, Measurement], method: Method, scorer: Scorer, data: PreparedData
) -> list[RowResult]:
    """The table that `--out` writes. Each model's columns start with its key."""
    answers, decode = models[""].answers, data.tokenizer.decode
    names = [name for name in scorer.names(answers) if not scorer.is_macro_f1(name, answers)]
    scores: dict[str, Mapping[RowKey, Any]] = {
        prefix + name: scorer.by_row(name, each.answers) for name in names for prefix, each in models.items()
    }
    for prefix, each in models.items() if scorer.has_judge and "judge" in names else ():
        reasons = (grade.reason for grade in scorer.grades(each.answers))
        scores[f"{prefix}judge_reason"] = dict(zip(each.answers, reasons, strict=True))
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
                row |= {f"{prefix}probability": answer.probability} if answer.probability else {}
        rows.append(row | {name: values[key] for name, values in scores.items() if key in values})
    return rows


def _worst_answers(rows: list[RowResult], method: Method) -> list[RowResult]:
    """The worst few of the answers that differ from their reference."""
    name, sign = method.best_metric.name, 1 if method.best_metric.higher_is_better else -1
    wrong = [row for row in rows if "answer" in row and row["answer"].split() != row["reference"].split()]
    wrong.sort(key=lambda row: -math.inf if row[name] is None else sign * row[name])
    return wrong[:_WORST_ANSWERS]
