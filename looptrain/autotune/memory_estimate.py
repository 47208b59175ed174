"""How much memory a run needs at the least, from the model's config alone."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS
from looptrain.config.schema import Config
from looptrain.model.base import Base
from looptrain.runtime.device import choose, detect
from looptrain.runtime.memory import free_bytes

_BYTES_PER_QUANTIZED_WEIGHT = {"nf4": 0.53, "fp4": 0.53, "int8": 1.0}
_OPTIMIZER_BYTES_PER_WEIGHT = {
    "adamw": 8,
    "paged_adamw": 8,
    "adamw_8bit": 2,
    "paged_adamw_8bit": 2,
    "adafactor": 0,
    "muon": 4,
}
_LIBRARIES = {"cpu": 0.7e9, "mps": 0.7e9, "cuda": 1e9}
_LOGITS = 0.2e9


def optimizer_bytes_per_weight(optimizer: str, device: str) -> int:
    """The optimizer's bytes on the device. Paged state counts as none, since it moves to the host."""
    return 0 if optimizer.startswith("paged") and device == "cuda" else _OPTIMIZER_BYTES_PER_WEIGHT[optimizer]


def estimate_memory(config: Config, base: Base, longest_tokens: int) -> dict[str, Any]:
    """The bytes needed and available for one unsharded process: at the fastest setting, if that fits."""
    placement = choose(detect(), config.train.device, config.train.precision)
    device, width = placement.device.value, placement.dtype.itemsize
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            base.config, trust_remote_code=config.model.trust_remote_code
        )
    head = model.get_output_embeddings()
    linear = {
        name: layer.weight.shape
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    }
    weights = sum(parameter.numel() for parameter in model.parameters())
    per_trained_weight = 8 + optimizer_bytes_per_weight(config.train.optimizer, device)
    if config.lora is None:
        fixed = weights * (per_trained_weight + (width if width < 4 else 0))
    else:
        in_linear = sum(shape.numel() for shape in linear.values())
        stored = _BYTES_PER_QUANTIZED_WEIGHT.get(config.model.quantization, width)
        trained = _adapter_weights(config, model, linear)
        fixed = in_linear * stored + (weights - in_linear) * width + trained * per_trained_weight
    fixed += _LIBRARIES[device] + _LOGITS
    # Backward needs about one saved value for each input and each output of a linear layer.
    per_token = width * sum(sum(shape) for shape in linear.values())
    text = base.config.get_text_config()
    recomputed = per_token / text.num_hidden_layers + width * text.hidden_size * text.num_hidden_layers
    # On a CPU the libraries are loaded already, so what they take is no longer counted as free.
    available = free_bytes(torch.device(device)) + int(_LIBRARIES[device]) * (device == "cpu")
    budget = config.train.micro_batch_tokens
    tokens = DEFAULT_MICRO_BATCH_TOKENS[device] if budget == "auto" else budget
    tokens = max(longest_tokens, min(tokens, config.train.global_batch_size * longest_tokens))
    checkpointing = config.train.gradient_checkpointing
    needed = fixed + tokens * (recomputed if checkpointing is True else per_token)
    if needed > available:
        tokens = longest_tokens if budget == "auto" else tokens
        needed = fixed + tokens * (per_token if checkpointing is False else recomputed)
    return {"needed_bytes": int(needed), "available_bytes": available, "device": device}


def _adapter_weights(config: Config, model: nn.Module, linear: dict[str, torch.Size]) -> int:
    assert config.lora is not None
    targets = config.lora.targets
    adapted = [
        shape for name, shape in linear.items() if "all-linear" in targets or name.endswith(tuple(targets))
    ]
    whole = [
        parameter.numel()
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if any(f".{module}." in f".{name}" for module in config.lora.train_modules)
    ]
    return config.lora.rank * sum(sum(shape) for shape in adapted) + sum(whole)
