"""RMSNorm in few kernels. For backward it keeps its input as it is, and no fp32 copy."""

import copy
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def weight_offset(module: Any, own_class: Any) -> int | None:
    """What an RMSNorm adds to its weight: 1 in Gemma and Qwen3.5, and mostly 0. None for any other module."""
    weight = getattr(module, "weight", None)
    if not (own_class.__name__.endswith("RMSNorm") and weight is not None and weight.ndim == 1):
        return None
    # The module's own forward pass decides, on values that grow along the row: some norms work in groups.
    trial, inputs = copy.copy(module), torch.linspace(0.1, 2, len(weight), device="cpu")[None]
    trial._parameters = {"weight": inputs[0].flip(0)}
    with suppress(Exception):
        normalized = F.rms_norm(inputs, weight.shape, eps=_epsilon(module))
        found = own_class.forward(trial, inputs)
        for offset in 0, 1:
            if torch.allclose(found, normalized * (offset + trial.weight), rtol=1e-4):
                return offset
    return None


def rms_norm(module: Any, inputs: Tensor, offset: int) -> Tensor:
    weight = module.weight
    if inputs.is_cuda:
        # One kernel each way, provided that the dtypes agree. Autocast would make both fp32.
        takes_weight = not offset and weight.dtype == inputs.dtype
        with torch.autocast("cuda", enabled=False):
            normalized = F.rms_norm(inputs, weight.shape, weight if takes_weight else None, _epsilon(module))
        if takes_weight:
            return normalized
    else:
        normalized = _Normalize.apply(inputs, _epsilon(module))
    # In 16 bits, `1 + weight` would round most of a small weight away.
    return torch.addcmul(normalized, normalized, weight.to(inputs.dtype)) if offset else weight * normalized


def _epsilon(module: Any) -> float:
    epsilon: float = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return epsilon


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, epsilon: float) -> Tensor:
        exact = inputs.to(torch.float32, copy=True)
        factor = exact.norm(dim=-1, keepdim=True).square_().div_(exact.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, factor)
        return exact.mul_(factor).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, factor = ctx.saved_tensors
        exact, grad = inputs.float(), grads[0].to(torch.float32, copy=True)
        along = (grad * exact).mean(-1, keepdim=True).mul_(factor.square())
        return grad.addcmul_(exact, along, value=-1).mul_(factor).to(inputs.dtype), None
