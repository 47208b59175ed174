"""A run's signature: its settings, base weights and tokens. A resume may not change what they would train."""

import hashlib
import json
from pathlib import Path
from typing import Any

from looptrain.config.load import dotted
from looptrain.config.on_resume import changed_settings
from looptrain.config.schema import Config, OnResume
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.model.base import WEIGHTS, Base, weights_digest
from looptrain.terminal import quoted

Signature = dict[str, Any]  # `settings` by dotted key, and `content`: the hashes below. Stored as "learning".
_TOKENS = "the data's tokens"
# For each hash: the settings that may change only while it stays the same, and the one to name in a message.
_CONTENT = {WEIGHTS: (OnResume.SAME_WEIGHTS, "model.name"), _TOKENS: (OnResume.SAME_TOKENS, "data.path")}


def run_signature(config: Config, base: Base, data: PreparedData) -> Signature:
    tokens = hashlib.sha256(json.dumps([data.fingerprint, data.source_weights]).encode()).hexdigest()
    return {"settings": dotted(config), "content": {WEIGHTS: weights_digest(base), _TOKENS: tokens}}


def differences(first: Signature, second: Signature, for_values: str, for_content: str) -> list[str]:
    """A phrase for each difference that would change the training.

    `for_values` is a format string for a setting's two values. `for_content` ends the phrase where a hash
    differs and no setting explains it.
    """

    def changed(rule: OnResume) -> list[str]:
        found = changed_settings(first["settings"], second["settings"], rule)
        return [f"{key} {for_values.format(*values)}" for key, values in found.items()]

    phrases = changed(OnResume.FIXED)
    for content, (rule, key) in _CONTENT.items():
        old, new = first["content"][content], second["content"][content]
        if old and new and old != new:
            phrases += changed(rule) or [f"{content} under {key} {for_content}"]
    return phrases


def refuse_changes(saved: Signature, now: Signature, checkpoint: Path) -> None:
    if changes := differences(saved, now, "was {} and is {}", "have changed"):
        folders = "train.output_dir" + " and checkpoint.dir" * bool(now["settings"].get("checkpoint.dir"))
        raise InputError(
            f"This run cannot continue with different settings or data: {'; '.join(changes)}. Nothing was "
            f"deleted. Put that back, or choose another {folders}; to start a new run from these weights, "
            f"also add --train.init_from {quoted(checkpoint)}"
        )
