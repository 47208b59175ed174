"""Resolving a config: filling in what follows from an earlier start, an earlier stage or an adapter."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from looptrain.config.load import as_tables, build_config, dotted, toml_value
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.runs.base_identity import refuse_changed_base
from looptrain.runs.checkpoints.load import STATE_FILE, checkpoint_path, saved_steps
from looptrain.runs.folder import RunFolder, is_checkpoint
from looptrain.runs.signature import (
    Signature,
    how_to_go_on,
    other_reader,
    prepare_as_begun,
)
from looptrain.runs.summary import FORMAT, FORMAT_VERSION, first_format, recorded_commit
from looptrain.runtime.processes import Processes
from looptrain.storage.files import read_json
from looptrain.storage.hub import with_hub_retries
from looptrain.terminal import quoted, say

_INHERITED = ("quantization", "double_quant", "chat_template", "template_kwargs")


def with_earlier_stage(config: Config) -> Config:
    """The config in terms of a base and an adapter. An earlier adapter is trained further.

    A base on the Hub gets the commit that this run began on, or else that of the weights it starts from.
    """
    asked_for, config = config.model.revision, _as_base_and_adapter(config)
    model, own = config.model, RunFolder(Path(config.train.output_dir).expanduser()).summary.read()
    if own and own.learning:
        commit = recorded_commit(own.learning, model.name, asked_for)
    elif signature := signature_of_start(config):
        commit = recorded_commit(signature, model.name, model.revision)
    elif config.lora and config.lora.adapter and not model.revision:
        commit = revision_of_base(config.lora.adapter, model.name)
    else:
        commit = None
    pinned = model.model_copy(update={"revision": commit})
    return config.model_copy(update={"model": pinned}) if commit else config


def refuse_unfit_start(config: Config, base: Base) -> None:
    """Refuse an adapter or a checkpoint to start from, if it was trained on other weights than the base's."""
    if config.lora and config.lora.adapter:
        refuse_to_continue(config.lora.adapter)
    if config.starting_point and (signature := signature_of_start(config)):
        where = "this run's config, or in that of the run which its model.name names"
        refuse_changed_base(signature, base, Path(config.starting_point), where)


def signature_of_start(config: Config) -> dict[str, Any]:
    """That of the run whose checkpoint or final/ this one starts from. Empty for any other start."""
    if not config.starting_point:
        return {}
    start = Path(config.starting_point).expanduser().resolve()
    with suppress(OSError, ValueError, KeyError, TypeError):  # loading a damaged one reports the fault
        return dict(read_json(start / "state.json")["learning"])
    summary = RunFolder(start.parent).summary.read() if start.name == "final" else None
    return summary.learning if summary else {}


def _as_base_and_adapter(config: Config) -> Config:
    folder = RunFolder(Path(config.model.name).expanduser())
    if is_checkpoint(folder.path) and (folder.path / "manifest.json").exists():
        raise InputError(
            f"model.name: {folder.path} is a checkpoint. Name it as train.init_from, and its base here."
        )
    if not folder.summary.read():
        return config
    folder.require_final()
    if folder.path.resolve() == Path(config.train.output_dir).expanduser().resolve():
        raise InputError(
            f"model.name: {folder.path} is this run's own folder. Choose another train.output_dir."
        )
    earlier, lora = folder.read_config(), config.lora
    model: dict[str, Any] = {"name": str(folder.final), "revision": None}
    if earlier.lora:
        if not lora or lora.adapter:
            raise InputError(
                f"model.name: {folder.path} trained an adapter. To train that further, have a [lora] table "
                f"without `adapter`. Or run `looptrain export {quoted(folder.path)} --format merged`, "
                f"and name {folder.path / 'merged'}."
            )
        say(f"Starting from the adapter of {folder.path}, with its own rank, alpha and targets.")
        lora = lora.model_copy(update={"adapter": str(folder.final)})
        model = {"name": earlier.model.name, "revision": earlier.model.revision}
        model |= {
            key: getattr(earlier.model, key) for key in _INHERITED if key not in config.model.model_fields_set
        }
    elif "template_kwargs" not in config.model.model_fields_set:
        model["template_kwargs"] = earlier.model.template_kwargs
    return config.model_copy(update={"model": config.model.model_copy(update=model), "lora": lora})


# PEFT's other ways to start an adapter, such as PiSSA and OLoRA, take it out of the base's weights.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")


