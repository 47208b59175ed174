"""Two measurements side by side, and the change in each metric with its interval and p-value."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from looptrain.evaluation import intervals
from looptrain.evaluation.classes import chance_of_guessing, describe_classes, macro_f1
from looptrain.evaluation.intervals import Estimate
from looptrain.evaluation.measurement import Measurement, RowId
from looptrain.evaluation.scorer import Answers, EvalRows, Scorer
from looptrain.methods.method import Method
from looptrain.methods.metric import LOSS, Metric
from looptrain.methods.sft import perplexity
from looptrain.reporting.comparison import Comparison, MetricChange, ModelResults
from looptrain.reporting.text import find_metric, store_metrics
from looptrain.scoring.json_answers import commonest_values, is_equal, json_object
from looptrain.scoring.scores import Answer, class_name, conclusion

_ROUNDING = 1e-4  # a smaller change in a row's loss is no change
_MATTERS = 0.01  # the least change that matters, as a share of the metric's scale
_LEAST_LOSS_SCALE = 0.1  # so that a loss near zero must still change by 0.001


class _Totals(NamedTuple):
    """For each prompt, a metric's weighted sum and the total weight. Their ratio is the mean."""

    sums: list[float]
    weights: list[float]


def compare(
    before: Measurement, after: Measurement, method: Method, scorer: Scorer, overlapping: Collection[RowId]
) -> Comparison:
    """Compare the rows that both have. Rows in `overlapping` were trained on, and count only if all were."""
    shared = [key for key in after.rows if key in before.rows]
    fresh = [key for key in shared if key not in overlapping]
    before, after = (each.only(fresh or shared) for each in (before, after))
    before, after = (
        replace(each, answers=dict(scorer.with_trained_types(each.answers))) for each in (before, after)
    )
    rows, metrics = scorer.rows, compared_metrics(method)
    # Answers that had different token limits cannot be compared.
    same_limit = before.max_new_tokens == after.max_new_tokens
    answered = [key for key in after.answers if key in before.answers and same_limit]
    old_answers, new_answers = ({key: each.answers[key] for key in answered} for each in (before, after))

    olds, news, difference = {}, {}, {}
    for metric in metrics:
        covered = [key for key in after.rows if all(each.rows[key].of(metric)[1] for each in (before, after))]
        old, new = (_by_prompt(each, metric, covered, rows) for each in (before, after))
        olds[metric], news[metric] = old, new
        if is_loss(metric):
            difference[metric.name] = _loss_change(
                old, new, any(each.chance for each in metrics), rows.are_weighted
            )
        elif metric.decides:
            difference[metric.name] = _metric_change(old, new, metric)
            if metric.replaces_loss and scorer.has_judge:  # only a judge leaves a row without a reward
                difference[metric.name]["unreadable"] = len(rows.by_prompt(after.rows)) - len(new.sums)
    names = scorer.names(new_answers)
    for name in names:
        difference[name] = _score_change(name, old_answers, new_answers, scorer)
    if scorer.has_judge and "judge" in names:
        difference["judge"]["unreadable"] = len(rows.by_prompt(answered)) - difference["judge"]["count"]
    comparison = Comparison(
        rows=len(fresh or shared),
        prompts=len(rows.by_prompt(after.rows)),
        overlapping=len(shared) - len(fresh),
        is_held_out=bool(fresh),
        base=_results(olds, names, old_answers, scorer),
        tuned=_results(news, names, new_answers, scorer),
        difference=difference,
        metrics=store_metrics(metrics),
    )
    if method.metric and method.metric.decides:
        comparison["figure"] = method.metric.name
    # Guessing is judged on all of a model's answers, since the other may have fewer.
    for results, measured in (comparison["base"], before), (comparison["tuned"], after):
        if scorer.has_classes(measured.answers, are_rewarded=method.best_metric.replaces_loss):
            answers = rows.one_per_prompt(measured.answers)
            results["classes"] = describe_classes(answers)
            results["classes"]["p_value"] = chance_of_guessing(answers)
    if "fields" in names and (guessed := _beside_guessing(rows.one_per_prompt(after.answers))):
        comparison["tuned"]["repeating_fields"] = guessed
    return comparison


