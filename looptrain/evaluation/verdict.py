"""The verdict on a comparison: whether the second model is better, why, and any warnings about it."""

import math
from collections.abc import Iterator, Sequence

from looptrain.evaluation.compare import is_loss
from looptrain.evaluation.scorer import Scorer
from looptrain.methods.metric import Metric
from looptrain.reporting.comparison import (
    ClassResults,
    Comparison,
    MetricChange,
    ModelResults,
    before_and_after,
)
from looptrain.reporting.text import find_metric, format_change, format_metric, label_of
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import MANY_UNREADABLE, is_conclusive, is_evaluation, read_lines

BETTER, WORSE, TOO_FEW, MIXED, SAME = "better", "worse", "too few rows to tell", "mixed", "no change"
# These judge an answer's form. A model that says nothing useful gains on them, so they never make it better.
FORM_SCORES = ("stops", "tool_invented")
STARTED_FROM = "Here the base is what this run started from: {}"

_FEWEST_PROMPTS = 5  # with fewer, all of them improve by chance too often
# The significance level of a loss, and the one that all other metrics share. Together they are well below
# 5%, since skewed changes pass a test more often than its level says.
_LOSS_LEVEL, _SHARED_LEVEL = 0.005, 0.02
_GUESSING_LEVEL = 0.02
# Picking the best step favours the skewed samples on which Student's test errs most, so a loss's level is
# then divided by this too.
_PICKED_LOSS = 8
_SURELY_DIVERGED = 1.0  # nats; a loss that grew by half and by this much is worse, however few the rows
# In nats per token. Healthy preference tuning lowers the chosen answers' likelihood too, but by less.
_DRIFTED, _COLLAPSED = 0.7, 1.5
_MANY_CUT = 0.2  # the share of truncated answers above which no gain in a score counts
_FEWEST_ENDLESS = 3  # any model rambles on now and then


def add_verdict(
    comparison: Comparison,
    scorer: Scorer,
    learns_answers: bool,
    chosen_drop: float | None,
    steps_tried: Sequence[int],
    notes: Sequence[str] = (),
) -> None:
    """Fill in `verdict`, `headline`, `warnings` and `notes`. `steps_tried` is as in `directions`."""
    if chosen_drop is not None:
        comparison["chosen_drop"] = chosen_drop
    found, warnings = directions(comparison, steps_tried), list(_faults(comparison, learns_answers))
    verdict, changes = _decide(comparison, found, bool(warnings)), comparison["difference"]
    metrics = {name: find_metric(name, comparison["metrics"]) for name in found}
    own = [metrics[name] for name in reversed([*comparison["metrics"]]) if name in found]
    reasons = [_sentence(comparison, metric) for metric in own]
    for verb, sign in ("Clearly improved", 1), ("Clearly regressed", -1):
        if scores := [metrics[name] for name in found if found[name] == sign and metrics[name] not in own]:
            listed = (f"{each.name} {format_change(each, changes[each.name]['value'])}" for each in scores)
            reasons.append(f"{verb}: {', '.join(listed)}.")
    if not comparison["is_held_out"] and verdict != WORSE:  # having trained on them cannot make it worse
        verdict = TOO_FEW
        reasons = [
            "Every row also appears in training, so these results cannot tell whether the model got better. "
            "Measure rows with other prompts: looptrain eval RUN --data FILE"
        ]
    elif verdict == BETTER and learns_answers and scorer.is_empty and scorer.classes:
        verdict = TOO_FEW
        reasons.append("The answers are classes and none was scored, so the model may be guessing.")
    elif verdict == TOO_FEW and found.get("loss", 0) > 0:
        lagging = f"the {label_of(own[0])} has not clearly improved"
        notes = [f"The loss clearly fell, but {lagging}. Train for longer.", *notes]
    elif verdict == TOO_FEW:
        notes = ["Chance could explain this change. Measure more rows, or train for longer.", *notes]
    elif verdict == SAME and any(map(_has_moved, changes.values())):
        reasons.append("That is too small to matter.")
    comparison["verdict"], comparison["headline"] = verdict, f"{verdict}. {' '.join(reasons)}"
    comparison["warnings"] = warnings
    comparison["notes"] = [*notes, *notes_on(comparison), *_note_on_cuts(comparison)]
    if max(steps_tried) > 1:
        comparison["notes"].append(
            "These rows also chose this checkpoint as the best, so its results look a little too good. The "
            "verdict allows for that. For unbiased results, use other rows: looptrain eval RUN --data FILE"
        )


