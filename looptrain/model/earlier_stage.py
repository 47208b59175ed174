"""`model.name` may name a finished run, whose result is then where this one starts."""

from pathlib import Path
from typing import Any

from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.runtime.run_folder import RunFolder, is_checkpoint
from looptrain.terminal import quoted, say

_INHERITED = ("quantization", "double_quant", "chat_template", "template_kwargs")


def with_earlier_stage(config: Config) -> Config:
    """The config in terms of a base and an adapter. An earlier adapter is trained further."""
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