def _beside_guessing(answers: Sequence[Answer]) -> dict[str, float] | None:
    """On the fields whose values repeat: the answers' accuracy, and that of always giving the commonest."""
    pairs = [
        (json_object(conclusion(each.text), whole=False), wanted)
        for each in answers
        if (wanted := json_object(conclusion(each.reference)))
    ]
    guesses = commonest_values([wanted for _, wanted in pairs])
    own, guessed = [], []
    for found, wanted in pairs:
        for key in guesses.keys() & wanted.keys():
            own.append(bool(found and key in found and is_equal(found[key], wanted[key])))
            guessed.append(is_equal(guesses[key], wanted[key]))
    return {"accuracy": fmean(own), "commonest_share": fmean(guessed)} if guesses else None


def compared_metrics(method: Method) -> list[Metric]:
    """The metric that picks the best step, and then the method's own if that is another."""
    return list(dict.fromkeys(filter(None, [method.best_metric, method.metric])))


def is_loss(metric: Metric) -> bool:
    """Whether the metric gets the statistical test and significance level of a loss."""
    return metric.name == LOSS.name or (metric.is_cross_entropy and metric.decides)


def _by_prompt(measured: Measurement, metric: Metric, keys: list[RowId], rows: EvalRows) -> _Totals:
    """The mean of each prompt's rows, so that a repeated row counts no more than any other."""
    groups = rows.by_prompt(keys)
    sums, weights = ({key: measured.rows[key].of(metric)[at] for key in keys} for at in (0, 1))
    by_label = defaultdict[bool, float](float)
    for group in groups:
        for key in filter(rows.labels.__contains__, group):
            by_label[rows.labels[key]] += weights[key] / len(group)
    # In an accuracy, good and bad answers must count equally, or calling every answer bad could win.
    if metric.chance == 0.5 and len(by_label) == 2:
        for key in filter(rows.labels.__contains__, keys):
            balance, half = sum(by_label.values()) / 2 / by_label[rows.labels[key]], weights[key] / 2
            sums[key] = half + half * balance * float(np.sign(sums[key] - half))
    return _Totals(
        *([sum(values[key] for key in group) / len(group) for group in groups] for values in (sums, weights))
    )


def _loss_change(old: _Totals, new: _Totals, saturates: bool, is_weighted: bool) -> MetricChange:
    """The change in loss per target token of the first model, which is fair even if tokenizers differ."""
    changes = [after - before for before, after in zip(old.sums, new.sums, strict=True)]
    gains = [
        -math.inf if math.isnan(change) else -change / weight
        for change, weight in zip(changes, old.weights, strict=True)
    ]
    estimate = intervals.ratio(changes, old.weights)
    # A loss on preferences saturates at a few values, which Student's test would take for consistency.
    p_value = intervals.sign_flip_p(changes) if saturates else intervals.student_p(estimate)
    if is_weighted:  # where a few rows have most of the weight, Student's test alone takes noise for a change
        p_value = max(p_value, intervals.sign_flip_p(changes))
    scale = max(abs(intervals.ratio(*old).value or 0), _LEAST_LOSS_SCALE)
    return _change(estimate, [gain if abs(gain) > _ROUNDING else 0 for gain in gains], p_value, scale)


def _metric_change(old: _Totals, new: _Totals, metric: Metric) -> MetricChange:
    changes = [after - before for before, after in zip(old.sums, new.sums, strict=True)]
    olds, news = (np.divide(*each).round(9).tolist() for each in (old, new))
    is_unweighted = set(old.weights) == {1}
    # Weights do not move the mean of equal values.
    if set(olds) == {metric.chance} and set(news) <= {0, 1} and (is_unweighted or len(set(news)) == 1):
        # From chance, so the change has the interval of the share itself, which holds near 100% too.
        ends = intervals.mean(news).interval
        estimate = Estimate(fmean(news) - olds[0], len(news), ends and [end - olds[0] for end in ends])
    elif is_unweighted:
        estimate = intervals.paired_change(old.sums, new.sums)
    else:
        estimate = intervals.ratio(changes, old.weights)
    scale = 1 if metric.is_share else _scale([*olds, *news])
    return _change(estimate, _gains(changes, metric), intervals.sign_flip_p(changes), scale)


