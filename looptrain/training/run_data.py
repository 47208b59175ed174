"""The settings and the data of a run that may have begun before."""

from contextlib import suppress
from pathlib import Path

from looptrain.checkpoint.load import STATE_FILE, checkpoint_path, saved_steps
from looptrain.checkpoint.signature import (
    Signature,
    how_to_go_on,
    other_reader,
    prepare_as_begun,
)
from looptrain.config.load import as_tables, build_config, dotted, toml_value
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.runtime.processes import Processes
from looptrain.runtime.run_folder import RunFolder
from looptrain.runtime.summary import FORMAT, FORMAT_VERSION, first_format
from looptrain.storage.files import read_json
from looptrain.terminal import say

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
