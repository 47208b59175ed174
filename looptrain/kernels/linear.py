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
_LARGE_PRODUCT = 2**15  # values in the result; below that, a call for each matrix costs more than it gains


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, which takes a faster way where no gradient is needed."""
    if not _needs_onednn(inputs) or weight.dtype != inputs.dtype or torch.is_grad_enabled():
        return F.linear(inputs, weight, bias)
    output: Tensor
    if not _CPU.get("avx512_f"):
        rows = inputs.numel() // inputs.shape[-1]
        if rows > _SOME_ROWS or weight.numel() < _LARGE_WEIGHT or not weight.is_contiguous():
            return F.linear(inputs, weight, bias)
        if 1 < rows <= _FEW_ROWS:  # MKL is fast with the weight on the left
            # The copy comes last: autograd forbids changing a view that a custom function returned.
            output = (weight @ inputs.reshape(rows, -1).T).T.unflatten(0, inputs.shape[:-1]).contiguous()
            return output if bias is None else output.add_(bias)
    output = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def _needs_onednn(inputs: Tensor) -> bool:
    return _IS_AMD and inputs.is_cpu and inputs.dtype == torch.float32


def scaled_linear(rows: Tensor, weight: Tensor, scale: float) -> Tensor:
    """`scale * rows @ weight.T`. On a GPU the scale takes no kernel of its own."""
    if rows.is_cuda:
        return rows.new_empty(len(rows), len(weight)).addmm_(rows, weight.T, beta=0, alpha=scale)
    return linear(rows, weight).mul_(scale)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, in place."""
    if total is None:
        return linear(left, right.T)
    return total.add_(linear(left, right.T)) if _needs_onednn(left) else total.addmm_(left, right)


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
    left, right = left.to(exact) * scale, right.to(exact)
    if _needs_onednn(left) and left.shape[1] * right.shape[1] >= _LARGE_PRODUCT:
        return torch.stack(list(map(linear, left, right)))
    return left.bmm(right.mT)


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
