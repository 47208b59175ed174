"""One self-contained HTML page for one run or several, made from the run folders' files alone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

from jinja2 import Environment, PackageLoader

from looptrain.config.load import dotted
from looptrain.reporting import charts
from looptrain.reporting.charts import Chart, Points, Series, downsample
from looptrain.reporting.comparison import confusion_table, figures_table, remarks
from looptrain.reporting.text import CHAT_MARKER, format_value, is_share
from looptrain.runs.history import Line, is_evaluation, read_lines, with_initial_answers
from looptrain.runs.stored import StoredRun
from looptrain.runs.summary import Summary
from looptrain.storage.files import write_text
from looptrain.terminal import printable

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
    "tokens": "Tokens an epoch",
    "targets": "Of them, targets",
    "truncated": "Rows cut short",
}


@dataclass(frozen=True)
class ReportedRun:
    """What the page shows of one run."""

    name: str
    summary: Summary
    settings: dict[str, Any]
    preflight: dict[str, Any]
    steps: list[Line]
    evaluations: list[Line]
    generations: list[Line]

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

    @property
    def rate_search(self) -> dict[str, Any]:
        return {}

    def values(self, key: str) -> list[float]:
        """A training metric at each step that has it."""
        return [value for _, value in _points(self.steps, key)]


def write_report(folders: list[StoredRun], out: Path) -> None:
    """Write the page. Several runs are shown side by side."""
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    runs = [_read_run(folder, name) for folder, name in zip(folders, names, strict=True)]
    keys = list(dict.fromkeys(key for run in runs for line in run.evaluations for key in line))
    page = (
        _templates()
        .get_template("report.html.jinja")
        .render(
            runs=runs,
            measures=_measures(keys),
            charts=_charts(runs, keys),
            plot=charts,
            data_counts=_DATA_COUNTS,
            samples=_samples(runs),
            differing=_differing_settings(runs),
        )
    )
    write_text(out, page)


def comparison_html(comparison: dict[str, Any], warnings: Sequence[str] = ()) -> str:
    """The top of the report, without styles, for a notebook."""
    macros: Any = _templates().get_template("comparison.html.jinja").module
    return str(macros.verdict(comparison, warnings))


def result_html(status: str, folder: Path, summary: dict[str, Any]) -> str:
    """Where a run stands, for a notebook."""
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
    environment.filters |= {"figure": format_value, "setting": _setting, "label": _label, "median": median}
    environment.filters |= {each.__name__: each for each in (figures_table, confusion_table, remarks)}
    environment.filters |= {"split_at_markers": CHAT_MARKER.split, "is_share": _is_share}
    return environment


def _is_share(key: str) -> bool:
    return is_share(key.removeprefix("eval/"))


def _read_run(folder: StoredRun, name: str) -> ReportedRun:
    lines = read_lines(folder.metrics)
    return ReportedRun(
        name,
        folder.summary,
        dotted(folder.config),
        folder.preflight,
        steps=[line for line in lines if not is_evaluation(line)],
        evaluations=[line for line in lines if is_evaluation(line)],
        generations=read_lines(folder.samples),
    )


def _points(lines: list[Line], key: str) -> Points:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


def _measures(keys: list[str]) -> list[str]:
    """The held-out figures. Beside a reward, the loss is only its negative."""
    return [
        key for key in keys if key.startswith("eval/") and (key != "eval/loss" or "eval/reward" not in keys)
    ]


def _charts(runs: list[ReportedRun], keys: list[str]) -> list[Chart]:
    def chart(title: str, train_key: str = "", eval_key: str = "") -> Chart:
        series = []
        for index, run in enumerate(runs):
            evaluated = _points(run.evaluations, eval_key)
            series.append(Series(index, downsample(_points(run.steps, train_key)), faint=bool(evaluated)))
            series.append(Series(index, evaluated, has_dots=True))
        is_percentage = _is_share(eval_key)
        return Chart(title, [each for each in series if each.points], is_percentage, from_zero=not eval_key)

    undrawn = "eval/loss", "eval/perplexity", "eval/commonest_share"
    others = [key for key in keys if key.startswith("eval/") and key not in undrawn]
    first = "reward" if "train/reward" in keys or "eval/reward" in keys else "loss"
    others = [key for key in others if key != "eval/reward"]
    all_charts = [
        chart(f"{first.capitalize()}: training (line), held out (dots)", f"train/{first}", f"eval/{first}"),
        *(chart(_label(key), key.replace("eval/", "train/", 1), key) for key in others),
        *(chart(title, key) for key, title in _STEP_CHARTS.items()),
    ]
    return [each for each in all_charts if each.series]


def _samples(runs: list[ReportedRun]) -> list[dict[str, Any]]:
    """One entry for each held-out prompt, with the answer of each run that has it."""
    entries: dict[str, dict[str, Any]] = {}
    for index, run in enumerate(runs):
        shown = run.final_samples
        for sample in with_initial_answers(run.generations, shown) if shown else []:
            entry = entries.setdefault(sample["prompt"], sample | {"answers": {}})
            entry["answers"][index] = sample | {"step": shown["step"], "name": run.name}
    return list(entries.values())


def _differing_settings(runs: list[ReportedRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "train.output_dir")
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def _label(key: str) -> str:
    """A metric's title: `eval/valid_json` becomes "Valid JSON"."""
    measure, _, source = key.removeprefix("eval/").partition("/")
    return measure.replace("_", " ").capitalize().replace("json", "JSON").replace(" f1", " F1").replace(
        "Rouge l", "ROUGE-L"
    ) + (f": {source}" if source else "")


def _setting(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
