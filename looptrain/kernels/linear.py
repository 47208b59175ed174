"""Linear layers' arithmetic, for code that writes its own backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looptrain.kernels.packed_weights import BACKWARD, FORWARD, IS_AMD, packed

_CPU = torch.cpu.get_capabilities()
_FEW_ROWS, _SOME_ROWS, _LARGE_WEIGHT = 32, 256, 2**16


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without a gradient."""
    if not inputs.is_cpu or inputs.dtype != weight.dtype:
        return F.linear(inputs, weight, bias)
    if (copy := packed(weight, FORWARD)) is not None:
        return _by_onednn(inputs, copy, bias)
    if not _is_slow_in_mkl(inputs):
        return F.linear(inputs, weight, bias)
    rows, is_small = inputs.numel() // inputs.shape[-1], weight.numel() < _LARGE_WEIGHT
    if is_small and rows <= _FEW_ROWS:  # a call of oneDNN costs more than such a product
        return F.linear(inputs, weight, bias)
    if not _CPU.get("avx512_f"):
        if rows > _SOME_ROWS or is_small or not weight.is_contiguous():
            return F.linear(inputs, weight, bias)
        if 1 < rows <= _FEW_ROWS:  # MKL is fast with the weight on the left
            output = (weight @ inputs.reshape(rows, -1).T).T.unflatten(0, inputs.shape[:-1]).contiguous()
            return output if bias is None else output.add_(bias)
    return _by_onednn(inputs, weight, bias)


def _by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.to(inputs.dtype)
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return output


def _is_slow_in_mkl(inputs: Tensor) -> bool:
    """On AMD's processors, MKL leaves AVX-512 unused, and is two or three times too slow on few rows."""
    return IS_AMD and inputs.is_cpu and inputs.dtype == torch.float32


def scaled_linear(rows: Tensor, weight: Tensor, scale: float) -> Tensor:
    """`scale * rows @ weight.T`. On a GPU the scale takes no kernel of its own."""
    if rows.is_cuda:
        return rows.new_empty(len(rows), len(weight)).addmm_(rows, weight.T, beta=0, alpha=scale)
    return linear(rows, weight).mul_(scale)


def input_gradient(grad: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
    """`grad @ weight`, which is added to `total` in place if that is given."""
    copy = packed(weight, BACKWARD)
    if total is not None and copy is None and not _is_slow_in_mkl(grad):
        return total.addmm_(grad, weight)
    product = linear(grad, weight.T) if copy is None else _by_onednn(grad, copy, None)
    return product if total is None else total.add_(product)


def weight_gradient(grad: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad.T @ inputs` in the weight's dtype. On a GPU the cast takes no kernel of its own."""
    if grad.is_cuda:
        return grad.T @ inputs if dtype == grad.dtype else torch.mm(grad.T, inputs, out_dtype=dtype)
    is_tall = grad.shape[1] > inputs.shape[1]  # a CPU is faster with the narrow side on the left
    product = (inputs.T @ grad).T if is_tall else grad.T @ inputs
    return product.to(dtype, memory_format=torch.contiguous_format)


def product_in_fp32(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """`scale * left @ right.mT` for a batch of matrices, never rounded to 16 bits.

    Attention scores need that. They reach thousands in some models, where bf16 counts in steps of 8 or more.
    """
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right.mT, out_dtype=torch.float32).mul_(scale)
    exact = torch.promote_types(left.dtype, torch.float32)
    return torch.bmm(left.to(exact) * scale, right.to(exact).mT)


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
