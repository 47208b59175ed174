"""A mixture's experts as grouped matrix products, or as batched ones for the few tokens of decoding.

PEFT adds an adapter to a copy of all the experts' weights, where bf16 rounds a small update away. It saves
that copy for backward, and computes its whole gradient. Transformers saves dequantized weights too, and runs
trained ones in fp32. On most GPUs it also syncs with the host, which a CUDA graph cannot do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from looptrain.kernels.four_bit import FourBitTensor
from looptrain.kernels.linear import compute_dtype

_ALIGNMENT = 8  # a grouped product needs rows of a multiple of 16 bytes
_FEW_TOKENS = 256  # up to this many tokens, a pass without gradients never syncs with the host
_COST_OF_A_COPY = 3  # a chosen matrix is read, written and read again
# Takes rows, the experts' weight, and whether that is transposed.
Product = Callable[[Tensor, Tensor, bool], Tensor]


def has_grouped_products(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def is_fusable_experts(module: Any) -> bool:
    """Whether the module holds experts in Transformers' usual form, and the fused form would be faster."""
    experts = module.get_base_layer() if isinstance(module, ParamWrapper) else module
    if not hasattr(experts, "has_gate") or not hasattr(experts, "down_proj"):
        return False
    weight = experts.down_proj
    if _is_plain(module):
        return bool(weight.is_cuda and weight.dtype.itemsize > 1)  # 8-bit floats come with scales
    return has_grouped_products(weight.device)


def _is_plain(module: Any) -> bool:
    """Whether the experts are frozen, unadapted and not in 4 bits. Then only decoding gains from fusing."""
    if isinstance(module, ParamWrapper):
        return False
    return not module.down_proj.requires_grad and not isinstance(module.down_proj, FourBitTensor)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Each token of [tokens, width] goes through its chosen experts, and gets their weighted sum."""
    forward: Callable[..., Tensor] = partial(_forward, module)
    if torch.compiler.is_compiling() and torch.is_grad_enabled() and _is_plain(module):
        forward = super(type(module), module).forward  # Transformers' own, which can be compiled
    return forward(hidden_states, top_k_index, top_k_weights)


@torch.compiler.disable  # the number of tokens for each expert is known only at run time
def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    adapters, experts = {}, module
    while isinstance(experts, ParamWrapper):
        if not experts.disable_adapters:
            adapters[experts.parameter_name] = experts
        experts = experts.base_layer
    (tokens, chosen), count = top_k_index.shape, len(experts.down_proj)
    expert_of_row, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(count, device=order.device)
    ends = torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True)

    def product(rows: Tensor, weight: Tensor, is_transposed: bool) -> Tensor:
        if torch.is_grad_enabled() or tokens > _FEW_TOKENS:
            return _grouped(rows, weight, is_transposed, ends)
        is_4bit = isinstance(weight, FourBitTensor)
        if is_4bit and len(rows) < count:
            return _bmm_with_chosen(rows, weight, is_transposed, expert_of_row)
        if not _grouped_product_syncs(rows):
            return _grouped(rows, weight, is_transposed, ends)
        if _COST_OF_A_COPY * len(rows) < count:
            return _bmm_with_chosen(rows, weight, is_transposed, expert_of_row)
        return _bmm_with_all(rows, weight, is_transposed, expert_of_row * tokens + order // chosen, tokens)

    def project(rows: Tensor, name: str) -> Tensor:
        output = product(rows, getattr(experts, name), experts.is_transposed)
        if name in adapters:
            output = output + _low_rank(rows, adapters[name], count, product)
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


def _grouped_product_syncs(rows: Tensor) -> bool:
    """Whether `grouped_mm` would read the groups' ends from a GPU, and loop over them on the host."""
    if not rows.is_cuda:
        return False
    has_kernel = not torch.version.hip and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    return not (has_kernel and rows.dtype == torch.bfloat16)


def _bmm_with_chosen(rows: Tensor, weight: Tensor, is_transposed: bool, expert_of_row: Tensor) -> Tensor:
    """The result of `_grouped`, by copying each row's expert matrix."""
    if isinstance(weight, FourBitTensor):
        matrices = weight.unpacked_rows(expert_of_row).to(rows.dtype)
    else:
        matrices = weight.index_select(0, expert_of_row).to(rows.dtype)
    return torch.bmm(rows[:, None], matrices if is_transposed else matrices.mT)[:, 0]


def _bmm_with_all(rows: Tensor, weight: Tensor, is_transposed: bool, places: Tensor, tokens: int) -> Tensor:
    """The result of `_grouped`, by running every expert on a zero-padded tensor of [experts, tokens]."""
    matrices = (weight.unpacked() if isinstance(weight, FourBitTensor) else weight).to(rows.dtype)
    spread = rows.new_zeros(len(matrices) * tokens, rows.shape[1]).index_copy_(0, places, rows)
    output = torch.bmm(spread.view(len(matrices), tokens, -1), matrices if is_transposed else matrices.mT)
    return output.flatten(0, 1).index_select(0, places)


def _low_rank(rows: Tensor, adapter: Any, count: int, product: Product) -> Tensor:
    """The adapter's update. PEFT stores A as [experts * rank, inputs] and B as [outputs, rank * experts]."""
    name = adapter.active_adapters[0]
    down = adapter.lora_A[name].weight.unflatten(0, (count, -1))
    up = adapter.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 1, 0) * adapter.scaling[name]
    down, up = (F.pad(each, (0, 0, 0, -each.shape[1] % _ALIGNMENT)).contiguous() for each in (down, up))
    return product(product(rows, down, False), up, True)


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
