"""Estimating a run's memory and time from the model's config, before any weights are loaded."""

from typing import Any

import torch
from torch import Size, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS
from looptrain.config.schema import Config, LoraConfig
from looptrain.data.prepare import PreparedData
from looptrain.kernels.attention.blocks import KEPT_PROBABILITIES
from looptrain.kernels.linear import MIN_PACKED_VALUES, copies_that_fit
from looptrain.methods.distill import find_teacher, has_teacher
from looptrain.model.architecture import decoder_of, fused_experts, skeleton, towers_of
from looptrain.model.base import Base
from looptrain.model.lora_targets import linear_layers, target_names
from looptrain.model.quantization import FOUR_BIT, stored_format
from looptrain.model.vision.features import bytes_per_token, frozen_dtype
from looptrain.runtime.device import choose, detect, now
from looptrain.runtime.memory import free_bytes

_BYTES_PER_QUANTIZED_WEIGHT = {"nf4": 0.53, "fp4": 0.53, "int8": 1.0}
_OPTIMIZER_BYTES_PER_WEIGHT = {"adamw": 8, "adamw_8bit": 2, "adafactor": 0, "muon": 4}
_LIBRARY_BYTES = {"cpu": 0.7e9, "mps": 0.7e9, "cuda": 1e9}
_LOSS_BYTES = 0.2e9
_SHARE_OF_PEAK = 0.45  # about the share of a large matrix product's speed that training reaches
_TIMED_MATRIX_SIZE = {"cpu": 768, "mps": 2048, "cuda": 4096}


def optimizer_bytes_per_weight(optimizer: str, device: str) -> int:
    """The optimizer's bytes on the device. Paged state counts as none, since it moves to the host."""
    if optimizer.startswith("paged_") and device == "cuda":
        return 0
    return _OPTIMIZER_BYTES_PER_WEIGHT[optimizer.removeprefix("paged_")]


def estimate_memory(
    config: Config, base: Base, longest_tokens: int, data: PreparedData | None = None
) -> dict[str, Any]:
    """The bytes needed and available for one unsharded process, at the fastest settings that fit."""
    placement = choose(detect(), config.train.device, config.train.precision)
    device, width = placement.device.value, placement.dtype.itemsize
    model = skeleton(base, with_towers=config.images.train_tower)
    head, hidden = model.get_output_embeddings(), model.get_input_embeddings().weight.shape[1]
    adaptable = {name: layer.weight.shape for name, layer in linear_layers(model).items()}
    linear = {
        name: shape for name, shape in adaptable.items() if not name.startswith(tuple(towers_of(model)))
    }
    experts = [weight.shape for weight in fused_experts(model).values()]
    weights = sum(parameter.numel() for parameter in model.parameters())
    # A trained weight and its gradient are both in fp32.
    per_trained_weight = 8 + optimizer_bytes_per_weight(config.train.optimizer, device)
    if config.lora is None:
        fixed = weights * (per_trained_weight + (width if width < 4 else 0))
    else:
        quantization = config.model.quantization
        quantized = [*linear.values()] if stored_format(base.config) != "mxfp4" else []
        quantized += experts if quantization in FOUR_BIT else []
        saved_per_weight = width - _BYTES_PER_QUANTIZED_WEIGHT.get(quantization, width)
        fixed = weights * width - saved_per_weight * sum(shape.numel() for shape in quantized)
        fixed += per_trained_weight * _adapter_weights(config.lora, model, adaptable, experts)
        unquantized = [head.weight.shape, *(linear.values() if quantization == "none" else ())]
        copy_bytes = width * sum(shape.numel() for shape in unquantized if shape.numel() >= MIN_PACKED_VALUES)
        fixed += copy_bytes * copies_that_fit(copy_bytes, placement.dtype, torch.device(device))
        if experts and quantization in FOUR_BIT:  # a layer's experts are unpacked while it runs
            fixed += 2 * width * max(shape.numel() for shape in experts)
    fixed += _LIBRARY_BYTES[device] + _LOSS_BYTES
    if has_teacher(config):
        fixed += _LOSS_BYTES + _teacher_bytes(config, width)
    of_images = {}
    if data and data.processor:
        weight_count, outputs, patches = _tower_size(base, data)
        if config.images.train_tower:  # backward holds the activations of one image
            fixed += width * patches * outputs
        else:  # it is held beside the decoder until the images are encoded
            fixed += frozen_dtype(placement.dtype).itemsize * weight_count
            of_images["feature_bytes"] = data.report.image_tokens * bytes_per_token(
                base.config, placement.dtype
            )

    longest_tokens *= 2 if config.method.row_kind == "pairs" else 1
    longest_tokens += config.method.sampled_tokens
    # Backward needs about one saved value for each input and each output of a linear layer.
    text = base.config.get_text_config()
    in_experts = _experts_per_token(base) * sum(sum(shape[1:]) for shape in experts)
    per_token = width * (sum(sum(shape) for shape in linear.values()) + in_experts)
    layers = sum(isinstance(each, GradientCheckpointingLayer) for each in decoder_of(model).modules()) or 1
    if device == "cpu" and placement.dtype == torch.bfloat16:
        per_token += width * KEPT_PROBABILITIES * layers * (getattr(text, "num_attention_heads", None) or 0)
    # With checkpointing, backward needs that for one layer, and every layer's input.
    per_checkpointed_token = per_token / layers + width * hidden * layers
    # On a CPU the libraries are loaded already, so what they take is no longer counted as free.
    available = free_bytes(torch.device(device)) + (int(_LIBRARY_BYTES[device]) if device == "cpu" else 0)
    budget = config.train.micro_batch_tokens
    tokens = DEFAULT_MICRO_BATCH_TOKENS[device] if budget == "auto" else budget
    tokens = max(longest_tokens, min(tokens, config.train.global_batch_size * longest_tokens))
    checkpointing = config.train.gradient_checkpointing
    needed = fixed + tokens * (per_checkpointed_token if checkpointing is True else per_token)
    if needed > available:
        tokens = longest_tokens if budget == "auto" else tokens
        needed = fixed + tokens * (per_token if checkpointing is False else per_checkpointed_token)
    return {"needed_bytes": int(needed), "available_bytes": available, "device": device} | of_images


