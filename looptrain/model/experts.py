"""A mixture's fused experts: weights of [experts, outputs, inputs], which are not linear layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils

from looptrain.config.schema import ModelConfig
from looptrain.kernels.four_bit import FourBitTensor
from looptrain.kernels.recurrence.swapping import swapped

FOUR_BIT = ("nf4", "fp4")


def is_fused_expert(module: nn.Module, weight: Tensor | None) -> bool:
    """Whether this weight of the module is a stack of matrices, one for each expert."""
    return weight is not None and weight.ndim == 3 and "Expert" in type(module).__name__


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """The fused experts' weights, by their paths in the model."""
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if is_fused_expert(module, weight)
    }


def has_packed_experts(model: nn.Module) -> bool:
    return any(isinstance(weight, FourBitTensor) for weight in model.parameters())


def has_adapted_experts(model: nn.Module) -> bool:
    return any(isinstance(module, ParamWrapper) for module in model.modules())


def as_trained(weight: Tensor, settings: ModelConfig) -> Tensor:
    """An experts' weight as a run with these 4-bit settings has it: rounded to 4 bits and back."""
    return FourBitTensor.of(weight, settings.quantization, settings.double_quant).unpacked()


@contextmanager
def packing_experts(settings: ModelConfig, dtype: torch.dtype | None) -> Iterator[None]:
    """Store experts in 4 bits as each is loaded inside the block, so that all are never held in 16 bits."""

    def pack(module: nn.Module, name: str, weight: Any) -> nn.Parameter | None:
        if not is_fused_expert(module, weight) or weight.is_meta or isinstance(weight, FourBitTensor):
            return None
        values = weight.to(dtype or weight.dtype)  # older Transformers unpack MXFP4 to bf16 in any case
        packed = nn.Parameter(FourBitTensor.of(values, settings.quantization, settings.double_quant), False)
        vars(packed).update(vars(weight))  # Transformers marks a loaded weight, and would reset any other
        return packed

    # Transformers would first reserve the GPU memory that the experts take in 16 bits.
    no_warmup = swapped({(modeling_utils, "caching_allocator_warmup"): lambda *_: None})
    with no_warmup, register_module_parameter_registration_hook(pack):  # type: ignore[arg-type]
        yield
