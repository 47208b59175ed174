"""The rows that a trained run is measured on: its own eval rows again, or those of a file."""

from contextlib import suppress

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from looptrain.config.load import with_settings
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.render.rows import Change
from looptrain.data.report import counted, row_numbers
from looptrain.data.store.overlap import Digests, trained_digests
from looptrain.errors import InputError
from looptrain.model.base import find_base
from looptrain.runs.folder import RunFolder
from looptrain.runs.migrations import FORMAT_VERSION
from looptrain.runs.result import prepare_as_begun
from looptrain.runs.signature import Signature
from looptrain.runs.stored import StoredRun
from looptrain.storage.files import write_bytes
from looptrain.terminal import say, warn
from looptrain.training.resume_checks import other_reader
from looptrain.user_code import shown_name


def eval_data(run: StoredRun, path: str | None) -> tuple[PreparedData, Digests, list[str]]:
    """The eval rows, hashes of the training rows, and warnings that belong beside the result."""
    config = run.config
    for name in dict.fromkeys(source.transform for source in config.data.all_sources() if source.transform):
        say(f"Reading the data runs {shown_name(name)}, which the run's data.transform names.")
    if not path:
        data = _held_out_data(run)
        return data, _stored_rows(run) or trained_digests(data.train), []
    with_file = with_settings(config, {"data.eval_path": path})
    signature = _signature_for_files(run)
    try:
        data = _prepare(with_file, signature)
    except InputError:  # the training data may be gone; if the new file is at fault, it raises again
        data = _prepare(with_file, signature, eval_only=True)
    trained, warnings = _trained_rows(run), _left_out(data)
    if trained is None:
        trained = {name: values[:0] for name, values in trained_digests(data.eval).items()}
        warnings.append("The training data could not be read, so its overlap with these rows is not known.")
    for warning in warnings:
        warn(warning)
    return data, trained, warnings


def record_trained_rows(folder: RunFolder, config: Config, data: PreparedData) -> None:
    """Store hashes of the training rows, so that `eval` can leave those rows out.

    It compares a supervised run with the base model, so the rows of a run that this one continues count too.
    """
    digests, earlier = trained_digests(data.train), None
    if config.starting_point and config.method.is_supervised:
        with suppress(InputError):  # an adapter need not be a run's
            earlier = _stored_rows(StoredRun.existing(config.starting_point))
    if earlier:
        digests = {name: np.union1d(values, earlier[name]) for name, values in digests.items()}
    write_bytes(folder.trained_rows, save(digests))


def _stored_rows(run: StoredRun) -> Digests | None:
    try:
        return dict(load(run.trained_rows.read_bytes()))
    except (OSError, SafetensorError):
        return None


def _prepare(config: Config, signature: Signature, eval_only: bool = False) -> PreparedData:
    return prepare_as_begun(config, find_base(config.model), signature, eval_only)


def _signature_for_files(run: StoredRun) -> Signature:
    """The signature to read a new file with: today's rules, unless those would pick other columns."""
    signature = run.signature
    if signature.format != FORMAT_VERSION:
        with suppress(InputError):
            todays = signature.model_copy(update={"format": FORMAT_VERSION})
            reports = _prepare(run.config, todays).report.sources, run.preflight["sources"]
            if all(now["columns"] == then["columns"] for now, then in zip(*reports, strict=True)):
                return todays
    return signature


def _held_out_data(run: StoredRun) -> PreparedData:
    """The run's own split of its data. Refuses if the data has changed since training."""
    data = _prepare(run.config, run.signature)
    if data.fingerprint != run.preflight["fingerprint"]:
        raise InputError(
            f"The data of {run.path} has changed since it was trained, so its held-out rows are not "
            f"known.{other_reader(run.signature)} "
            "Put it back, or name rows with --data FILE."
        )
    if not len(data.eval):
        raise InputError(f"{run.path} held no rows out. Name some with --data FILE.")
    return data


def _trained_rows(run: StoredRun) -> Digests | None:
    """The training rows' stored hashes. Format 1 has none, so they come from its data, if that is there."""
    if stored := _stored_rows(run):
        return stored
    with suppress(InputError):
        return trained_digests(_prepare(run.config, run.signature).train)
    return None


def _left_out(data: PreparedData) -> list[str]:
    """Warnings on the rows of the file that were dropped or cut, and on how it was read."""
    summary = data.loaded[-1].store.summary
    tallies = {f"Not measured ({reason})": tally for reason, tally in summary.counts.dropped.items()}
    if Change.TRUNCATED in summary.counts.changed:
        tallies["Cut at data.max_length"] = summary.counts.changed[Change.TRUNCATED]
    counts = [f"{what}: {counted(tally['count'])} ({row_numbers(tally)})." for what, tally in tallies.items()]
    return [*counts, *summary.notices]
