"""The rows that `looptrain eval` measures a model on: a run's own eval rows again, or those of a file."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from looptrain.config.load import build_config, with_settings
from looptrain.config.schema import Config, ModelConfig
from looptrain.data.prepare import PreparedData
from looptrain.data.read.known_columns import named_paths
from looptrain.data.render.rows import Change
from looptrain.data.report import counted, row_numbers
from looptrain.data.store.overlap import Digests, is_overlapping, trained_digests
from looptrain.data.store.split import Split
from looptrain.errors import InputError
from looptrain.evaluation.after_training import EvalOptions
from looptrain.evaluation.compared_models import ComparedModel
from looptrain.evaluation.task import find_task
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

_OWN_COLUMNS = "To read the file in its own way, add --columns prompt=NAME,completion=NAME."


def run_to_compare(run: StoredRun, options: EvalOptions) -> ComparedModel:
    config = run.config
    for name in dict.fromkeys(source.transform for source in config.data.all_sources() if source.transform):
        say(f"Reading the data runs {shown_name(name)}, which the run's data.transform names.")
    if not options.data:
        data = _held_out_data(run)
        return ComparedModel(
            run, config, data, _stored_rows(run) or trained_digests(data.train), run.task.labels
        )
    given = {key: value for key, value in options.settings.items() if key.startswith("data.")}
    needs_answers = bool(options.scores) and config.method.row_kind == "prompts"
    try:
        config, data = (
            _with_own_columns(run, options.data, given, needs_answers)
            if given or needs_answers
            else _like_the_run(run, options.data)
        )
    except InputError as error:
        # Reading the file in another way must not lose the form of the run's prompts.
        has_form = any(source.prompt or source.transform for source in config.data.all_sources())
        if given or has_form or not (unlike := _in_another_format(run, options.data)):
            raise InputError(f"{error} {_OWN_COLUMNS}") from None
        config, data = unlike
        say(f"{options.data} is read as prompts with answers, since it is unlike the run's rows.")
    trained, warnings = _trained_rows(run), _left_out(data)
    if trained and given:
        trained = _with_rows_as_trained(trained, run, data, options.data)
    if trained is None:
        warnings.append("The training data could not be read, so its overlap with these rows is not known.")
    for warning in warnings:
        warn(warning)
    return ComparedModel(run, config, data, trained, run.task.labels, warnings)


def plain_to_compare(
    settings: ModelConfig, lead: ComparedModel | None, options: EvalOptions
) -> ComparedModel:
    """A model that is no run's result. It gets the rows of `lead`, which is a run, or else of `--data`."""
    if lead:
        config = lead.config.model_copy(update={"model": settings, "lora": None})
    elif options.data:
        paths = {"path": options.data, "eval_path": options.data}
        config = build_config({"model": settings.model_dump(), "data": paths}, options.settings)
    else:
        raise InputError(f"{settings.name} is no run, so it has no eval rows. Name some with --data FILE.")
    signature = lead.run.signature.model_copy(update={"image_settings": None}) if lead and lead.run else None
    data = _prepare_file(config, signature) if config.data.eval_path else _prepare(config, signature)
    labels = {}
    if lead and lead.run and lead.labels:  # the run's classes, in this model's tokens
        with suppress(InputError):
            of_the_run = lead.run.config.model_copy(update={"model": settings})
            labels = find_task(of_the_run, _prepare(of_the_run, signature)).labels
    if not config.data.eval_path:  # another tokenizer gives another split, so any row may be wanted
        data = replace(data, eval=Split([*data.eval.parts, *data.train.parts]))
    return ComparedModel(None, config, data, labels=labels, warnings=_left_out(data) if options.data else ())


def _with_rows_as_trained(trained: Digests, run: StoredRun, data: PreparedData, path: str) -> Digests:
    """Add the file's rows that the run trained on in its own form, which the flags may have changed."""
    with suppress(InputError):  # then the file does not have the run's columns
        alike = _like_the_run(run, path)[1].eval
        numbers = alike.row_field("number")[is_overlapping(trained, alike)]
        digests = data.eval.row_field("digest")[np.isin(data.eval.row_field("number"), numbers)]
        return trained | {"digest": np.union1d(trained["digest"], digests)}
    return trained


def _like_the_run(run: StoredRun, path: str) -> tuple[Config, PreparedData]:
    config = with_settings(run.config, {"data.eval_path": path})
    return config, _prepare_file(config, _signature_for_files(run))


def _in_another_format(run: StoredRun, path: str) -> tuple[Config, PreparedData] | None:
    """The file as prompts with answers. None if it has the run's own format, and so is only damaged."""
    with suppress(InputError):
        config, data = _with_own_columns(run, path, {}, True, inherits=False)
        if data.report.sources[-1]["format"] not in (each["format"] for each in run.preflight["sources"]):
            return config, data
    return None


def _with_own_columns(
    run: StoredRun, path: str, given: dict[str, Any], needs_answers: bool, inherits: bool = True
) -> tuple[Config, PreparedData]:
    """Read a file by the flags. The run's settings for the prompt or the answer stay, unless replaced."""
    named = {key.split(".")[-1] for key in given} | set(given.get("data.columns", ()))
    whole = not inherits or bool(named & {"transform", "format", "messages"})
    has_prompt, has_answer = whole or "prompt" in named, whole or bool(named & {"completion", "fields"})
    tables: dict[str, Any] = run.config.model_dump(exclude_unset=True) | {"method": run.config.method}
    own, kept = run.config.data.all_sources()[0], {"separator"}
    kept |= set() if has_prompt else {"prompt"}
    kept |= set() if has_answer else {"completion", "fields"}
    kept |= set() if has_prompt or has_answer else {"columns", "transform", "format", "train_on"}
    if not has_prompt or (isinstance(own.system, str) and not named_paths(own.system)):
        kept.add("system")
    tables["data"] = own.model_dump(include=kept) | {"path": path, "eval_path": path}
    if "columns" not in kept:
        of_answer = ("completion", "chosen", "rejected", "label")
        columns = own.columns.items()
        tables["data"]["columns"] = {
            k: v for k, v in columns if not (has_answer if k in of_answer else has_prompt)
        }
    if has_answer or needs_answers:  # the run's own method and scores are about other answers
        tables["method"], tables["eval"] = {}, {}
    given = dict(given)
    tables["data"]["columns"] |= given.pop("data.columns", {})
    config = build_config(tables, given)
    signature = run.signature.model_copy(update={"format": FORMAT_VERSION})
    data = _prepare(config, signature, eval_only=True)
    if run.prompting.style == "chat" and data.prompting.style == "completion":  # its base has no template
        config = with_settings(config, {"model.chat_template": str(run.final / "chat_template.jinja")})
        data = _prepare(config, signature, eval_only=True)
    return config, data


def _prepare_file(config: Config, signature: Signature | None) -> PreparedData:
    if config.data.path != config.data.eval_path:
        with suppress(InputError):  # the training data may be gone; if the file is at fault, it raises again
            return _prepare(config, signature)
    return _prepare(config, signature, eval_only=True)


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


def _prepare(config: Config, signature: Signature | None, eval_only: bool = False) -> PreparedData:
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