def _score_change(name: str, before: Answers, after: Answers, scorer: Scorer) -> MetricChange:
    old, new = scorer.by_row(name, before), scorer.by_row(name, after)
    groups = scorer.rows.by_prompt(key for key in old if key in new)
    olds, news = ([fmean(values[key] for key in group) for group in groups] for values in (old, new))
    gains = _gains(np.subtract(news, olds).tolist(), find_metric(name, {}))
    if after and scorer.is_macro_f1(name, after):
        both = [scorer.rows.one_per_prompt(each) for each in (before, after)]
        (first, firsts), (second, seconds) = map(macro_f1, both)
        without_each = np.subtract(seconds, firsts).tolist()
        estimate = intervals.jackknife(second - first, without_each)
        # Only a row whose answer changed could have gone the other way.
        is_new = [class_name(one.text) != class_name(other.text) for one, other in zip(*both, strict=True)]
        shares = np.round(intervals.pseudo_values(second - first, without_each), 9)[is_new].tolist()
        p_value = max(intervals.student_p(estimate), intervals.sign_flip_p(shares))
        return _change(estimate.within(-1, 1), gains, p_value, 1)
    scale = 1 if find_metric(name, {}).is_share else _scale([*olds, *news])
    return _change(intervals.paired_change(olds, news), gains, intervals.sign_flip_p(gains), scale)


def _gains(changes: list[float], metric: Metric) -> list[float]:
    return changes if metric.higher_is_better else [-change for change in changes]


def _scale(values: Sequence[float]) -> float:
    """A metric's scale: its known one, or else the range of its values, ignoring rounding noise."""
    finite = [float(value) for value in values if math.isfinite(value)]
    return max(max(finite) - min(finite), _MATTERS * max(map(abs, finite))) if finite else 1


def _change(estimate: Estimate, gains: Sequence[float], p_value: float, scale: float) -> MetricChange:
    return MetricChange(
        **estimate.as_dict(),
        improved=sum(bool(gain > 0) for gain in gains),
        regressed=sum(bool(gain < 0) for gain in gains),
        p_value=p_value,
        threshold=_MATTERS * scale,
    )


def _results(
    totals: dict[Metric, _Totals], names: list[str], answers: Answers, scorer: Scorer
) -> ModelResults:
    estimates = {}
    for metric, (sums, weights) in totals.items():
        estimate = intervals.ratio(sums, weights)
        if metric.is_share:
            estimate = estimate.within(0, 1)
        elif is_loss(metric) and min(sums, default=0) >= 0:  # a user's loss may be negative
            estimate = estimate.within(0, math.inf)
        estimates[metric.name] = estimate
        if metric.is_cross_entropy:
            ends = estimate.interval and [perplexity(end) or 0 for end in estimate.interval]
            estimates["perplexity"] = Estimate(perplexity(estimate.value), estimate.count, ends)
    for name in names:
        estimates[name] = scorer.estimate(name, answers, scorer.rows.by_prompt(answers))
    distinct = scorer.rows.one_per_prompt(answers)
    cut = [each for each in distinct if not each.stopped]
    # Plain text has no end to stop at, and a limit that is shorter than the reference proves nothing.
    endless = 0 if scorer.rows.are_plain_text else sum(len(each.text) > len(each.reference) for each in cut)
    results = ModelResults(
        scores={name: estimate.as_dict() for name, estimate in estimates.items()},
        answers={"count": len(distinct), "cut": len(cut), "endless": endless},
    )
    if "loss" in estimates:
        results["loss"] = estimates["loss"].value
    if "perplexity" in estimates:
        results["perplexity"] = estimates["perplexity"].value
    return results
