"""Matrix products for code that writes its own backward pass, each in the fastest way for its device."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looptrain.runtime.memory import host_bytes

_CPU = torch.cpu.get_capabilities()
_FEW_ROWS, _SOME_ROWS, _LARGE_WEIGHT = 32, 256, 2**16


MAX_PACKED_BYTES = 2**30
_SHARE_OF_MEMORY = 1 / 12  # of total memory, not free memory, so that a run rounds the same at each start
MIN_PACKED_VALUES = 2**16  # a smaller weight gets no packed copy
_TYPICAL_ROWS = 512
_FORWARD, _BACKWARD = range(2)  # backward multiplies by the transpose
_COPIES = "_looptrain_packed"  # an attribute of a weight: its packed copy for each direction
# PyTorch sends fp32 products to MKL, which is as fast as oneDNN on Intel's processors and slow on AMD's.
IS_AMD = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("sse4a"))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without a gradient."""
    if not inputs.is_cpu or inputs.dtype != weight.dtype:
        return F.linear(inputs, weight, bias)
    if (copy := _packed_copy(weight, _FORWARD)) is not None:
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
    copy = _packed_copy(weight, _BACKWARD)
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


def copies_that_fit(weight_bytes: int, dtype: torch.dtype, device: torch.device) -> int:
    """How many packed copies of these frozen weights to keep: 0, 1 for forward, or 2 with backward."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available() or not weight_bytes:
        return 0
    has_bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    useful = 2 if has_bf16 else int(dtype == torch.float32 and IS_AMD)  # in fp32, only decoding gains
    return min(useful, int(min(MAX_PACKED_BYTES, _SHARE_OF_MEMORY * host_bytes()) // weight_bytes))


class PackedWeights:
    """Copies of a small model's frozen weights, prepacked for oneDNN on a CPU.

    Without them, every product first rearranges its weight, which takes up to a third of its time. A copy is
    made when it is first needed, and stays while the fast path is turned off and on.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        weights = {each.weight for each in model.modules() if type(each) is nn.Linear}
        frozen = [each for each in weights if not each.requires_grad and each.numel() >= MIN_PACKED_VALUES]
        count = copies_that_fit(sum(each.numel() for each in frozen) * dtype.itemsize, dtype, device)
        self.copies: dict[Tensor, list[Tensor | None]] = {each: [None] * count for each in frozen if count}

    def use(self, is_on: bool) -> None:
        for weight, copies in self.copies.items():
            setattr(weight, _COPIES, copies if is_on else [])


def _packed_copy(weight: Tensor, direction: int) -> Tensor | None:
    """The weight's packed copy for the forward or the backward pass, if it has one."""
    copies = getattr(weight, _COPIES, [])
    if direction >= len(copies):
        return None
    if copies[direction] is None:
        plain = weight if direction == _FORWARD else weight.T.contiguous()
        copies[direction] = torch.ops.mkldnn._reorder_linear_weight(plain, _TYPICAL_ROWS)
    return copies[direction]


def concatenated(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, without a copy if there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
