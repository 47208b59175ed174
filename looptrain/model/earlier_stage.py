"""Where a run starts: on the base of an earlier start or stage, and from that stage's result."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.model.identity import refuse_changed_base
from looptrain.model.saved_adapter import refuse_to_continue, revision_of_base
from looptrain.runtime.run_folder import RunFolder, is_checkpoint
from looptrain.runtime.summary import recorded_commit
from looptrain.storage.files import read_json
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
