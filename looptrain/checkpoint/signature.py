"""What decides the weights that a run ends with, and so may not change when it is resumed."""

import hashlib
import json
from pathlib import Path
from typing import Any

from looptrain.config.load import dotted
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.base import WEIGHTS, Base, weights_digest
from looptrain.terminal import quoted

_TRAIN_KEYS = (
    "epochs max_steps global_batch_size learning_rate schedule warmup min_lr_ratio cycles decay_share "
    "optimizer betas eps weight_decay max_grad_norm seed init_from"
)
_SETTINGS = (
    "lora.",
    "model.quantization",
    "model.double_quant",
    *(f"train.{key}" for key in _TRAIN_KEYS.split()),
)
# Paths may change with the machine. These keys count only where the content behind them changed too.
_CONTENT = {
    WEIGHTS: ("model.name", "model.revision"),
    "the data's tokens": ("data.path", "data.", "model.chat_template", "model.added_tokens"),
}


def run_signature(config: Config, base: Base, data: PreparedData) -> dict[str, Any]:
    weights = [source.weight for source in config.data.all_sources()]
    tokens = hashlib.sha256(json.dumps([data.fingerprint, weights]).encode()).hexdigest()
    return {
        "settings": dotted(config),
        "content": dict(zip(_CONTENT, (weights_digest(base), tokens), strict=True)),
    }


def differences(first: dict[str, Any], second: dict[str, Any], of_values: str, of_content: str) -> list[str]:
    """A phrase for each, worded by `of_values`, which takes the two values, or else by `of_content`."""

    def differing(prefixes: tuple[str, ...]) -> list[str]:
        old, new = first["settings"], second["settings"]
        keys = [key for key in old | new if key.startswith(prefixes) and old.get(key) != new.get(key)]
        return [f"{key} {of_values.format(old.get(key, 'unset'), new.get(key, 'unset'))}" for key in keys]

    found = differing(_SETTINGS)
    for content, keys in _CONTENT.items():
        old, new = first["content"][content], second["content"][content]
        if old and new and old != new:
            found += differing(keys) or [f"{content} under {keys[0]} {of_content}"]
    return found


def refuse_changes(then: dict[str, Any], now: dict[str, Any], checkpoint: Path) -> None:
    if changes := differences(then, now, "was {} and is {}", "have changed"):
        folders = "train.output_dir" + " and checkpoint.dir" * bool(now["settings"].get("checkpoint.dir"))
        raise InputError(
            f"This run cannot continue, since what it learns would change: {'; '.join(changes)}. Nothing was "
            f"deleted. Put that back, or choose another {folders}; to start anew from these weights, "
            f"also add --train.init_from {quoted(checkpoint)}"
        )
