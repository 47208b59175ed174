"""Formatting numbers and text for the console, the trackers and the report."""

import re
from typing import Any

from looptrain.config.schema import SCORES

_EXCERPT_CHARACTERS = 160
CHAT_MARKER = re.compile(r"(<\|[^<>\s]+\|>)")  # a special token such as <|im_start|>


def format_value(value: Any) -> str:
    """A metric for reading: 4 significant digits or thousands separators, and "n/a" for None."""
    if value is None:
        return "n/a"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def is_share(name: str) -> bool:
    """Whether a figure is shown as a percentage. A score of the user's may have any scale."""
    return name in (
        *SCORES,
        "token_accuracy",
        "commonest_share",
        "ranked_rightly",
        "agreement",
        "rewards/accuracies",
    )


def format_figure(name: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.1%}" if is_share(name) else format_value(float(value))


def format_change(name: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:+.1%}" if is_share(name) else f"{value:+.3g}" if abs(value) < 1000 else f"{value:+,.0f}"


def excerpt(text: str, *, from_end: bool = False) -> str:
    """The start of the text, or its end, on one short line."""
    text = " ".join(text.split())
    if len(text) <= _EXCERPT_CHARACTERS:
        return text
    return "..." + text[-_EXCERPT_CHARACTERS:] if from_end else text[:_EXCERPT_CHARACTERS] + "..."
