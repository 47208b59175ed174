"""The verdict on a comparison: whether the second model is better, and one sentence on why."""

import math
from typing import Any

from looptrain.evaluation.classes import beats_chance
from looptrain.evaluation.compare import LOWER_IS_BETTER, ROUNDING, Comparison
from looptrain.methods.grpo import REWARD
from looptrain.methods.pairs import RANKED_RIGHTLY
from looptrain.reporting.text import format_change, format_figure

BETTER, WORSE, TOO_FEW, MIXED, SAME = "better", "worse", "too few rows to tell", "mixed", "no change"
_FEWEST_ROWS = 5  # with fewer, all of them improve by chance too often
_DIVERGED = 1.5  # a loss that grew this many times is worse, however few the rows
# These judge an answer's form. A model that says nothing useful gains on them, so they never make it better.
_FORM_SCORES = ("stops", "tool_invented")
_SUBJECTS = {
    "loss": "The loss",
    RANKED_RIGHTLY: "The share that is ranked rightly",
    "agreement": "Agreement with the teacher's likeliest token",
    REWARD: "The reward",
}
CHOSEN_ON_THESE_ROWS = (
    "These rows also chose this checkpoint as the best, which flatters it a little. "
    "For a clean figure, measure other rows: looptrain eval RUN --data FILE"
)


def direction(name: str, change: dict[str, Any]) -> int:
    """1 for a clear gain, -1 for a clear loss, and 0 where chance could explain the change."""
    if change["count"] < _FEWEST_ROWS or not change["interval"]:
        return 0
    gains = [-end if name in LOWER_IS_BETTER else end for end in change["interval"]]
    margin = ROUNDING if name == "loss" else 0
    return (min(gains) > margin) - (max(gains) < -margin)


def has_diverged(before: float | None, after: float | None) -> bool:
    return before is not None and (after is None or after > _DIVERGED * before + 0.1)


def with_verdict(comparison: Comparison, notes: list[str]) -> Comparison:
    """Add `verdict`, `headline`, `warnings` and `notes`."""
    changes = {name: change for name, change in comparison["difference"].items() if change["count"]}
    directions = {name: direction(name, change) for name, change in changes.items()}
    if comparison.get("figure") == RANKED_RIGHTLY:  # such a loss can fall while no more is ranked rightly
        directions["loss"] = min(directions["loss"], 0)
    improved, regressed = ([name for name in directions if directions[name] == sign] for sign in (1, -1))
    gains = [name for name in improved if name not in _FORM_SCORES]
    loss, guessing = changes["loss"], _guessing(comparison["tuned"])
    figure = comparison.get("figure")
    if figure != REWARD and has_diverged(comparison["base"]["loss"], comparison["tuned"]["loss"]):
        verdict = WORSE
    elif regressed:
        verdict = MIXED if gains else WORSE
    elif improved:
        is_from_few_rows = gains == ["loss"] and loss["improved"] < loss["regressed"]
        verdict = MIXED if guessing or is_from_few_rows or not gains else BETTER
    else:
        verdict = SAME if all(_is_unchanged(*each) for each in changes.items()) else TOO_FEW
    told = [figure] if figure == REWARD else [figure, "loss"] if figure else ["loss"]
    reasons = [_sentence(comparison, name) for name in told]
    for verb, names in ("Clearly improved", improved), ("Clearly regressed", regressed):
        if scores := [name for name in names if name not in ("loss", figure)]:
            listed = ", ".join(f"{name} {format_change(name, changes[name]['value'])}" for name in scores)
            reasons.append(f"{verb}: {listed}.")
    if verdict == TOO_FEW:
        notes = ["Chance could explain this change. Measure more rows, or train for longer.", *notes]
    headline = f"{verdict}. {' '.join(reasons)}"
    return comparison | {"verdict": verdict, "headline": headline, "warnings": guessing, "notes": notes}


def _is_unchanged(name: str, change: dict[str, Any]) -> bool:
    is_rounding = name == "loss" and max(map(abs, change["interval"] or [math.inf])) <= ROUNDING
    return is_rounding or not (change["improved"] or change["regressed"])


def _sentence(comparison: Comparison, name: str) -> str:
    change = comparison["difference"][name]
    before, after = (
        format_figure(name, comparison[side]["scores"][name]["value"]) for side in ("base", "tuned")
    )
    spread = ""
    if change["interval"]:
        value, low, high = (format_change(name, each) for each in (change["value"], *change["interval"]))
        spread = f" ({value}; 95% interval {low} to {high})"
    rows = f"{change['improved']:,} of {change['count']:,} rows improved"
    is_divergence = name == "loss" and comparison.get("figure") == "agreement"
    subject = "The divergence from the teacher" if is_divergence else _SUBJECTS[name]
    return f"{subject} went from {before} to {after}{spread}, and {rows}."


def _guessing(figures: dict[str, Any]) -> list[str]:
    """A warning, unless the model's classes beat both chance and always naming the commonest."""
    classes = figures.get("classes")
    if not classes or len(classes["names"]) < 2:
        return []
    matrix, scores = classes["confusion"], figures["scores"]
    accuracy = sum(row[index] for index, row in enumerate(matrix)) / sum(map(sum, matrix))
    f1 = scores.get("macro_f1", scores.get("f1"))["value"]
    beats_commonest = accuracy > classes["commonest_share"] or f1 > classes["commonest_macro_f1"] + 1e-9
    if beats_commonest and beats_chance(matrix):
        return []
    names_one = sum(map(any, zip(*matrix, strict=True))) == 1 and not any(row[-1] for row in matrix)
    fault = "names the same class for every row" if names_one else "has not clearly learnt the classes"
    return [
        f"The model {fault}: {accuracy:.1%} are right, with a macro F1 of {f1:.1%}. "
        f"Always naming the commonest class gets {classes['commonest_share']:.1%}. "
        "Train for longer, or add rows of the rarer classes."
    ]
