"""A small random model of a base's architecture, on which an export is tried before training."""

import math
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from looptrain.model.base import Base
from looptrain.model.stored.empty import empty_model

_SMALL_ENOUGH = 30_000_000  # parameters
_WIDTH = 256  # the block size of K-quants
_EXPERTS = 4
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def miniature(base: Base) -> PreTrainedModel:
    """The base's class with random float32 weights, made narrower if it is large.

    It keeps the vocabulary, the layers and the size of a head, by which other programs recognize a model.
    """
    settings = base.config.to_dict()
    settings.pop("quantization_config", None)
    text = settings.get("text_config", settings)
    for key in text:
        if "mtp_num" in key or "nextn" in key:  # layers for drafting, which Transformers does not build
            text[key] = 0

    def config() -> PreTrainedConfig:
        return type(base.config).from_dict(settings)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        empty = empty_model(replace(base, config=config()), torch.float32)
        if empty.num_parameters() > _SMALL_ENOUGH:
            _narrow(text)
            for name in set(base.config.sub_configs) - {"text_config"}:
                tower = settings.get(name) or {}
                tower |= {key: 1 for key in ("depth", "num_hidden_layers") if key in tower}
        model: PreTrainedModel = type(empty)._from_config(
            config(), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    return model.eval()


def _narrow(text: dict[str, Any]) -> None:
    """Cut the hidden size, the feed-forward sizes and the number of experts in a decoder's settings."""
    counts = {key: value for key, value in text.items() if type(value) is int and value > 0}
    width, heads = counts["hidden_size"], counts["num_attention_heads"]
    if counts.get("head_dim", width // heads) * heads != width and not any("mamba" in key for key in counts):
        text["hidden_size"] = min(width, _WIDTH)
    else:  # the heads fill the hidden size, so all kinds of them are cut by the same factor
        factor = max(n for n in range(1, heads + 1) if heads % n == 0 and (n == 1 or width // n >= _WIDTH))
        scaled = ("hidden_size", "_heads", "n_groups", "d_ssm")
        text |= {key: math.ceil(value / factor) for key, value in counts.items() if key.endswith(scaled)}
        if "num_key_value_heads" in counts:
            text["num_key_value_heads"] = math.gcd(text["num_key_value_heads"], text["num_attention_heads"])
    if counts.get("query_pre_attn_scalar") == width // heads != counts.get("head_dim"):
        text["query_pre_attn_scalar"] = text["hidden_size"] // text["num_attention_heads"]
    text |= {key: min(value, _WIDTH) for key, value in counts.items() if key.endswith("intermediate_size")}
    text |= {key: 32 for key in counts if key == "hidden_size_per_layer_input"}  # a table for every layer
    if "topk_group" not in counts:  # experts in groups must keep their number
        text |= {
            key: min(counts[key], _EXPERTS)
            for key in (*_EXPERT_COUNTS, "num_experts_per_tok", "top_k_experts")
            if key in counts
        }
    text["initializer_range"] = text["hidden_size"] ** -0.5  # or a narrow model predicts all tokens alike