def directions(comparison: Comparison, steps_tried: Sequence[int] = (1, 1)) -> dict[str, int]:
    """For each metric: 1 for a significant gain that is large enough, -1 for such a drop, or else 0.

    `steps_tried` says, for each model, from how many steps these very rows picked it as the best.
    """
    changes = {find_metric(name, comparison["metrics"]): each for name, each in _measured(comparison).items()}
    sharing = sum(_has_moved(change) for metric, change in changes.items() if not is_loss(metric))
    found = {}
    for metric, change in changes.items():
        gain = _gain(metric, change)
        level = _LOSS_LEVEL if is_loss(metric) else _SHARED_LEVEL / max(sharing, 1)
        if (steps := steps_tried[1 if gain > 0 else 0]) > 1:
            level /= steps * (_PICKED_LOSS if is_loss(metric) else 1)
        is_clear = change["count"] >= _FEWEST_PROMPTS and change["p_value"] <= level
        counts = is_clear and abs(gain) >= change["threshold"] and not is_void(comparison, metric)
        found[metric.name] = int(math.copysign(1, gain)) if counts and gain else 0
    return found


def is_void(comparison: Comparison, metric: Metric) -> bool:
    """Whether cut answers or a judge's unreadable replies keep this metric from deciding anything."""
    change = comparison["difference"][metric.name]
    # Cut answers lower a score. Those of the first model can fake a gain, but never a regression.
    is_faked = _gain(metric, change) > 0 and _has_many_cut(comparison["base"])
    many_cut = is_faked or _has_many_cut(comparison["tuned"])
    return (many_cut and _suffers_from_cuts(metric.name, comparison)) or _is_unreadable(change)


def count_steps_tried(folder: RunFolder, result: int | None, last_step: int, patience: int | None) -> int:
    """How many evaluated steps `result` was picked from as the best: 1 if it is simply the last."""
    if result == last_step and not patience:
        return 1
    evaluations = [line for line in read_lines(folder.metrics) if is_evaluation(line) and line["step"] > 0]
    return max(sum(map(is_conclusive, evaluations)), 1)


def has_diverged(before: float | None, after: float | None) -> bool:
    """Whether a loss, which may be negative, rose by half its size or is no longer finite."""
    return before is not None and (after is None or after > before + abs(before) / 2 + 0.1)


def _decide(comparison: Comparison, found: dict[str, int], has_faults: bool) -> str:
    own = {name: before_and_after(comparison, name) for name in comparison["metrics"] if name in found}
    if any(before is not None and after is None for before, after in own.values()):  # no longer finite
        return WORSE
    losses = [name for name in own if is_loss(find_metric(name, comparison["metrics"]))]
    grown = [name for name in losses if has_diverged(*own[name])]
    for name in grown:
        before, after = own[name]
        if found[name] < 0 or (after or 0) > (before or 0) + _SURELY_DIVERGED:
            return WORSE
    if comparison.get("chosen_drop", 0) > _COLLAPSED:
        return WORSE
    changes = _measured(comparison)
    improved = [name for name in found if found[name] > 0 and (name != "loss" or _beats_chance(comparison))]
    gains = [find_metric(name, comparison["metrics"]) for name in improved if name not in FORM_SCORES]
    if -1 in found.values():
        return MIXED if gains else WORSE
    if improved:
        # A mean loss can fall through a few rows while most of them get worse.
        is_solid = any(
            not is_loss(each) or changes[each.name]["improved"] >= changes[each.name]["regressed"]
            for each in gains
        )
        return BETTER if is_solid and not has_faults and not grown else MIXED
    return SAME if changes and all(map(_is_small, changes.values())) else TOO_FEW


def _beats_chance(comparison: Comparison) -> bool:
    """Whether a lower loss counts as a gain. A preference loss also falls if the model only guesses."""
    metric = find_metric(comparison.get("figure", "loss"), comparison["metrics"])
    if metric.chance is None or metric.name not in _measured(comparison):
        return True
    low, high = comparison["tuned"]["scores"][metric.name]["interval"] or (-math.inf, math.inf)
    is_ahead = low > metric.chance if metric.higher_is_better else high < metric.chance
    has_held = _gain(metric, comparison["difference"][metric.name]) >= 0
    return is_ahead and has_held and comparison.get("chosen_drop", 0) <= 0


def _measured(comparison: Comparison) -> dict[str, MetricChange]:
    """The changes that cover any rows."""
    return {name: change for name, change in comparison["difference"].items() if change["count"]}


def _gain(metric: Metric, change: MetricChange) -> float:
    return (change["value"] or 0) * (1 if metric.higher_is_better else -1)


def _has_moved(change: MetricChange) -> bool:
    return bool(change["improved"] or change["regressed"])


def _is_small(change: MetricChange) -> bool:
    if _is_unreadable(change):
        return False
    return not _has_moved(change) or max(map(abs, change["interval"] or [math.inf])) < change["threshold"]


def _has_many_cut(results: ModelResults) -> bool:
    return results["answers"]["cut"] > _MANY_CUT * results["answers"]["count"]


def _is_unreadable(change: MetricChange) -> bool:
    unreadable = change.get("unreadable", 0)
    return unreadable > MANY_UNREADABLE * (unreadable + change["count"])


def _suffers_from_cuts(name: str, comparison: Comparison) -> bool:
    return name not in comparison["metrics"] and name != "stops"


