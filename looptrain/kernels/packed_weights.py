"""Copies of a small model's frozen weights, in the order in which oneDNN multiplies them on a CPU.

Without them, every product first rearranges its weight. That takes up to a third of its time.
"""

import torch
from torch import Tensor, nn

from looptrain.runtime.memory import host_bytes

MAX_BYTES = 2**30
_SHARE_OF_MEMORY = 1 / 12  # of all of it: the copies change rounding, and what is free differs at each start
SMALLEST = 2**16  # values in a weight
_TYPICAL_ROWS = 512
FORWARD, BACKWARD = range(2)  # backward multiplies by the transpose
_COPIES = "_looptrain_packed"  # on a weight: its copy for each direction
# PyTorch sends fp32 products to MKL, which is as fast as oneDNN on Intel's processors and slow on AMD's.
IS_AMD = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("sse4a"))


def copies_that_fit(weight_bytes: int, dtype: torch.dtype, device: torch.device) -> int:
    """How many copies of frozen weights of this size are kept: 0, 1 for forward, or 2 with backward."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available() or not weight_bytes:
        return 0
    has_bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    useful = 2 if has_bf16 else int(dtype == torch.float32 and IS_AMD)  # in fp32, only few rows gain
    return min(useful, int(min(MAX_BYTES, _SHARE_OF_MEMORY * host_bytes()) // weight_bytes))


class PackedWeights:
    """A copy is made when it is first needed, and stays while the path is turned off and on."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        weights = {each.weight for each in model.modules() if type(each) is nn.Linear}
        frozen = [each for each in weights if not each.requires_grad and each.numel() >= SMALLEST]
        count = copies_that_fit(sum(each.numel() for each in frozen) * dtype.itemsize, dtype, device)
        self.copies: dict[Tensor, list[Tensor | None]] = {each: [None] * count for each in frozen if count}

    def use(self, is_on: bool) -> None:
        for weight, copies in self.copies.items():
            setattr(weight, _COPIES, copies if is_on else [])


def packed(weight: Tensor, direction: int) -> Tensor | None:
    """The weight's copy for FORWARD or BACKWARD, if one is kept."""
    copies = getattr(weight, _COPIES, [])
    if direction >= len(copies):
        return None
    if copies[direction] is None:
        plain = weight if direction == FORWARD else weight.T.contiguous()
        copies[direction] = torch.ops.mkldnn._reorder_linear_weight(plain, _TYPICAL_ROWS)
    return copies[direction]
