"""Faults that a gain can hide: a model that collapsed, does not stop or guesses is never `better`."""

from collections.abc import Iterator
from typing import Any

from looptrain.evaluation.compare import Comparison

MANY_CUT = 0.2  # of the answers
# In nats a token. Healthy preference tuning lowers the chosen answers' likelihood too, but by less.
_DRIFTED, COLLAPSED = 0.7, 1.5
_FEWEST_ENDLESS = 3  # any model rambles on now and then
_GUESSING_LEVEL = 0.02


def faults(comparison: Comparison) -> Iterator[str]:
    """A warning for each."""
    if (drop := comparison.get("chosen_drop", 0)) > _DRIFTED:
        fault = "collapsed" if drop > COLLAPSED else "may have collapsed"
        yield (
            f"The model {fault}: the log-probability of the chosen answers fell by {drop:.2g} a token. "
            "Try a lower train.learning_rate, or fewer epochs."
        )
    before, after = (comparison[side]["answers"]["endless"] for side in ("base", "tuned"))
    count = comparison["tuned"]["answers"]["count"]
    if after - before >= max(_FEWEST_ENDLESS, MANY_CUT * count):
        yield (
            f"The model's answers no longer stop: {after:,} of {count:,} run on to the token limit, and "
            f"{before:,} did before. Try a lower train.learning_rate. If they are only long, run "
            "`looptrain eval` with a higher --max-new-tokens."
        )
    elif after == count >= _FEWEST_ENDLESS and "figure" not in comparison:  # only SFT teaches where to stop
        yield f"None of the model's {count:,} answers stops before the token limit. Train it for longer."
    if (classes := comparison["tuned"].get("classes")) and _is_guessing(classes):
        names_one = classes["distinct_answers"] == 1
        fault = "names the same class for every row" if names_one else "has not clearly learnt the classes"
        accuracy, f1, majority = (classes[key] for key in ("accuracy", "macro_f1", "commonest_share"))
        yield (
            f"The model {fault}: {accuracy:.1%} are right, with a macro F1 of {f1:.1%}. "
            f"Always naming the majority class gets {majority:.1%}. "
            "Train for longer, or add rows of the rarer classes, held-out ones too."
        )


def _is_guessing(classes: dict[str, Any]) -> bool:
    """Unless the answers beat both chance and always naming the majority class."""
    beats_majority = (
        classes["accuracy"] > classes["commonest_share"]
        or classes["macro_f1"] > classes["commonest_macro_f1"] + 1e-9
    )
    return bool(classes["p_value"] > _GUESSING_LEVEL or not beats_majority)
