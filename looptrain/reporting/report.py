"""One self-contained HTML page for one run or several, made from the run folders' files alone."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from html import escape
from itertools import filterfalse
from pathlib import Path
from statistics import fmean, median
from typing import Any

from jinja2 import Environment, PackageLoader

from looptrain.config.load import dotted
from looptrain.methods.metric import Metric
from looptrain.reporting.comparison import Comparison, class_tables, metrics_table, remarks
from looptrain.reporting.text import (
    CHAT_MARKER,
    MAJORITY_SHARE,
    StoredMetrics,
    best_metric,
    find_metric,
    format_metric,
    format_value,
)
from looptrain.runs.history import Line, is_evaluation, prompt_key, read_lines, with_initial_answers
from looptrain.runs.stored import StoredRun
from looptrain.runs.summary import Summary
from looptrain.storage.files import write_text
from looptrain.terminal import printable

_MAX_POINTS = 240  # per line in a chart
_STEP_CHARTS = {
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm, before clipping",
    "train/tokens_per_second": "Tokens a second",
    "memory/peak_gb": "Peak memory, GB",
}
_DATA_COUNTS = {
    "format": "Format",
    "rows": "Rows read",
    "train_rows": "Trained on",
    "eval_rows": "Held out",
    "tokens": "Tokens per epoch",
    "targets": "Of them, targets",
    "truncated": "Rows cut short",
}
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class ReportedRun:
    """What the page shows of one run."""

    name: str
    summary: Summary
    settings: dict[str, Any]
    preflight: dict[str, Any]
    metrics: StoredMetrics
    steps: list[Line]
    evaluations: list[Line]
    generations: list[Line]

    @classmethod
    def of(cls, run: StoredRun, name: str) -> "ReportedRun":
        lines = read_lines(run.metrics)
        logged = {key.partition("/")[2] for line in lines for key in line}
        metrics = {key: metric for key, metric in run.preflight.get("metrics", {}).items() if key in logged}
        steps, evaluations = list(filterfalse(is_evaluation, lines)), list(filter(is_evaluation, lines))
        for line in evaluations if best_metric(metrics).replaces_loss else ():
            line.pop("eval/loss", None)  # it says nothing of quality
        settings, generations = dotted(run.config), read_lines(run.samples)
        return cls(name, run.summary, settings, run.preflight, metrics, steps, evaluations, generations)

    @property
    def final_evaluation(self) -> Line:
        """The evaluation of the weights in `final/`, or the latest while there are none."""
        return self._at_final_step(self.evaluations)

    @property
    def final_samples(self) -> Line:
        """The line of samples.jsonl that goes with `final_evaluation`."""
        return self._at_final_step(self.generations)

    def _at_final_step(self, lines: list[Line]) -> Line:
        final = [line for line in lines if line["step"] == self.summary.final_step]
        return (final or lines or [{}])[-1]

    def values(self, key: str) -> list[float]:
        """A training metric at each step that has it."""
        return [value for _, value in _points(self.steps, key)]


@dataclass(frozen=True)
class Series:
    run: int  # the run's index on the page, which picks the colour
    points: Points
    has_dots: bool = False  # for evaluations, which are few
    faint: bool = False


@dataclass(frozen=True)
class Chart:
    """One chart's lines and axes. The template draws it as SVG, so that the page needs no script."""

    title: str
    series: list[Series]
    is_percentage: bool
    from_zero: bool

    LEFT, RIGHT, TOP, BOTTOM = 66, 468, 10, 216  # the plot area within a 490 by 244 drawing

    @cached_property
    def x_ticks(self) -> list[float]:
        return [tick for tick in _ticks(0, self._last_step, min_gap=1) if tick <= self._last_step]

    @cached_property
    def y_ticks(self) -> list[float]:
        values = [y for each in self.series for _, y in each.points]
        ticks = _ticks(0 if self.from_zero else min(values), max(values))
        return _ticks(0, 1) if self.is_percentage and ticks[-1] > 1 else ticks

    @cached_property
    def _last_step(self) -> float:
        return max(1, *(each.points[-1][0] for each in self.series))

    def x(self, step: float) -> float:
        return round(self.LEFT + (self.RIGHT - self.LEFT) * step / self._last_step, 1)

    def y(self, value: float) -> float:
        low, high = self.y_ticks[0], self.y_ticks[-1]
        return round(self.BOTTOM - (self.BOTTOM - self.TOP) * (value - low) / (high - low), 1)


