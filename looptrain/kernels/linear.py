"""Linear layers' arithmetic, for code that writes its own backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CPU = torch.cpu.get_capabilities()
# PyTorch sends fp32 products to MKL. On AMD's processors that leaves AVX-512 unused, which oneDNN uses, and
# it is two or three times too slow on the few rows of a generated token.
_IS_AMD = torch.backends.mkldnn.is_available() and bool(_CPU.get("sse4a"))
_FEW_ROWS, _SOME_ROWS, _LARGE_WEIGHT = 32, 256, 2**16


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without a gradient."""
    if not (_IS_AMD and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32):
        return F.linear(inputs, weight, bias)
    output: Tensor
    if not _CPU.get("avx512_f"):
        rows = inputs.numel() // inputs.shape[-1]
        if rows > _SOME_ROWS or weight.numel() < _LARGE_WEIGHT or not weight.is_contiguous():
            return F.linear(inputs, weight, bias)
        if 1 < rows <= _FEW_ROWS:  # MKL is fast with the weight on the left
            output = (weight @ inputs.reshape(rows, -1).T).T.contiguous().view(*inputs.shape[:-1], -1)
            return output if bias is None else output.add_(bias)
    output = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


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
