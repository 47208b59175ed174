"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

import importlib.util
import logging
import warnings
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config, PreTrainedConfig
from transformers.quantizers.auto import AutoHfQuantizer

from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError, cause_of
from looptrain.model.experts import FOUR_BIT

_UNPACKED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
_NAME_THE_ORIGINAL = 'Name the unquantized model, and set model.quantization = "nf4" to save memory.'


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
    stored = stored_format(config)
    kind = _UNPACKED.get(stored or "")
    if kind is None:
        return {}
    # MXFP4 holds the experts alone, which we quantize ourselves. The few other weights then stay in 16 bits.
    if settings.quantization != "none" and not (stored == "mxfp4" and settings.quantization in FOUR_BIT):
        raise InputError(
            f"{settings.name} is stored in {stored}, and cannot be quantized to {settings.quantization}. "
            "Remove model.quantization: its weights are then unpacked to 16 bits."
        )
    return {"quantization_config": kind(dequantize=True)}


def stored_format(config: PreTrainedConfig) -> str | None:
    """The quantized format that the base is stored in, if any. MLX is the one that does not name itself."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return None
    has_bnb_keys = stored.get("load_in_4bit") or stored.get("load_in_8bit")
    return str(stored.get("quant_method") or ("bitsandbytes" if has_bnb_keys else "MLX"))


def refuse_unloadable(config: PreTrainedConfig, name: str) -> None:
    """Refuse a quantized format that Transformers does not know, or whose library is not installed."""
    kind = stored_format(config)
    if kind in (None, "bitsandbytes", *_UNPACKED):
        return
    try:
        AutoHfQuantizer.from_config(dict(config.quantization_config)).validate_environment(device_map=None)
    except (ImportError, ValueError, RuntimeError, TypeError) as error:
        raise InputError(
            f"model.name: {name} is stored in {kind}, which does not load here ({cause_of(error)}). "
            f"{_NAME_THE_ORIGINAL}"
        ) from None


def refuse_full_tuning(config: PreTrainedConfig, name: str) -> None:
    """Refuse to train every weight of a base that stays quantized when it is loaded."""
    if (kind := stored_format(config)) not in (None, *_UNPACKED):
        raise InputError(
            f"model.name: {name} is stored quantized ({kind}), and such weights cannot be trained. "
            "Add a [lora] table, or name the unquantized model."
        )


def refuse_untrainable(model: Any, name: str) -> None:
    """Refuse a base that is stored in a quantized format through which no gradient flows.

    The start-up probes cannot catch this, since the forward pass that they compare with has the same kernels.
    """
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.is_trainable:
        method = quantizer.quantization_config.quant_method
        raise InputError(
            f"model.name: {name} is stored in {getattr(method, 'value', method)}, whose kernels pass no "
            f"gradient back. {_NAME_THE_ORIGINAL}"
        )


def keep_trainable_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference, which it does on CPUs with AVX-512.

    One evaluation would trigger that, and every later gradient would be wrong.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