def _sentence(comparison: Comparison, metric: Metric) -> str:
    if comparison["tuned"]["scores"][metric.name]["value"] is None:
        return f"The {label_of(metric)} is not finite."
    change, spread = comparison["difference"][metric.name], ""
    before, after = (format_metric(metric, each) for each in before_and_after(comparison, metric.name))
    if change["interval"]:
        value, low, high = (format_change(metric, each) for each in (change["value"], *change["interval"]))
        spread = f" ({value}; 95% interval {low} to {high})"
    unit = "rows" if comparison["prompts"] == comparison["rows"] else "prompts"
    rows = f"{change['improved']:,} of {change['count']:,} {unit} improved"
    return f"The {label_of(metric)} went from {before} to {after}{spread}, and {rows}."


def _faults(comparison: Comparison, learns_answers: bool) -> Iterator[str]:
    """Warnings if the model collapsed, does not stop or guesses. Such a model is never `better`."""
    if (drop := comparison.get("chosen_drop", 0)) > _DRIFTED:
        fault = "collapsed" if drop > _COLLAPSED else "may have collapsed"
        yield (
            f"The model {fault}: the log-probability of the chosen answers fell by {drop:.2g} per token. "
            "Try a lower train.learning_rate, or fewer epochs."
        )
    before, after = comparison["base"]["answers"]["endless"], comparison["tuned"]["answers"]["endless"]
    count = comparison["tuned"]["answers"]["count"]
    if after - before >= max(_FEWEST_ENDLESS, _MANY_CUT * count):
        yield (
            f"The model's answers no longer stop: {after:,} of {count:,} run on to the token limit, and "
            f"{before:,} did before. Try a lower train.learning_rate. If they are only long, run "
            "`looptrain eval` with a higher --max-new-tokens."
        )
    elif after == count >= _FEWEST_ENDLESS and learns_answers:  # no other method teaches where to stop
        yield f"None of the model's {count:,} answers stops before the token limit. Train it for longer."
    if (classes := comparison["tuned"].get("classes")) and _is_guessing(classes):
        names_one = classes["distinct_answers"] == 1
        fault = "predicts the same class for every row" if names_one else "has not clearly learnt the classes"
        yield (
            f"The model {fault}: {classes['accuracy']:.1%} are right, with a macro F1 of "
            f"{classes['macro_f1']:.1%}. Always predicting the majority class gets "
            f"{classes['commonest_share']:.1%}. Train for longer, or add rows of the rarer classes, "
            "held-out ones too."
        )
    fields = comparison["tuned"].get("repeating_fields")
    if fields and fields["accuracy"] <= fields["commonest_share"]:
        yield (
            f"The model has not clearly learnt the fields: where values repeat, {fields['accuracy']:.1%} are "
            f"right, and always giving the commonest gets {fields['commonest_share']:.1%}. Train for longer."
        )


def _is_guessing(classes: ClassResults) -> bool:
    """True unless the answers beat both chance and always predicting the majority class."""
    beats_majority = (
        classes["accuracy"] > classes["commonest_share"]
        or classes["macro_f1"] > classes["commonest_macro_f1"] + 1e-9
    )
    return classes["p_value"] > _GUESSING_LEVEL or not beats_majority


def notes_on(comparison: Comparison, model: str = "the model") -> Iterator[str]:
    """What was left out, and what limits the scores. `model` names the second model."""
    rows, overlapping = comparison["rows"], comparison["overlapping"]
    if overlapping and comparison["is_held_out"]:
        yield f"{overlapping:,} of the {rows + overlapping:,} rows also appear in training, and are left out."
    if comparison["prompts"] < rows:
        yield f"Rows with the same prompt count as one, so {rows:,} rows count as {comparison['prompts']:,}."
    tuned = comparison["tuned"]
    for name, change in comparison["difference"].items():
        if count := change.get("unreadable", 0):
            outcome = f"so the {name} decides nothing" if _is_unreadable(change) else "which are left out"
            yield (
                f"The judge's reply could not be read on {count:,} of {count + change['count']:,} prompts, "
                f"{outcome}. Its replies are in the run's judge.jsonl. To ask again, delete that file."
            )
    if (classes := tuned.get("classes")) and (outside := classes.get("outside_classes")):
        yield (
            f"On {outside:,} of {tuned['answers']['count']:,} rows, {model} gives all classes together under "
            "half of its probability. Answering freely, as an export does, it may name none."
        )


def _note_on_cuts(comparison: Comparison) -> Iterator[str]:
    base, tuned = comparison["base"], comparison["tuned"]
    has_scores = any(_suffers_from_cuts(name, comparison) for name in _measured(comparison))
    if has_scores and (_has_many_cut(base) or _has_many_cut(tuned)):
        yield (
            f"Of {tuned['answers']['count']:,} answers, the token limit cut {base['answers']['cut']:,} "
            f"before and {tuned['answers']['cut']:,} after, so no gain in a score counts. To let them "
            "finish, run `looptrain eval` with a higher --max-new-tokens."
        )