def refuse_to_continue(location: str) -> None:
    """Refuse an adapter that is right only on a base whose weights were changed for it."""
    start = _read(location, "adapter_config.json").get("init_lora_weights", True)
    if start not in _STARTS_THAT_KEEP_THE_BASE:
        raise InputError(
            f"lora.adapter: {location} was started by {start}, which changes the base's own weights, so no "
            "export of it would be right. Merge it with PEFT's `merge_and_unload`, and name the result as "
            "model.name."
        )


def revision_of_base(location: str, name: str) -> str | None:
    """The revision of the base `name` that the adapter was trained on, if its config says."""
    settings = _read(location, "adapter_config.json")
    return settings.get("revision") if settings.get("base_model_name_or_path") == name else None


def with_adapters_tokens(config: Config, base: Base) -> Config:
    """The config, with the tokens that `lora.adapter` was trained with at the start of `added_tokens`."""
    if not config.lora or not config.lora.adapter:
        return config
    added = _read(config.lora.adapter, "tokenizer.json").get("added_tokens")
    if not added:
        return config
    own = AutoTokenizer.from_pretrained(base.location, **base.options).get_vocab()
    new = [
        token["content"]
        for token in sorted(added, key=lambda token: token["id"])
        if token["content"] not in own
    ]
    listed = config.model.added_tokens
    if [token for token in listed if token not in own][: len(new)] == new:
        return config
    tokens = list(dict.fromkeys([*new, *listed]))
    return config.model_copy(update={"model": config.model.model_copy(update={"added_tokens": tokens})})


def _read(location: str, name: str) -> dict[str, Any]:
    """One of the adapter's JSON files. Empty where it cannot be read, which loading the adapter reports."""
    try:
        file = with_hub_retries(location, lambda: cached_file(os.path.expanduser(location), name))
        found: dict[str, Any] = read_json(Path(file))
    except (OSError, ValueError, TypeError):
        return {}
    return found


# The settings that decide what is learnt and had another default in format 1: then, and today.
_CHANGED_DEFAULTS = {
    "data.too_long": ("truncate", "auto"),
    "lora.targets": ("all-linear", "auto"),
    "method.max_new_tokens": (256, 512),
    "method.beta": (0.1, 2.0),
    "method.gamma": (0.5, 1.0),
}


def with_stored_defaults(config: Config, folder: RunFolder, processes: Processes) -> Config:
    """The config with the defaults that the run began with, where those have changed since. A collective."""
    signature, _ = processes.on_main(lambda: _begun(folder, folder.checkpoints(config.checkpoint)))
    if first_format(signature) != 1:
        return config
    stored, now = signature["settings"], dotted(config)
    kept = {
        key: stored[key] for key, pair in _CHANGED_DEFAULTS.items() if (stored.get(key), now.get(key)) == pair
    }
    if config.method.name != "simpo":  # no other method's beta has a new default
        kept.pop("method.beta", None)
    for key, value in kept.items():
        say(f"This run keeps {key} = {toml_value(value)}, which it began with.")
    return build_config(as_tables(config), kept) if kept else config


def run_data(config: Config, base: Base, folder: RunFolder, processes: Processes) -> PreparedData:
    """The data, read as when the run began. A collective."""
    signature, checkpoint = processes.on_main(lambda: _begun(folder, folder.checkpoints(config.checkpoint)))
    try:
        return prepare_as_begun(config, base, signature)
    except InputError as error:
        if not (checkpoint and (cause := other_reader(signature))):
            raise
        remedy = how_to_go_on(checkpoint, bool(config.checkpoint.dir))
        raise InputError(
            f"{error}\n{cause.strip()} Nothing was deleted. If you change the data, {remedy}"
        ) from None


def _begun(folder: RunFolder, checkpoints: Path) -> tuple[Signature, Path | None]:
    """The signature of the run so far and its newest checkpoint, which is verified only when it is loaded."""
    for step in reversed(saved_steps(checkpoints)):
        path = checkpoint_path(checkpoints, step)
        with suppress(OSError, ValueError, KeyError, TypeError):
            return dict(read_json(path / STATE_FILE)["learning"]), path
    summary = folder.summary.read()
    if not summary:
        return {}, None
    if folder.final.exists():
        return summary.learning, None
    # With no weights to keep, the run starts over in today's format.
    return summary.learning | {FORMAT: FORMAT_VERSION}, None