def write_report(stored: list[StoredRun], out: Path) -> None:
    """Write the page. Several runs are shown side by side."""
    names = [run.path.resolve().name for run in stored]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in stored]
    runs = list(map(ReportedRun.of, stored, names))
    measures = {  # by their keys in metrics.jsonl
        key: find_metric(key.removeprefix("eval/"), run.metrics)
        for run in runs
        for line in run.evaluations
        for key in line
        if key.startswith("eval/")
    }
    template = _templates().get_template("report.html.jinja")
    page = template.render(
        runs=runs,
        measures=measures,
        charts=_charts(runs, list(measures.values())),
        data_counts=_DATA_COUNTS,
        samples=_samples(runs),
        differing=_differing_settings(runs),
    )
    write_text(out, page)


def comparison_html(comparison: Comparison, warnings: Sequence[str] = ()) -> str:
    """The top of the report, without styles, for a notebook."""
    macros: Any = _templates().get_template("comparison.html.jinja").module
    return str(macros.verdict(comparison, warnings))


def result_html(status: str, folder: Path, summary: dict[str, Any]) -> str:
    """A run's status and verdict as HTML, for a notebook."""
    lines = [f"The run in {folder} has {status} at step {summary.get('step', 0):,}."]
    comparison, warnings = summary.get("comparison"), summary.get("warnings", [])
    page = "".join(f"<p>{escape(printable(line))}</p>" for line in lines + ([] if comparison else warnings))
    return page + (comparison_html(comparison, warnings) if comparison else "")


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("looptrain.reporting", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"number": format_value, "setting": _setting, "title_of": _title, "median": median}
    environment.filters |= {each.__name__: each for each in (metrics_table, class_tables, remarks)}
    environment.filters |= {"split_at_markers": CHAT_MARKER.split, "show": format_metric}
    return environment


def _charts(runs: list[ReportedRun], evaluated: list[Metric]) -> list[Chart]:
    def chart(title: str, train_key: str, metric: Metric | None = None) -> Chart:
        series = []
        for index, run in enumerate(runs):
            dots = _points(run.evaluations, f"eval/{metric.name}") if metric else []
            series.append(Series(index, _downsample(_points(run.steps, train_key)), faint=bool(dots)))
            series.append(Series(index, dots, has_dots=True))
        drawn = [each for each in series if each.points]
        return Chart(title, drawn, is_percentage=bool(metric and metric.is_share), from_zero=not metric)

    main = {metric.name: metric for metric in (best_metric(run.metrics) for run in runs)}
    others = [each for each in evaluated if each.name not in (*main, "perplexity", MAJORITY_SHARE.name)]
    legend = "training (line), held out (dots)"
    charts = [chart(f"{_title(metric)}: {legend}", f"train/{name}", metric) for name, metric in main.items()]
    charts += [chart(_title(metric), f"train/{metric.name}", metric) for metric in others]
    charts += [chart(title, key) for key, title in _STEP_CHARTS.items()]
    return [each for each in charts if each.series]


def _points(lines: list[Line], key: str) -> Points:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


def _downsample(points: Points) -> Points:
    """Average neighbouring steps, so that a long run's page stays small and readable."""
    size = max(1, math.ceil(len(points) / _MAX_POINTS))
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(y for _, y in group)) for group in groups]


def _ticks(low: float, high: float, min_gap: float = 0) -> list[float]:
    """Round values that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-3):
        low, high = min(0, low * 1.25), max(0, high * 1.25) if high else 1
    rough = max((high - low) / 5, min_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _samples(runs: list[ReportedRun]) -> list[dict[str, Any]]:
    """One entry for each held-out prompt, with the answer of each run that has it."""
    entries: dict[tuple[str, ...], dict[str, Any]] = {}
    for index, run in enumerate(runs):
        shown = run.final_samples
        for sample in with_initial_answers(run.generations, shown) if shown else []:
            entry = entries.setdefault(prompt_key(sample), sample | {"answers": {}})
            entry["answers"][index] = sample | {"step": shown["step"], "name": run.name}
    return list(entries.values())


def _differing_settings(runs: list[ReportedRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "train.output_dir")
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def _title(metric: Metric) -> str:
    """`valid_json` becomes "Valid JSON", and `loss/faq` becomes "Loss: faq"."""
    name, _, source = metric.name.partition("/")
    title = metric.label or name.replace("_", " ")
    for written, proper in {"json": "JSON", " f1": " F1", "rouge l": "ROUGE-L"}.items():
        title = title.replace(written, proper)
    return title[:1].upper() + title[1:] + (f": {source}" if source and not metric.label else "")


def _setting(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
