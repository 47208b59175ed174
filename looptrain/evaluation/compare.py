"""Two measurements side by side, and the change between them prompt by prompt, as `eval --json` prints it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from looptrain.config.schema import SCORES
from looptrain.evaluation import intervals
from looptrain.evaluation.classes import chance_of_guessing, describe_classes, macro_f1
from looptrain.evaluation.held_out_rows import HeldOutRows
from looptrain.evaluation.intervals import Estimate
from looptrain.evaluation.measurement import Measurement, RowLoss
from looptrain.evaluation.scorer import Answers, Scorer
from looptrain.methods.sft import perplexity
from looptrain.scoring.scores import Answer, class_name

REWARD, RANKED_RIGHTLY = "reward", "ranked_rightly"
Comparison = dict[str, Any]
Change = dict[str, Any]  # an Estimate, with `improved`, `regressed`, `p_value` and `threshold`
LOWER_IS_BETTER = ("loss", "tool_invented")
_SUPERVISED = "token_accuracy"  # its figure only follows the loss, so it gets no say in the verdict
_ROUNDING = 1e-4  # a smaller change in a row's loss is no change
_MATTERS = 0.01  # the least change that matters, as a share of the figure's scale
_LEAST_LOSS_SCALE = 0.1  # so that a loss near zero must still change by 0.001


def compare(before: Measurement, after: Measurement, scorer: Scorer, rows: HeldOutRows) -> Comparison:
    """The rows that both have count, unless they also appear in training. Where all do, all are shown."""
    shared = [key for key in after.losses if key in before.losses]
    fresh = [key for key in shared if key not in rows.overlapping]
    before, after = (each.only(fresh or shared) for each in (before, after))
    # Guessing is judged on all of the result's answers, since step 0 may have fewer.
    classes = [_classes(each, scorer, rows) for each in (before, after)]
    same_limit = before.max_new_tokens == after.max_new_tokens
    answered = [key for key in after.answers if key in before.answers and same_limit]
    before, after = (
        replace(each, answers={key: each.answers[key] for key in answered}) for each in (before, after)
    )
    olds, news = (_by_prompt(each, rows) for each in (before, after))
    difference = {"loss": _loss_change(olds, news, after.figure)}
    if after.figure != _SUPERVISED:
        difference[after.figure] = _figure_change(olds, news, after.figure)
    for name in scorer.names(after.answers):
        difference[name] = _score_change(name, before.answers, after.answers, scorer, rows)
    return {
        "rows": len(fresh or shared),
        "prompts": len(news),
        "overlapping": len(shared) - len(fresh),
        "is_held_out": bool(fresh),
        "base": _figures(before, olds, scorer, rows) | classes[0],
        "tuned": _figures(after, news, scorer, rows) | classes[1],
        "difference": difference,
    } | ({} if after.figure == _SUPERVISED else {"figure": after.figure})


def _by_prompt(measured: Measurement, rows: HeldOutRows) -> list[RowLoss]:
    """The mean of each prompt's rows, so that a repeated row counts no more than any other."""
    groups, losses = rows.by_prompt(measured.losses), dict(measured.losses)
    labelled = [(key, len(group)) for group in groups for key in group if key in rows.labels]
    totals = defaultdict[bool, float](float)
    for key, size in labelled:
        totals[rows.labels[key]] += 1 / size
    # KTO's two labels must still count equally, or calling every answer bad could win.
    for key, _ in labelled if len(totals) == 2 and measured.figure == RANKED_RIGHTLY else ():
        weight, half = sum(totals.values()) / 2 / totals[rows.labels[key]], losses[key].terms / 2
        losses[key] = losses[key]._replace(
            figure=half + half * weight * float(np.sign(losses[key].figure - half))
        )
    columns = (zip(*(losses[key] for key in group), strict=True) for group in groups)
    return [RowLoss._make(sum(values) / len(values) for values in each) for each in columns]


def _loss_change(olds: list[RowLoss], news: list[RowLoss], figure: str) -> Change:
    """The change for each of the first model's targets, which stays fair where the tokenizers differ."""
    sums = [new.loss - old.loss for old, new in zip(olds, news, strict=True)]
    targets = [old.terms for old in olds]
    gains = [
        -math.inf if math.isnan(each) else -each / count for each, count in zip(sums, targets, strict=True)
    ]
    estimate, start = intervals.ratio(sums, targets), intervals.ratio([old.loss for old in olds], targets)
    # A loss on preferences saturates at a few values, which Student's test would take for consistency.
    p_value = intervals.sign_flip_p(sums) if figure == RANKED_RIGHTLY else intervals.student_p(estimate)
    scale = max(abs(start.value or 0), _LEAST_LOSS_SCALE)
    return _change(estimate, [gain if abs(gain) > _ROUNDING else 0 for gain in gains], p_value, scale)


