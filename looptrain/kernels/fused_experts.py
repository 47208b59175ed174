"""A mixture's experts as grouped matrix products, where they have an adapter, are in 4 bits or are trained.

PEFT adds an adapter to a copy of all the experts' weights, keeps that copy for backward, and computes its
whole gradient. Transformers keeps unpacked weights likewise, and runs trained ones in fp32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from looptrain.kernels.four_bit import FourBitTensor
from looptrain.kernels.linear import compute_dtype

_ALIGNMENT = 8  # a grouped product needs rows of a multiple of 16 bytes


def has_grouped_products(device: torch.device) -> bool:
    return device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def is_fusable_experts(module: Any) -> bool:
    """Whether these are experts of Transformers' common form, which the fused form would improve on."""
    is_adapted = isinstance(module, ParamWrapper)
    experts = module.get_base_layer() if is_adapted else module
    if not hasattr(experts, "has_gate") or not hasattr(experts, "down_proj"):
        return False
    weight = experts.down_proj
    gains = is_adapted or weight.requires_grad or isinstance(weight, FourBitTensor)
    return gains and has_grouped_products(weight.device)


@torch.compiler.disable  # the number of tokens for each expert is known only as it runs
def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token of [tokens, width] goes through its chosen experts, and gets their weighted sum."""
    adapters, experts = {}, module
    while isinstance(experts, ParamWrapper):
        if not experts.disable_adapters:
            adapters[experts.parameter_name] = experts
        experts = experts.base_layer
    (tokens, chosen), count = top_k_index.shape, len(experts.down_proj)
    expert_of_row, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(count, device=order.device)
    ends = torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True)

    def project(rows: Tensor, name: str) -> Tensor:
        output = _grouped(rows, getattr(experts, name), experts.is_transposed, ends)
        if name in adapters:
            output = output + _low_rank(rows, adapters[name], count, ends)
        if experts.has_bias:
            output = output + getattr(experts, f"{name}_bias").to(rows.dtype).index_select(0, expert_of_row)
        return output

    # `repeat_interleave` and a permutation have backward passes that add in a fixed order, on a GPU too.
    rows = hidden_states.to(compute_dtype(hidden_states)).repeat_interleave(chosen, 0).index_select(0, order)
    if experts.has_gate:
        inner = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(rows, "up_proj"))
    output = project(inner.to(rows.dtype), "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        output = experts._apply_post_expert_norm(output, expert_of_row)
    by_token = torch.empty_like(output).index_copy_(0, order, output).view(tokens, chosen, -1)
    return (by_token * top_k_weights[..., None].to(by_token.dtype)).sum(1).to(hidden_states.dtype)


def _grouped(rows: Tensor, weight: Tensor, is_transposed: bool, ends: Tensor) -> Tensor:
    """Rows that are sorted by expert, each times its expert's matrix."""
    if isinstance(weight, FourBitTensor):
        output: Tensor = _FourBitProduct.apply(rows, weight, is_transposed, ends)
        return output
    weight = weight.to(rows.dtype)
    return F.grouped_mm(rows, weight if is_transposed else weight.mT, offs=ends)


def _low_rank(rows: Tensor, adapter: Any, count: int, ends: Tensor) -> Tensor:
    """The adapter's update. PEFT stores A as [experts * rank, inputs] and B as [outputs, rank * experts]."""
    name = adapter.active_adapters[0]
    down = adapter.lora_A[name].weight.unflatten(0, (count, -1))
    up = adapter.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 1, 0) * adapter.scaling[name]
    down, up = (F.pad(each, (0, 0, 0, -each.shape[1] % _ALIGNMENT)).contiguous() for each in (down, up))
    return _grouped(_grouped(rows, down, False, ends), up, True, ends)


class _FourBitProduct(torch.autograd.Function):
    """Unpacks the weight again in backward, and so never keeps it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: FourBitTensor, is_transposed: bool, ends: Tensor) -> Tensor:
        ctx.arguments = weight, is_transposed, ends
        return _grouped(rows, weight.unpacked(), is_transposed, ends)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, is_transposed, ends = ctx.arguments
        return _grouped(grads[0].contiguous(), weight.unpacked(), not is_transposed, ends), None, None, None
