"""Linear layers' arithmetic, for code that writes its own backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CPU = torch.cpu.get_capabilities()
# PyTorch sends fp32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it.
_ONEDNN_IS_FASTER = torch.backends.mkldnn.is_available() and bool(_CPU.get("avx512_f") and _CPU.get("sse4a"))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without a gradient."""
    if _ONEDNN_IS_FASTER and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return output
    return F.linear(inputs, weight, bias)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take this tensor: autocast's, or else its own."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def is_four_bit(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Linear4bit"


def dequantized(layer: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    weight: Tensor = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return weight
