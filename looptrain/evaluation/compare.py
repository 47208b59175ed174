"""Two measurements side by side, and the change between them row by row, as `eval --json` prints it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from looptrain.evaluation import intervals
from looptrain.evaluation.classes import describe_classes, macro_f1
from looptrain.evaluation.intervals import Estimate
from looptrain.evaluation.measurement import Measurement, RowLoss
from looptrain.evaluation.scorer import Answers, Scorer
from looptrain.methods.grpo import REWARD
from looptrain.methods.pairs import RANKED_RIGHTLY
from looptrain.methods.sft import perplexity

Comparison = dict[str, Any]
LOWER_IS_BETTER = ("loss", "tool_invented")
_SUPERVISED = "token_accuracy"  # its figure only follows the loss, so it gets no say in the verdict
ROUNDING = 1e-4  # a smaller change in a row's loss is no change


def compare(before: Measurement, after: Measurement, scorer: Scorer) -> Comparison:
    """Only the rows that both have count. Answers that had different token limits are not compared."""
    same_limit = before.max_new_tokens == after.max_new_tokens
    rows = [key for key in after.losses if key in before.losses]
    answered = [key for key in after.answers if key in before.answers and same_limit]
    before, after = (
        replace(
            each,
            losses={key: each.losses[key] for key in rows},
            answers={key: each.answers[key] for key in answered},
        )
        for each in (before, after)
    )
    difference = {"loss": loss_change(before, after)}
    if after.figure != _SUPERVISED:
        difference[after.figure] = _figure_change(before, after)
    for name in scorer.names(after.answers):
        difference[name] = _score_change(name, before.answers, after.answers, scorer)
    sides = {"base": _figures(before, scorer), "tuned": _figures(after, scorer)}
    own = {} if after.figure == _SUPERVISED else {"figure": after.figure}
    return {"rows": len(rows), **sides, "difference": difference, **own}


def loss_change(before: Measurement, after: Measurement) -> dict[str, Any]:
    """The change for each of `before`'s target tokens, which stays fair where the tokenizers differ."""
    pairs = [(old, after.losses[key]) for key, old in before.losses.items()]
    sums, targets = [new.loss - old.loss for old, new in pairs], [old.terms for old, _ in pairs]
    gains = [
        -math.inf if math.isnan(each) else -each / count for each, count in zip(sums, targets, strict=True)
    ]
    return _with_counts(intervals.ratio(sums, targets), [gain * (abs(gain) > ROUNDING) for gain in gains])


def _figure_change(before: Measurement, after: Measurement) -> dict[str, Any]:
    olds, news = ([side.losses[key] for key in before.losses] for side in (before, after))
    changes = [new.figure - old.figure for old, new in zip(olds, news, strict=True)]
    if after.figure == RANKED_RIGHTLY and _are_all([0.5], olds) and _are_all([0, 1], news):
        # From chance, so the change has the interval of the share itself, which holds near 100% too.
        share = intervals.mean([each.figure for each in news])
        estimate = Estimate(
            fmean(changes), len(changes), share.interval and [end - 0.5 for end in share.interval]
        )
    elif all(each.terms == 1 for each in olds):
        estimate = intervals.paired_change(*([each.figure for each in side] for side in (olds, news)))
    else:
        estimate = intervals.ratio(changes, [each.terms for each in olds])
    return _with_counts(estimate, changes)


def _are_all(figures: list[float], rows: list[RowLoss]) -> bool:
    return all(row.terms == 1 and row.figure in figures for row in rows)


def _score_change(name: str, before: Answers, after: Answers, scorer: Scorer) -> dict[str, Any]:
    old, new = scorer.by_row(name, before), scorer.by_row(name, after)
    olds, news = ([side[key] for key in old if key in new] for side in (old, new))
    if after and scorer.is_macro_f1(name, after):
        (first, firsts), (second, seconds) = (macro_f1(list(each.values())) for each in (before, after))
        estimate = intervals.jackknife(second - first, np.subtract(seconds, firsts).tolist()).within(-1, 1)
    else:
        estimate = intervals.paired_change(olds, news)
    return _with_counts(estimate, (np.subtract(news, olds) * (-1 if name in LOWER_IS_BETTER else 1)).tolist())


def _with_counts(estimate: Estimate, gains: Sequence[float]) -> dict[str, Any]:
    counts = {"improved": sum(bool(gain > 0) for gain in gains), "regressed": sum(bool(g < 0) for g in gains)}
    return estimate.as_dict() | counts


def _figures(measured: Measurement, scorer: Scorer) -> dict[str, Any]:
    sums, own, terms = zip(*measured.losses.values(), strict=True)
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
    estimates |= {name: scorer.estimate(name, measured.answers) for name in scorer.names(measured.answers)}
    figures["scores"] = {name: estimate.as_dict() for name, estimate in estimates.items()}
    if scorer.has_classes(measured.answers):
        figures["classes"] = describe_classes(list(measured.answers.values()))
    return figures
