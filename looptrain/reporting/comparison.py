"""Comparisons of models: the JSON that `eval --json` prints and summary.json stores, and its tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from looptrain.methods.metric import LOSS, Metric
from looptrain.reporting.text import (
    StoredMetrics,
    best_metric,
    excerpt,
    find_metric,
    format_change,
    format_metric,
    label_of,
    prompt_excerpt,
)

_MAX_CLASSES_SHOWN = 12
_LARGE_DIVERGENCE = 0.7  # nats per token: the base's tokens are then about half as likely
_SHARE, _NONE = Metric("share", is_share=True), {"value": None}
Table = list[list[str]]  # its first row is the heading
RowResult = dict[str, Any]  # a row of `eval --out`, which has columns for each metric


class StoredEstimate(TypedDict):
    value: float | None
    count: int
    interval: list[float] | None


class MetricChange(StoredEstimate):
    improved: int  # a count of prompts
    regressed: int
    p_value: float
    threshold: float  # the least change that matters
    unreadable: NotRequired[int]  # prompts that are left out, since a judge's reply could not be read


class ClassScores(TypedDict):
    name: str
    count: int
    precision: float | None
    recall: float


class ConfidenceBand(TypedDict):
    """The answers whose probability is at least `lowest`. In a calibration, only up to the next tenth."""

    lowest: float
    count: int
    coverage: float  # their share of all answers
    probability: float | None  # their mean
    accuracy: float | None


class ClassResults(TypedDict):
    count: int
    names: list[str]  # the largest class first
    confusion: list[list[int]]  # a row for each name; its last column counts all other answers
    accuracy: float
    macro_f1: float
    distinct_answers: int
    commonest_share: float  # the accuracy of always predicting the majority class
    commonest_macro_f1: float
    p_value: NotRequired[float]  # from a permutation test of the answers against shuffled ones
    by_class: NotRequired[list[ClassScores]]
    # These need the answers' probabilities.
    calibration: NotRequired[list[ConfidenceBand]]
    calibration_error: NotRequired[float]  # the expected calibration error
    thresholds: NotRequired[list[ConfidenceBand]]
    outside_classes: NotRequired[int]  # rows on which the classes together have under half the probability


class ModelResults(TypedDict):
    scores: dict[str, StoredEstimate]  # every metric, the loss included
    answers: dict[str, int]  # `count`; `cut` at the token limit; `endless`, if also past the reference
    loss: NotRequired[float | None]
    perplexity: NotRequired[float | None]
    classes: NotRequired[ClassResults]
    repeating_fields: NotRequired[dict[str, float]]  # their `accuracy`, and their `commonest_share`


class Forgetting(TypedDict):
    """The change from the base model on general text, in nats per token."""

    base_loss: float | None
    loss: StoredEstimate  # the change in loss
    divergence: StoredEstimate


class Comparison(TypedDict):
    rows: int
    prompts: int
    overlapping: int  # rows that also appear in training
    is_held_out: bool  # false if every row also appears in training
    base: ModelResults
    tuned: ModelResults
    difference: dict[str, MetricChange]  # for each metric that affects the verdict
    metrics: StoredMetrics
    figure: NotRequired[str]  # the name of the method's own metric, if it affects the verdict
    chosen_drop: NotRequired[float]  # see `Method.chosen_drop`
    forgetting: NotRequired[Forgetting]
    # The verdict adds these.
    verdict: NotRequired[str]
    headline: NotRequired[str]
    warnings: NotRequired[list[str]]
    notes: NotRequired[list[str]]
    # Only `looptrain eval` adds these.
    worst: NotRequired[list[RowResult]]
    runs: NotRequired[list[str]]  # where two runs are compared, in place of "base" and "tuned"


class RankedModel(ModelResults):
    name: str
    difference: NotRequired[dict[str, MetricChange]]  # from the best model, which has none
    standing: str  # best, worse, too close to tell, or not judged if many answers were cut or not graded


class Ranking(TypedDict):
    ranked_by: str
    ranking: list[RankedModel]  # the best first
    rows: int
    metrics: StoredMetrics
    notes: list[str]
    warnings: list[str]


def before_and_after(comparison: Comparison, name: str) -> tuple[float | None, float | None]:
    return comparison["base"]["scores"][name]["value"], comparison["tuned"]["scores"][name]["value"]


def comparison_text(comparison: Comparison, with_warnings: bool = True) -> str:
    """The comparison as text. The verdict comes last, so that it stays visible in a terminal."""
    parts = [_worst_answer(row, comparison) for row in comparison.get("worst", ())]
    tables = [*class_tables(comparison, is_short=True), metrics_table(comparison)]
    parts += map(_aligned, tables)
    closing = [*remarks(comparison), f"Verdict: {comparison['headline']}"]
    if with_warnings:
        closing += [f"warning: {warning}" for warning in comparison["warnings"]]
    return "\n\n".join([*parts, "\n".join(closing)])


def metrics_table(comparison: Comparison) -> Table:
    """A row for each metric that covers any eval rows."""
    models = comparison.get("runs", ["base", "tuned"])
    table = [["", "rows", *models, "change (95% interval)", "improved", "regressed"]]
    for name, estimate in comparison["tuned"]["scores"].items():
        if not estimate["count"]:
            continue
        metric, changed = find_metric(name, comparison["metrics"]), ["", "", ""]
        values = [format_metric(metric, value) for value in before_and_after(comparison, name)]
        if change := comparison["difference"].get(name):
            changed = [_with_interval(metric, change), f"{change['improved']:,}", f"{change['regressed']:,}"]
        table.append([label_of(metric), f"{estimate['count']:,}", *values, *changed])
    return table


def class_tables(comparison: Comparison, is_short: bool = False) -> list[Table]:
    """The tuned model's confusion matrix, its scores by class, its thresholds and its calibration."""
    if not (classes := comparison["tuned"].get("classes")):
        return []

    def table(items: Sequence[Mapping[str, Any]], first: str, columns: dict[str, str]) -> Table:
        def row(item: Mapping[str, Any]) -> list[str]:
            name = excerpt(item["name"]) if "name" in item else f"{item['lowest']:g}"
            return [name, f"{item['count']:,}", *(format_metric(_SHARE, item[key]) for key in columns)]

        return [[first, "rows", *columns.values()], *map(row, items)]

    by_class = classes.get("by_class", [])[: _MAX_CLASSES_SHOWN if is_short else None]
    bins = [] if is_short else classes.get("calibration", [])
    tables = [
        _confusion_table(classes),
        table(by_class, "class", {"precision": "precision", "recall": "recall"}),
        table(classes.get("thresholds", []), "threshold", {"coverage": "coverage", "accuracy": "accuracy"}),
        table(bins, "calibration, from", {"probability": "mean probability", "accuracy": "accuracy"}),
    ]
    return [each for each in tables if len(each) > 1]


