"""A hybrid's convolutions and scans while it generates: along the prompts' tree, then a token at a time."""

from typing import Any

import torch
from torch import Tensor

from looptrain.kernels.decode_cache import DecodeCache
from looptrain.kernels.recurrence.convolution import tree_convolution
from looptrain.kernels.recurrence.scan import tree_scan_with_states


def cached_convolution(
    cache: DecodeCache, states: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, tree: Tensor
) -> Tensor:
    """As `tree_convolution`. Each row keeps the inputs that its next tokens will reach back to."""
    if cache.is_reading:
        states, nodes = cache.with_prefix(states), cache.last_nodes((weight.shape[1] - 1) * dilation)
        cache.keep_states(states[nodes].masked_fill_(nodes[..., None] < 0, 0))
        return tree_convolution(states, weight, bias, dilation, tree)[cache.skipped :]
    earlier = cache.states(prefixes=1)
    inputs = torch.cat([earlier, states[:, None]], 1)
    earlier.copy_(inputs[:, 1:])
    output = (inputs[:, ::dilation].float() * weight.T).sum(1)
    return (output if bias is None else output + bias).to(states.dtype)


def cached_scan(
    cache: DecodeCache,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    tree: Tensor,
) -> Tensor:
    """As `tree_scan`. Each row keeps its state, as [heads, key width, value width] in fp32."""
    inputs = query, key, value, log_decay, beta
    if cache.is_reading:
        whole: Any = [None if each is None else cache.with_prefix(each) for each in inputs]
        output, states = tree_scan_with_states(*whole, tree, cache.prompt_ends)  # type: ignore[call-arg]
        cache.keep_states(states.float())
        return output[cache.skipped :]
    state = cache.states(prefixes=sum(each is not None for each in inputs))
    group = value.shape[1] // key.shape[1]
    query, key = (each.float().repeat_interleave(group, 1)[:, :, None] for each in (query, key))
    with torch.autocast(value.device.type, enabled=False):
        state.mul_(log_decay.float().exp()[..., None, None])
        written = value.float()[:, :, None]
        if beta is not None:
            written = (written - key @ state) * beta[..., None, None]
        return (query @ state.addcmul_(key.mT, written))[:, :, 0].to(value.dtype)
