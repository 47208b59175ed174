"""Frozen weights in 4 or 8 bits through bitsandbytes, and base models that are stored quantized."""

import logging
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedConfig,
)
from transformers.quantizers.auto import AutoHfQuantizer

from looptrain.compat import require
from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError, cause_of
from looptrain.kernels.four_bit import FourBitTensor
from looptrain.model.architecture import is_fused_expert

FOUR_BIT = ("nf4", "fp4")
DEQUANTIZED_ON_LOAD = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
_USE_UNQUANTIZED = 'Name the unquantized model, and set model.quantization = "nf4" to save memory.'


def loading_options(settings: ModelConfig, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Keywords for `from_pretrained` that quantize the model, and put all of it on this rank's device."""
    options: dict[str, Any] = {"device_map": {"": device if device.type == "cuda" else device.type}}
    if settings.quantization == "none":
        return options
    require("model.quantization", "bitsandbytes")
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
    kind = DEQUANTIZED_ON_LOAD.get(stored or "")
    if kind is None:
        return {}
    # MXFP4 covers only the experts, which `packing_experts` can quantize again. The rest stays in 16 bits.
    if settings.quantization != "none" and not (stored == "mxfp4" and settings.quantization in FOUR_BIT):
        raise InputError(
            f"{settings.name} is stored in {stored}, and cannot be quantized to {settings.quantization}. "
            "Remove model.quantization: its weights are then unpacked to 16 bits."
        )
    return {"quantization_config": kind(dequantize=True)}


def stored_format(config: PreTrainedConfig) -> str | None:
    """The quantized format that the base is stored in, if any. A config that names none is MLX's."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return None
    has_bnb_keys = stored.get("load_in_4bit") or stored.get("load_in_8bit")
    return str(stored.get("quant_method") or ("bitsandbytes" if has_bnb_keys else "MLX"))


def refuse_unloadable(config: PreTrainedConfig, name: str) -> None:
    """Refuse a quantized format that Transformers does not know, or whose library is not installed."""
    kind = stored_format(config)
    if kind in (None, "bitsandbytes", *DEQUANTIZED_ON_LOAD):
        return
    try:
        AutoHfQuantizer.from_config(dict(config.quantization_config)).validate_environment(device_map=None)
    except (ImportError, ValueError, RuntimeError, TypeError) as error:
        raise InputError(
            f"model.name: {name} is stored in {kind}, which does not load here ({cause_of(error)}). "
            f"{_USE_UNQUANTIZED}"
        ) from None


def refuse_full_tuning(config: PreTrainedConfig, name: str) -> None:
    """Refuse to train every weight of a base that stays quantized when it is loaded."""
    if (kind := stored_format(config)) not in (None, *DEQUANTIZED_ON_LOAD):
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
            f"gradient back. {_USE_UNQUANTIZED}"
        )


def keep_trainable_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference, which it does on CPUs with AVX-512.

    One evaluation would trigger that, and every later gradient would be wrong.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def has_packed_experts(model: nn.Module) -> bool:
    return any(isinstance(weight, FourBitTensor) for weight in model.parameters())


def as_trained(weight: Tensor, settings: ModelConfig) -> Tensor:
    """An experts' weight as training saw it with these settings: rounded to 4 bits and back."""
    return FourBitTensor.of(weight, settings.quantization, settings.double_quant).unpacked()


def packing_experts(settings: ModelConfig, dtype: torch.dtype | None) -> AbstractContextManager[None]:
    """Inside the block, store each experts' weight in 4 bits as soon as it is loaded, to save memory."""

    def pack(weight: Tensor) -> Tensor:
        values = weight.to(dtype or weight.dtype)  # some Transformers versions always unpack MXFP4 to bf16
        return FourBitTensor.of(values, settings.quantization, settings.double_quant)

    return replacing_experts(pack)


def replacing_experts(replace: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
    """Inside the block, pass each experts' weight through `replace` as soon as it is loaded."""

    def on_loading(module: nn.Module, name: str, weight: Any) -> Tensor | None:
        if not is_fused_expert(module, weight) or weight.is_meta or isinstance(weight, FourBitTensor):
            return None
        if (replaced := replace(weight)) is not weight:
            replaced = nn.Parameter(replaced, False)
            # Transformers marks a loaded weight, and would reset any other.
            vars(replaced).update(vars(weight))
        return replaced

    return register_module_parameter_registration_hook(on_loading)  # type: ignore[arg-type]