def _tower_size(base: Base, data: PreparedData) -> tuple[int, int, float]:
    """The towers' weights, the values that backward needs for a patch, and the largest image's patches."""
    assert data.processor
    model = skeleton(base, with_towers=True)
    weights = [weight for tower in towers_of(model).values() for weight in tower.parameters()]
    patch = min(
        (weight[0].numel() for weight in weights if weight.ndim > 3), default=768
    )  # its pixels' values
    side = max(side for each in data.loaded for side in [1, *each.store.summary.counts.image_sides])
    patches = data.processor.pixel_values_for((side, side)) / patch
    return sum(each.numel() for each in weights), sum(sum(w.shape) for w in weights if w.ndim == 2), patches


def _experts_per_token(base: Base) -> int:
    text = base.config.get_text_config()
    return getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 2


def _teacher_bytes(config: Config, width: int) -> float:
    model = skeleton(find_teacher(config))
    ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}  # never quantized
    stored = _BYTES_PER_QUANTIZED_WEIGHT.get(config.method.model_dump()["teacher_quantization"], width)
    return sum(each.numel() * (width if each in ends else stored) for each in model.parameters())


def _adapter_weights(lora: LoraConfig, model: nn.Module, linear: dict[str, Size], experts: list[Size]) -> int:
    targets = target_names(model, lora)
    adapted = [
        shape for name, shape in linear.items() if "all-linear" in targets or name.endswith(tuple(targets))
    ]
    whole = [
        parameter.numel()
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if any(f".{module}." in f".{name}" for module in lora.train_modules)
    ]
    in_experts = sum(count * (rows + columns) for count, rows, columns in experts if "experts" in targets)
    return lora.rank * (sum(sum(shape) for shape in adapted) + in_experts) + sum(whole)


def estimate_seconds(
    config: Config, base: Base, tokens: float, data: PreparedData, share_read: float = 1
) -> float:
    """The time to train this many tokens in one process, with the images but without the evaluations."""
    model, used = skeleton(base), _experts_per_token(base)
    experts = list(fused_experts(model).values())
    idle = sum(weight.numel() * (1 - used / len(weight)) for weight in experts)
    weights = sum(weight.numel() for weight in model.parameters()) - idle
    # FLOPs for each weight: 2 in forward, 2 for the input's gradient, and 2 for its own if it is trained.
    operations = (4 if config.lora else 6) * weights * tokens
    if data.processor:
        weight_count, _, patches = _tower_size(base, data)
        # A trained tower runs forward twice and backward once, in every epoch.
        passes = 4 * config.train.epochs if config.images.train_tower else 1
        operations += 2 * weight_count * patches * passes * data.report.images / share_read
    return operations / (_SHARE_OF_PEAK * _measured_flops(config))


def in_words(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    if minutes >= 100:
        return f"{minutes / 60:,.0f} hours"
    return "1 minute" if minutes == 1 else f"{minutes} minutes"


def _measured_flops(config: Config) -> float:
    placement = choose(detect(), config.train.device, config.train.precision)
    device = torch.device(placement.device.value)
    size, times = _TIMED_MATRIX_SIZE[device.type], []
    matrix = torch.rand(size, size, device=device).to(placement.dtype)
    for _ in range(5):
        started = now(device)
        matrix @ matrix
        times.append(now(device) - started)
    return 2 * size**3 / min(times)
