"""Formatting numbers and text for the console, the trackers and the report."""

import re
from typing import Any

_EXCERPT = 160  # characters
MARKER = re.compile(r"(<\|[^<>\s]+\|>)")  # a chat template's, such as <|im_start|>


def figure(value: Any) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def excerpt(text: str, *, from_end: bool = False) -> str:
    text = " ".join(text.split())
    if len(text) <= _EXCERPT:
        return text
    return "..." + text[-_EXCERPT:] if from_end else text[:_EXCERPT] + "..."
