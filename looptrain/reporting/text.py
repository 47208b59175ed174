"""Formatting metrics and text for the console, the trackers and the report."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from looptrain.config.schema import SCORES
from looptrain.methods.metric import LOSS, Metric

CHAT_MARKER = re.compile(r"(<\|[^<>\s]+\|>)")  # a special token such as <|im_start|>
MAJORITY_SHARE = Metric("commonest_share", "majority class share", is_share=True)
_EXCERPT_CHARACTERS = 160
# The metrics that belong to no method.
_GENERAL = {name: Metric(name, higher_is_better=name != "tool_invented", is_share=True) for name in SCORES}
_GENERAL |= {"judge": Metric("judge"), LOSS.name: LOSS, MAJORITY_SHARE.name: MAJORITY_SHARE}

# A method's metrics by name, as JSON. With these a run can be shown without loading the method's code.
StoredMetrics = Mapping[str, Mapping[str, Any]]


def store_metrics(metrics: Iterable[Metric | None]) -> StoredMetrics:
    return {metric.name: asdict(metric) for metric in metrics if metric}


def find_metric(name: str, stored: StoredMetrics) -> Metric:
    """The metric with this name. An unknown one, such as a user's score, is better when higher."""
    if name.startswith("fields/"):
        return Metric(name, name.replace("fields/", "field ", 1), is_share=True)
    return Metric(**stored[name]) if name in stored else _GENERAL.get(name, Metric(name))


def best_metric(stored: StoredMetrics) -> Metric:
    """The metric that picks the best step: the loss, unless a metric replaces it."""
    replacing = (name for name in stored if find_metric(name, stored).replaces_loss)
    return find_metric(next(replacing, LOSS.name), stored)


def label_of(metric: Metric) -> str:
    return metric.label or metric.name.replace("_", " ")


def format_value(value: Any) -> str:
    """A number for reading: 4 significant digits or thousands separators, and "n/a" for None."""
    if value is None:
        return "n/a"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def format_metric(metric: Metric, value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.1%}" if metric.is_share else format_value(float(value))


def format_change(metric: Metric, value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:+.1%}" if metric.is_share else f"{value:+.3g}" if abs(value) < 1000 else f"{value:+,.0f}"


def excerpt(text: str) -> str:
    """The start of the text, on one short line."""
    text = " ".join(text.split())
    return text if len(text) <= _EXCERPT_CHARACTERS else text[:_EXCERPT_CHARACTERS] + "..."


def prompt_excerpt(prompt: str) -> str:
    """The end of a prompt, where its question is, on one short line and without the template's markers."""
    return excerpt(CHAT_MARKER.sub(" ", prompt)[::-1])[::-1]


def megabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