def ranking_text(ranking: Ranking) -> str:
    """One row for each model, the best first."""
    best, key = ranking["ranking"][0], find_metric(ranking["ranked_by"], ranking["metrics"])
    names = [name for name, each in best["scores"].items() if each["count"] and name != "perplexity"]
    metrics = [find_metric(name, ranking["metrics"]) for name in dict.fromkeys([key.name, *names])]
    table = [["", *map(label_of, metrics), "cut", f"{label_of(key)}, from the best (95% interval)", ""]]
    for place, model in enumerate(ranking["ranking"], 1):
        values = [format_metric(each, model["scores"].get(each.name, _NONE)["value"]) for each in metrics]
        change = model.get("difference", {}).get(key.name)
        against = [_with_interval(key, change) if change else "", model["standing"]]
        table.append([f"{place} {model['name']}", *values, f"{model['answers']['cut']:,}", *against])
    warnings = [f"warning: {each}" for each in ranking["warnings"]]
    closing = [f"Measured on {ranking['rows']:,} rows.", *ranking["notes"], *warnings]
    return "\n".join([_aligned(table), "", *closing])


def _confusion_table(classes: ClassResults) -> Table:
    """The tuned model's answers to each class. Beyond the largest classes, answers count as `other`."""
    shown = min(len(classes["names"]), _MAX_CLASSES_SHOWN)
    table = [["reference \\ answer", *map(str, range(1, shown + 1)), "other"]]
    for number, (name, row) in enumerate(
        zip(classes["names"][:shown], classes["confusion"], strict=False), 1
    ):
        table.append([f"{number} {excerpt(name)}", *map(str, row[:shown]), str(sum(row[shown:]))])
    return table


def remarks(comparison: Comparison) -> Iterator[str]:
    """The sentences that go under the table of metrics."""
    if classes := comparison["tuned"].get("classes"):
        share, f1 = classes["commonest_share"], classes["commonest_macro_f1"]
        yield f"Always predicting the majority class gets {share:.1%} right, with a macro F1 of {f1:.1%}."
        if (count := classes.get("count", len(classes["names"]))) > _MAX_CLASSES_SHOWN:
            yield f"The confusion matrix shows the {_MAX_CLASSES_SHOWN} largest of {count} classes."
        if (error := classes.get("calibration_error")) is not None:
            yield f"The probabilities are {error:.1%} from the accuracy, on average (the calibration error)."
    if forgetting := comparison.get("forgetting"):
        change, divergence = forgetting["loss"], forgetting["divergence"]["value"]
        yield (
            f"Forgetting, on {change['count']} general texts: the loss changed by "
            f"{_with_interval(LOSS, change)} from {format_metric(LOSS, forgetting['base_loss'])}, and the "
            f"KL divergence from the base is {format_metric(LOSS, divergence)} nats per token."
        )
        if (divergence or 0) > _LARGE_DIVERGENCE:
            yield "That is a lot. If the model must stay general, train it less, or mix in general rows."
    yield from comparison["notes"]


def _with_interval(metric: Metric, change: StoredEstimate) -> str:
    ends = " to ".join(format_change(metric, end) for end in change["interval"] or ())
    return format_change(metric, change["value"]) + (f" ({ends})" if ends else "")


def _worst_answer(row: RowResult, comparison: Comparison) -> str:
    metric = best_metric(comparison["metrics"])
    value = f"{label_of(metric)} {format_metric(metric, row[metric.name])}"
    texts = {"prompt": prompt_excerpt(row["prompt"]), "reference": excerpt(row["reference"])}
    first, second = ("first", "second") if "runs" in comparison else ("base", "tuned")
    for label, prefix in (first, "base_"), (second, ""):
        texts[label] = excerpt(row[f"{prefix}answer"]) + (" [cut]" if row[f"{prefix}cut"] else "")
    lines = [f"  {label:<9}  {text}" for label, text in texts.items()]
    return "\n".join([f"Among the worst: {row['source']}, row {row['row']}, {value}", *lines])


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)
