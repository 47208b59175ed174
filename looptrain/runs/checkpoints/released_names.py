"""The weights of a first-release checkpoint, where a model of today has them under other names."""

import re
from collections.abc import Iterable
from typing import Any

from peft import PeftModel

from looptrain.model.architecture import causal_names, is_multimodal


def todays_names(stored: Iterable[str], model: Any) -> dict[str, str]:
    """Each stored weight's name in the model. Those of a multimodal model's towers are left out.

    That release loaded some multimodal checkpoints as their text-only class. In others it saved the towers'
    weights or adapters too, which never had a gradient.
    """
    if not hasattr(model, "config") or not is_multimodal(model.config):
        return {name: name for name in stored}
    inner, prefix = (
        (model.get_base_model(), "base_model.model.") if isinstance(model, PeftModel) else (model, "")
    )
    renaming = causal_names(inner)
    names = {}
    for name in stored:
        today = name.removeprefix(prefix)
        for pattern, replacement in renaming.items():
            today = re.sub(pattern, replacement, today)
        if not _is_in_a_tower(today, inner):
            names[name] = prefix + today
    return names


def is_newly_trained(name: str) -> bool:
    """Whether that release left this weight out: an added token's row in Gemma 4's second embedding."""
    return "embed_tokens_per_layer.token_adapter" in name


def adapts_experts(stored: Iterable[str]) -> bool:
    """Whether these weights have an adapter on fused experts, which `all-linear` reached in some models."""
    return any(re.search(r"\.experts\.(base_layer\.)?lora_", name) for name in stored)


def _is_in_a_tower(name: str, model: Any) -> bool:
    """A tower that was removed has left None in its place."""
    for part in name.split("."):
        model = getattr(model, part, False)
        if model is None:
            return True
    return False
