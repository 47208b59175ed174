"""`looptrain eval`: a run's result beside its base model, on held-out rows."""

import json
from argparse import Namespace
from typing import Any, get_args

from rich.console import Console
from rich.table import Table

from looptrain.config.load import as_tables, build_config
from looptrain.config.schema import Config, Score
from looptrain.data.prepare import PreparedData, prepare_data
from looptrain.errors import InputError
from looptrain.evaluation.compare import measure_result
from looptrain.model.base import find_base
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import read_json
from looptrain.terminal import say, warn


def run(args: Namespace) -> int:
    folder = RunFolder.existing(args.run)
    config = folder.read_config()
    data = _data_from_file(config, args.data) if args.data else _held_out_data(config, folder)
    scores = args.scores if args.scores is not None else config.eval.scores or get_args(Score)
    results: dict[str, Any] = {"rows": len(data.eval)}
    for name in "tuned", "base":
        say(f"Measuring the {name} model on {len(data.eval):,} rows.")
        results[name] = measure_result(folder, data, scores, base_only=name == "base")
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        Console(markup=False, highlight=False).print(_table(results))
    return 0


def _prepare(config: Config) -> PreparedData:
    base = find_base(config.model)
    return prepare_data(config, base.location, base.max_positions)


def _held_out_data(config: Config, folder: RunFolder) -> PreparedData:
    """The run's own split of its data. Refuses if the data has changed since training."""
    data = _prepare(config)
    if data.fingerprint != read_json(folder.preflight)["fingerprint"]:
        raise InputError(
            f"The data of {folder.path} has changed since it was trained, so its held-out rows are not "
            "known. Put it back, or name rows with --data FILE."
        )
    if not len(data.eval):
        raise InputError(f"{folder.path} held no rows out. Name some with --data FILE.")
    return data


def _data_from_file(config: Config, path: str) -> PreparedData:
    """The run's data with this file as its held-out rows, prepared with the run's settings."""
    tables = as_tables(config)
    try:
        data = _prepare(build_config(tables, {"data.eval_path": path}))
    except InputError:  # the training data may be gone; if the new file is at fault, it raises again
        without_training_data: dict[str, Any] = {
            "data.path": path,
            "data.eval_path": path,
            "data.sources": [],
            "data.limit": None,
        }
        data = _prepare(build_config(tables, without_training_data))
        warn("the training data could not be read, so its overlap with these rows is not known.")
        return data
    if data.report.eval_overlap:
        warn(f"{data.report.eval_overlap:,} of these rows were also trained on, which inflates the result.")
    return data


def _table(results: dict[str, Any]) -> Table:
    table = Table("", "rows", "base (95% interval)", "tuned (95% interval)", box=None)
    base, tuned = results["base"], results["tuned"]

    def cell(name: str, metric: dict[str, Any]) -> str:
        if metric["value"] is None:
            return "not finite"
        number_format = {"loss": ".4f", "perplexity": ".2f"}.get(name, ".1%")
        interval = " to ".join(format(end, number_format) for end in metric["interval"] or ())
        return f"{metric['value']:{number_format}} ({interval or 'one row'})"

    for name, metric in tuned["scores"].items():
        if metric["count"]:
            table.add_row(
                name.replace("_", " "),
                f"{metric['count']:,}",
                cell(name, base["scores"][name]),
                cell(name, metric),
            )
    return table
