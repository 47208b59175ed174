"""The verdict on a comparison: whether the second model is better, and one sentence on why."""

import math
from collections.abc import Iterator, Sequence

from looptrain.evaluation.compare import LOWER_IS_BETTER, RANKED_RIGHTLY, REWARD, Change, Comparison
from looptrain.evaluation.faults import COLLAPSED, MANY_CUT, faults
from looptrain.reporting.text import format_change, format_figure

BETTER, WORSE, TOO_FEW, MIXED, SAME = "better", "worse", "too few rows to tell", "mixed", "no change"
_FEWEST_PROMPTS = 5  # with fewer, all of them improve by chance too often
# The significance level of the loss, and the one that all other figures share. Together they are well below
# 5%, since skewed changes pass a test more often than its level says.
_LOSS_LEVEL, _SHARED_LEVEL = 0.005, 0.02
_PICKED_LOSS = 8  # picking the best step favours the skewed samples on which Student's test errs most
_SURELY_DIVERGED = 1.0  # nats; a loss that grew by half and by this much is worse, however few the rows
# These judge an answer's form. A model that says nothing useful gains on them, so they never make it better.
FORM_SCORES = ("stops", "tool_invented")
_SUBJECTS = {
    "loss": "The loss",
    RANKED_RIGHTLY: "The share that is ranked rightly",
    "agreement": "Agreement with the teacher's likeliest token",
    REWARD: "The reward",
}


def has_diverged(before: float | None, after: float | None) -> bool:
    return before is not None and (after is None or after > 1.5 * before + 0.1)


def directions(comparison: Comparison, steps_tried: Sequence[int] = (1, 1)) -> dict[str, int]:
    """For each figure: 1 for a gain that is clear and large enough, -1 for such a loss, and otherwise 0.

    `steps_tried` says, for each model, from how many steps these very rows picked it as the best.
    """
    changes, figure = _deciding(comparison), comparison.get("figure")
    sharing = sum(_has_moved(change) for name, change in changes.items() if name != "loss")
    found = {}
    for name, change in changes.items():
        gain = (change["value"] or 0) * (-1 if name in LOWER_IS_BETTER else 1)
        level = _LOSS_LEVEL if name == "loss" else _SHARED_LEVEL / max(sharing, 1)
        if (steps := steps_tried[1 if gain > 0 else 0]) > 1:
            level /= steps * (_PICKED_LOSS if name == "loss" else 1)
        is_clear = change["count"] >= _FEWEST_PROMPTS and change["p_value"] <= level
        # Cut answers lower a score. Those of the first model can fake a gain, but never a loss.
        sides = ("base", "tuned") if gain > 0 else ("tuned",)
        is_void = name not in ("loss", figure, "stops") and any(_has_many_cut(comparison, at) for at in sides)
        counts = is_clear and abs(gain) >= change["threshold"] and not is_void
        found[name] = int(math.copysign(1, gain)) if counts and gain else 0
    return found


def with_verdict(
    comparison: Comparison,
    notes: Sequence[str] = (),
    steps_tried: Sequence[int] = (1, 1),
    may_guess: bool = False,
) -> Comparison:
    """Add `verdict`, `headline`, `warnings` and `notes`. `may_guess` is for classes that went unscored."""
    found, warnings = directions(comparison, steps_tried), list(faults(comparison))
    verdict, figure = _decide(comparison, found, bool(warnings)), comparison.get("figure")
    told = [figure] if figure == REWARD else [figure, "loss"] if figure else ["loss"]
    reasons, changes = [_sentence(comparison, name) for name in told], comparison["difference"]
    for verb, sign in ("Clearly improved", 1), ("Clearly regressed", -1):
        if scores := [name for name in found if found[name] == sign and name not in told]:
            listed = ", ".join(f"{name} {format_change(name, changes[name]['value'])}" for name in scores)
            reasons.append(f"{verb}: {listed}.")
    if not comparison["is_held_out"] and verdict != WORSE:  # knowing the rows cannot make a model look worse
        verdict = TOO_FEW
        reasons = [
            "Every row also appears in training, so these figures cannot tell whether the model got better. "
            "Measure rows with other prompts: looptrain eval RUN --data FILE"
        ]
    elif may_guess and verdict == BETTER:
        verdict = TOO_FEW
        reasons.append("The answers are classes and none was scored, so the model may be guessing.")
    elif verdict == TOO_FEW and found.get("loss", 0) > 0:
        notes = ["The loss clearly fell, but the ranking has not clearly improved. Train for longer.", *notes]
    elif verdict == TOO_FEW:
        notes = ["Chance could explain this change. Measure more rows, or train for longer.", *notes]
    elif verdict == SAME and any(map(_has_moved, changes.values())):
        reasons.append("That is too small to matter.")
    return comparison | {
        "verdict": verdict,
        "headline": f"{verdict}. {' '.join(reasons)}",
        "warnings": warnings,
        "notes": [*notes, *_notes(comparison, steps_tried)],
    }


