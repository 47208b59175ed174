"""The rows that a trained run is measured on: its own held-out ones again, or those of a file."""

from dataclasses import replace

from looptrain.checkpoint.signature import other_reader, prepare_as_begun
from looptrain.config.load import as_tables, build_config
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.render.renderer import TRUNCATED
from looptrain.data.report import counted, row_numbers
from looptrain.errors import InputError
from looptrain.model.base import find_base
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import read_json
from looptrain.terminal import say, warn
from looptrain.user_code import shown_name


def eval_data(folder: RunFolder, path: str | None) -> tuple[PreparedData, list[str]]:
    """The rows, and warnings about them that belong beside the result."""
    config = folder.read_config()
    for name in dict.fromkeys(source.transform for source in config.data.all_sources() if source.transform):
        say(f"Reading the data runs {shown_name(name)}, which the run's data.transform names.")
    if not path:
        return _held_out_data(config, folder), []
    data, warnings = _data_from_file(config, folder, path)
    for warning in warnings:
        warn(warning)
    return data, warnings


def _prepare(config: Config, folder: RunFolder, eval_only: bool = False) -> PreparedData:
    return prepare_as_begun(config, find_base(config.model), folder.read_summary().learning, eval_only)


def _held_out_data(config: Config, folder: RunFolder) -> PreparedData:
    """The run's own split of its data. Refuses if the data has changed since training."""
    data = _prepare(config, folder)
    if data.fingerprint != read_json(folder.preflight)["fingerprint"]:
        raise InputError(
            f"The data of {folder.path} has changed since it was trained, so its held-out rows are not "
            f"known.{other_reader(folder.read_summary().learning)} "
            "Put it back, or name rows with --data FILE."
        )
    if not len(data.eval):
        raise InputError(f"{folder.path} held no rows out. Name some with --data FILE.")
    return data


def _data_from_file(config: Config, folder: RunFolder, path: str) -> tuple[PreparedData, list[str]]:
    """The run's data with this file as its held-out rows, prepared with the run's settings."""
    with_file = build_config(as_tables(config), {"data.eval_path": path})
    try:
        data, trained = _prepare(with_file, folder), _prepare(config, folder).train
    except InputError:  # the training data may be gone; if the new file is at fault, it raises again
        data = _prepare(with_file, folder, eval_only=True)
        unknown = "The training data could not be read, so its overlap with these rows is not known."
        return data, [*_left_out(data), unknown]
    return replace(data, train=trained), _left_out(data)  # the verdict leaves out what overlaps these


def _left_out(data: PreparedData) -> list[str]:
    """What of the file is not measured, or was read in a doubtful way."""
    summary = data.loaded[-1].store.summary
    tallies = {f"Not measured ({reason})": tally for reason, tally in summary.counts.dropped.items()}
    if TRUNCATED in summary.counts.changed:
        tallies["Cut at data.max_length"] = summary.counts.changed[TRUNCATED]
    counts = [f"{what}: {counted(tally['count'])} ({row_numbers(tally)})." for what, tally in tallies.items()]
    return [*counts, *summary.notices]
