"""One self-contained HTML page for one run or several, made from the run folders' files alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from jinja2 import Environment, PackageLoader

from looptrain.config.load import dotted
from looptrain.reporting import charts
from looptrain.reporting.charts import Chart, Points, Series, thinned
from looptrain.reporting.history import Line, beside_first, is_evaluation, read_lines
from looptrain.reporting.text import MARKER, figure
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.summary import Summary
from looptrain.storage.files import read_json, write_text
from looptrain.terminal import printable

_STEP_CHARTS = {
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm, before clipping",
    "train/tokens_per_second": "Tokens a second",
    "memory/peak_gb": "Peak memory, GB",
}
_DATA_FIGURES = {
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
    name: str
    summary: Summary
    settings: dict[str, Any]
    preflight: dict[str, Any]
    steps: list[Line]
    evaluations: list[Line]
    generations: list[Line]

    @property
    def result(self) -> Line:
        """The evaluation of the weights in `final/`, or the latest while there are none."""
        return self._at_final_step(self.evaluations)

    @property
    def result_generations(self) -> Line:
        return self._at_final_step(self.generations)

    def _at_final_step(self, lines: list[Line]) -> Line:
        final = [line for line in lines if line["step"] == self.summary.final_step]
        return (final or lines or [{}])[-1]

    def values(self, key: str) -> list[float]:
        return [value for _, value in _points(self.steps, key)]


def write_report(folders: list[RunFolder], out: Path) -> None:
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    runs = [_read(folder, name) for folder, name in zip(folders, names, strict=True)]
    keys = list(dict.fromkeys(key for run in runs for line in run.evaluations for key in line))
    pages = Environment(
        loader=PackageLoader("looptrain.reporting", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters |= {"figure": figure, "setting": _setting, "label": _label, "median": median}
    pages.filters["split_at_markers"] = MARKER.split
    page = pages.get_template("report.html.jinja").render(
        runs=runs,
        measures=[key for key in keys if key.startswith("eval/")],
        charts=_charts(runs, keys),
        plot=charts,
        data_figures=_DATA_FIGURES,
        samples=_samples(runs),
        differing=_differing(runs),
    )
    write_text(out, page)


def _read(folder: RunFolder, name: str) -> ReportedRun:
    lines = read_lines(folder.metrics)
    return ReportedRun(
        name,
        folder.read_summary(),
        dotted(folder.read_config()),
        read_json(folder.preflight) if folder.preflight.exists() else {},
        steps=[line for line in lines if not is_evaluation(line)],
        evaluations=[line for line in lines if is_evaluation(line)],
        generations=read_lines(folder.samples),
    )


def _points(lines: list[Line], key: str) -> Points:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


def _charts(runs: list[ReportedRun], keys: list[str]) -> list[Chart]:
    def chart(title: str, trained: str = "", held_out: str = "") -> Chart:
        series = []
        for index, run in enumerate(runs):
            evaluated = _points(run.evaluations, held_out)
            series.append(Series(index, thinned(_points(run.steps, trained)), faint=bool(evaluated)))
            series.append(Series(index, evaluated, marked=True))
        of_shares = bool(held_out) and not trained.startswith("train/loss")
        return Chart(title, [each for each in series if each.points], of_shares, from_zero=not held_out)

    others = [key for key in keys if key.startswith("eval/") and key not in ("eval/loss", "eval/perplexity")]
    every = [
        chart("Loss: training (line), held out (dots)", "train/loss", "eval/loss"),
        *(chart(_label(key), key.replace("eval/", "train/", 1), key) for key in others),
        *(chart(title, key) for key, title in _STEP_CHARTS.items()),
    ]
    return [each for each in every if each.series]


def _samples(runs: list[ReportedRun]) -> list[dict[str, Any]]:
    """One entry for each prompt, with the answers of every run that was asked it."""
    entries: dict[str, dict[str, Any]] = {}
    for index, run in enumerate(runs):
        shown = run.result_generations
        for sample in beside_first(run.generations, shown) if shown else []:
            entry = entries.setdefault(sample["prompt"], sample | {"answers": {}})
            entry["answers"][index] = sample | {"step": shown["step"], "name": run.name}
    return list(entries.values())


def _differing(runs: list[ReportedRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "train.output_dir")
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def _label(key: str) -> str:
    measure, _, source = key.removeprefix("eval/").partition("/")
    return measure.replace("_", " ").capitalize().replace("json", "JSON") + (f": {source}" if source else "")


def _setting(value: Any) -> str:
    return (
        "unset"
        if value is None
        else value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False)
    )
