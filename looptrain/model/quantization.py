"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

import importlib.util
import logging
import warnings
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config, PreTrainedConfig

from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError


def loading_options(settings: ModelConfig, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Keywords for `from_pretrained` that quantize the model, and put all of it on this rank's device."""
    options: dict[str, Any] = {"device_map": {"": device if device.type == "cuda" else device.type}}
    if settings.quantization == "none":
        return options
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("model.quantization needs bitsandbytes: install it, or remove that key.")
    if settings.quantization == "int8":
        # bitsandbytes would warn that it casts its inputs, for every layer in every micro-batch.
        warnings.filterwarnings("ignore", message="MatMul8bitLt")
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        return options | {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.quantization,
        bnb_4bit_use_double_quant=settings.double_quant,
        bnb_4bit_compute_dtype=dtype,
    )
    return options | {"quantization_config": four_bit}


def dequantizing_options(config: PreTrainedConfig, settings: ModelConfig) -> dict[str, Any]:
    """Keywords for `from_pretrained` that unpack an MXFP4 or FP8 base, whose kernels have no backward."""
    stored = getattr(config, "quantization_config", None) or {}
    kind = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}.get(stored.get("quant_method", ""))
    if kind is None:
        return {}
    if settings.quantization != "none":
        raise InputError(
            f"{settings.name} is stored in {stored['quant_method']}, and cannot be quantized again. Remove "
            "model.quantization: its weights are then unpacked to 16 bits."
        )
    return {"quantization_config": kind(dequantize=True)}


def refuse_untrainable(model: Any, name: str) -> None:
    """Refuse a base that is stored in a quantized format through which no gradient flows.

    The start-up probes cannot catch this, since the forward pass that they compare with has the same kernels.
    """
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.is_trainable:
        method = quantizer.quantization_config.quant_method
        raise InputError(
            f"model.name: {name} is stored in {getattr(method, 'value', method)}, whose kernels pass no "
            'gradient back. Name the unquantized model, and set model.quantization = "nf4" to save memory.'
        )


def keep_trainable_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference, which it does on CPUs with AVX-512.

    One evaluation would trigger that, and every later gradient would be wrong.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
