"""Tiny random models and synthetic rows, so that no check needs the network or the user's data."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from looptrain.config.schema import LoraConfig, ModelConfig
from looptrain.data.example import Example
from looptrain.model.base import find_base
from looptrain.model.load import load_model
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.runtime.sharding import set_dtypes

LONGEST = 4096
_VOCABULARY = 256
_COMMON: dict[str, Any] = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LONGEST,
    "initializer_range": 0.06,  # larger than usual, so that attention is sharp enough to show a wrong mask
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_GROUPED = _COMMON | {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# Rounding must not change a token's route. So every token takes every expert, or `_fix_routes` chooses.
_ALL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
_SPARSE_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_ARCHITECTURES = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 70},
    "gemma2": _GROUPED
    | {"sliding_window": 70, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gpt2": _COMMON,  # with dropout in its attention and its residuals
    "gpt_oss": _GROUPED | _ALL_EXPERTS | {"sliding_window": 70, "rope_parameters": _ROPE},
    "qwen3_moe": _GROUPED | _SPARSE_EXPERTS,
    "qwen3_5_text": _GROUPED | _DELTA_RULE,
}


def examples(count: int = 4) -> list[Example]:
    """Random examples of differing lengths, with a common prefix."""
    draw = np.random.default_rng(0)
    prefix = draw.integers(1, _VOCABULARY, 20)
    rows = [np.r_[prefix, draw.integers(1, _VOCABULARY, 10 + 37 * index % 61)] for index in range(count)]
    return [Example(row.astype(np.int32), np.arange(len(row)) >= 24) for row in rows]


def write_rows(file: Path, count: int) -> Path:
    rows = (
        {"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in examples(count)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def saved_model(parent: Path, architecture: str) -> Path:
    folder = parent / architecture
    if not folder.exists():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(architecture, **_ARCHITECTURES[architecture])
        )
        if architecture == "qwen3_moe":
            _fix_routes(model)
        # Under a launcher, the model's own `save_pretrained` writes on rank 0 alone.
        model.config.save_pretrained(folder)
        save_file(dict(model.named_parameters()), folder / "model.safetensors")
        words = Tokenizer(models.WordLevel({f"<{index}>": index for index in range(_VOCABULARY)}, "<1>"))
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>").save_pretrained(folder)
    return folder


@torch.no_grad()
def _fix_routes(model: Any) -> None:
    """Send each token to two experts by its id, with a wide margin. Every third expert gets no token.

    The first values of an embedding mark its experts. The routers read only those, and no layer adds to them.
    """
    count, ids = model.config.num_experts, torch.arange(_VOCABULARY)
    used = torch.tensor([expert for expert in range(count) if expert % 3])
    marks = model.get_input_embeddings().weight[:, :count].zero_()
    marks[ids, used[ids % len(used)]] = 1.0
    marks[ids, used[(ids + 1 + ids // len(used) % 3) % len(used)]] = 0.9
    for layer in model.model.layers:
        layer.mlp.gate.weight.copy_(0.5 * torch.eye(*layer.mlp.gate.weight.shape))
        layer.self_attn.o_proj.weight[:count] = 0
        layer.mlp.experts.down_proj[:, :count] = 0


def policy(
    folder: Path, device: torch.device, dtype: torch.dtype, quantization: Any = "none", dropout: float = 0.0
) -> Policy:
    """A policy loaded as training loads it, with an adapter that already changes the model."""
    settings = ModelConfig(name=str(folder), quantization=quantization)
    attention = "eager" if folder.name in ("gemma2", "gpt_oss") else "sdpa"  # it lacks soft caps and sinks
    model = load_model(find_base(settings), settings, attention, dtype, device)
    # Attention's gradient is far larger than the experts', and would hide a fault in theirs.
    targets = ["experts" if folder.name == "qwen3_moe" else "all-linear"]
    model = add_adapter(model, LoraConfig(rank=8, alpha=8, dropout=dropout, targets=targets), [])
    built = Policy(model, dtype, device).eval()
    set_dtypes(built)
    generator = torch.Generator().manual_seed(0)
    for weight in built.parameters():
        if weight.requires_grad:
            weight.detach().copy_(0.05 * torch.randn(weight.shape, generator=generator))
    return built
