"""What an adapter that is continued brings with it, read before any model is loaded."""

import os
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.storage.files import read_json
from looptrain.storage.hub import with_hub_retries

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