def _figure_change(olds: list[RowLoss], news: list[RowLoss], figure: str) -> Change:
    before, after = ([each.figure for each in side] for side in (olds, news))
    changes, terms = np.subtract(after, before).tolist(), [each.terms for each in olds]
    if set(terms) != {1}:
        estimate = intervals.ratio(changes, terms)
    elif figure == RANKED_RIGHTLY and set(before) == {0.5} and set(after) <= {0, 1}:
        # From chance, so the change has the interval of the share itself, which holds near 100% too.
        ends = intervals.mean(after).interval
        estimate = Estimate(fmean(changes), len(changes), ends and [end - 0.5 for end in ends])
    else:
        estimate = intervals.paired_change(before, after)
    scale = _scale([*before, *after]) if figure == REWARD else 1
    return _change(estimate, changes, intervals.sign_flip_p(changes), scale)


def _score_change(name: str, before: Answers, after: Answers, scorer: Scorer, rows: HeldOutRows) -> Change:
    old, new = scorer.by_row(name, before), scorer.by_row(name, after)
    groups = rows.by_prompt(key for key in old if key in new)
    olds, news = ([fmean(side[key] for key in group) for group in groups] for side in (old, new))
    changes = np.subtract(news, olds)
    gains = (-changes if name in LOWER_IS_BETTER else changes).tolist()
    if after and scorer.is_macro_f1(name, after):
        sides = [_one_a_prompt(each, rows) for each in (before, after)]
        (first, firsts), (second, seconds) = map(macro_f1, sides)
        without_each = np.subtract(seconds, firsts).tolist()
        estimate = intervals.jackknife(second - first, without_each)
        # Only a row whose answer changed could have gone the other way.
        is_new = [class_name(one.text) != class_name(other.text) for one, other in zip(*sides, strict=True)]
        shares = np.round(intervals.pseudo_values(second - first, without_each), 9)[is_new].tolist()
        p_value = max(intervals.student_p(estimate), intervals.sign_flip_p(shares))
        return _change(estimate.within(-1, 1), gains, p_value, 1)
    scale = 1 if name in SCORES else _scale([*olds, *news])
    return _change(intervals.paired_change(olds, news), gains, intervals.sign_flip_p(gains), scale)


def _scale(values: Sequence[float]) -> float:
    """For a figure without a known scale, the range of its values. Rounding alone makes no range."""
    return max(float(np.ptp(values)), _MATTERS * max(map(abs, values))) if values else 1


def _change(estimate: Estimate, gains: Sequence[float], p_value: float, scale: float) -> Change:
    counts = {"improved": sum(bool(gain > 0) for gain in gains), "regressed": sum(bool(g < 0) for g in gains)}
    return estimate.as_dict() | counts | {"p_value": p_value, "threshold": _MATTERS * scale}


def _one_a_prompt(answers: Answers, rows: HeldOutRows) -> list[Answer]:
    return [answers[group[0]] for group in rows.by_prompt(answers)]


def _classes(measured: Measurement, scorer: Scorer, rows: HeldOutRows) -> dict[str, Any]:
    if not scorer.has_classes(measured.answers, measured.figure == REWARD):
        return {}
    answers = _one_a_prompt(measured.answers, rows)
    return {"classes": describe_classes(answers) | {"p_value": chance_of_guessing(answers)}}


def _figures(
    measured: Measurement, prompts: list[RowLoss], scorer: Scorer, rows: HeldOutRows
) -> dict[str, Any]:
    sums, own, terms = ([each[at] for each in prompts] for at in range(3))
    loss, figure = intervals.ratio(sums, terms), intervals.ratio(own, terms)
    if measured.figure != REWARD:  # a reward may have any scale
        loss, figure = loss.within(0, math.inf), figure.within(0, 1)
    estimates = {"loss": loss}
    figures: dict[str, Any] = {"loss": loss.value}
    if measured.figure == _SUPERVISED:
        ends = loss.interval and [perplexity(end) or 0 for end in loss.interval]
        estimates["perplexity"] = Estimate(perplexity(loss.value), loss.count, ends)
        figures["perplexity"] = perplexity(loss.value)
    estimates[measured.figure] = figure
    groups = rows.by_prompt(measured.answers)
    for name in scorer.names(measured.answers):
        estimates[name] = scorer.estimate(name, measured.answers, groups)
    answers = _one_a_prompt(measured.answers, rows)
    cut = [each for each in answers if not each.stopped]
    # Plain text has no end to stop at, and a limit that is shorter than the reference proves nothing.
    endless = 0 if rows.are_plain_text else sum(len(each.text) > len(each.reference) for each in cut)
    return figures | {
        "scores": {name: estimate.as_dict() for name, estimate in estimates.items()},
        "answers": {"count": len(answers), "cut": len(cut), "endless": endless},
    }