def _decide(comparison: Comparison, found: dict[str, int], has_faults: bool) -> str:
    before, after = (comparison[side]["loss"] for side in ("base", "tuned"))
    has_grown = "loss" in found and has_diverged(before, after)
    if has_grown and (after is None or found["loss"] < 0 or after > before + _SURELY_DIVERGED):
        return WORSE
    if comparison.get("chosen_drop", 0) > COLLAPSED:
        return WORSE
    improved = [name for name in found if found[name] > 0]
    if "loss" in improved and not _loss_may_decide(comparison):
        improved.remove("loss")
    gains, loss = [name for name in improved if name not in FORM_SCORES], comparison["difference"]["loss"]
    if -1 in found.values():
        return MIXED if gains else WORSE
    if improved:
        is_from_few_rows = gains == ["loss"] and loss["improved"] < loss["regressed"]
        return MIXED if has_faults or has_grown or is_from_few_rows or not gains else BETTER
    changes = _deciding(comparison).values()
    return SAME if changes and all(map(_is_small, changes)) else TOO_FEW


def _deciding(comparison: Comparison) -> dict[str, Change]:
    """The figures that have a say. Beside a reward, the loss is only its negative."""
    changes = {name: change for name, change in comparison["difference"].items() if change["count"]}
    return {name: changes[name] for name in changes if (name, comparison.get("figure")) != ("loss", REWARD)}


def _loss_may_decide(comparison: Comparison) -> bool:
    """A loss on preferences can fall in a model that ranks no better than chance, or that drifts away."""
    if comparison.get("figure") != RANKED_RIGHTLY:
        return True
    low, _ = comparison["tuned"]["scores"][RANKED_RIGHTLY]["interval"] or (0, 1)
    has_not_fallen = (comparison["difference"][RANKED_RIGHTLY]["value"] or 0) >= 0
    return bool(low > 0.5 and has_not_fallen and comparison.get("chosen_drop", 0) <= 0)


def _has_moved(change: Change) -> bool:
    return bool(change["improved"] or change["regressed"])


def _is_small(change: Change) -> bool:
    return not _has_moved(change) or max(map(abs, change["interval"] or [math.inf])) < change["threshold"]


def _has_many_cut(comparison: Comparison, side: str) -> bool:
    answers = comparison[side]["answers"]
    return bool(answers["cut"] > MANY_CUT * answers["count"])


def _sentence(comparison: Comparison, name: str) -> str:
    change = comparison["difference"][name]
    before, after = (
        format_figure(name, comparison[side]["scores"][name]["value"]) for side in ("base", "tuned")
    )
    spread = ""
    if change["interval"]:
        value, low, high = (format_change(name, each) for each in (change["value"], *change["interval"]))
        spread = f" ({value}; 95% interval {low} to {high})"
    unit = "rows" if comparison["prompts"] == comparison["rows"] else "prompts"
    rows = f"{change['improved']:,} of {change['count']:,} {unit} improved"
    is_divergence = name == "loss" and comparison.get("figure") == "agreement"
    subject = "The divergence from the teacher" if is_divergence else _SUBJECTS[name]
    return f"{subject} went from {before} to {after}{spread}, and {rows}."


def _notes(comparison: Comparison, steps_tried: Sequence[int]) -> Iterator[str]:
    rows, overlapping = comparison["rows"], comparison["overlapping"]
    if overlapping and comparison["is_held_out"]:
        yield f"{overlapping:,} of the {rows + overlapping:,} rows also appear in training, and are left out."
    if comparison["prompts"] < rows:
        yield f"Rows with the same prompt count as one, so {rows:,} rows count as {comparison['prompts']:,}."
    has_scores = _deciding(comparison).keys() - {"loss", "stops", comparison.get("figure")}
    if has_scores and any(_has_many_cut(comparison, side) for side in ("base", "tuned")):
        before, after = (comparison[side]["answers"] for side in ("base", "tuned"))
        yield (
            f"Of {after['count']:,} answers, the token limit cut {before['cut']:,} before and "
            f"{after['cut']:,} after, so no gain in a score counts. To let them finish, run "
            "`looptrain eval` with a higher --max-new-tokens."
        )
    if max(steps_tried) > 1:
        yield (
            "These rows also chose this checkpoint as the best, which flatters its figures a little. The "
            "verdict allows for that. For clean figures, measure other rows: looptrain eval RUN --data FILE"
        )
