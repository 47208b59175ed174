"""A causal convolution in which each node reads its ancestors, and not the nodes that precede it."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looptrain.kernels.decode_cache import DecodeCache
from looptrain.kernels.linear import compute_dtype
from looptrain.kernels.recurrence.chunks import Rearrangement
from looptrain.kernels.tree_scope import as_key, on_device, shape_of


def tree_convolution(
    states: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, tree: Tensor
) -> Tensor:
    """Convolve [tokens, channels] by a weight of [channels, taps], each channel by itself.

    Each chain gets copies of its last ancestors in front of it. An ordinary convolution is then right.
    """
    reach = (weight.shape[1] - 1) * dilation
    sources, blanks, to_nodes = _plan(as_key(tree), reach, states.device)
    spread = states.index_select(0, sources).index_fill_(0, blanks, 0)
    if states.is_cuda:
        return to_nodes(_ShiftedProducts.apply(spread.to(compute_dtype(spread)), weight, bias, dilation))
    # Treat the states as a channels-last image that is one pixel high, which is how they lie in memory.
    image, kernel = spread[None, None].permute(0, 3, 1, 2), weight[:, None, None]
    output = F.conv2d(image, kernel, bias, dilation=(1, dilation), groups=len(weight))
    return to_nodes(output.permute(0, 2, 3, 1).flatten(0, 2))


def cached_convolution(
    cache: DecodeCache, states: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, tree: Tensor
) -> Tensor:
    """`tree_convolution` during generation. Each row caches the last inputs, which its next tokens need."""
    if cache.is_prefill:
        states, nodes = cache.with_prefix(states), cache.last_nodes((weight.shape[1] - 1) * dilation)
        cache.keep_states(states[nodes].masked_fill_(nodes[..., None] < 0, 0))
        return tree_convolution(states, weight, bias, dilation, tree)[cache.skipped :]
    earlier = cache.states(prefixes=1)
    if cache.continuation:
        reach = earlier.shape[1]
        chains = cache.continuation.chains(reach)
        states = chains.joined(earlier.flatten(0, 1), states)
        earlier.copy_(states[on_device(chains.ends[:, None] + np.arange(1 - reach, 1), states.device)])
        return tree_convolution(states, weight, bias, dilation, chains.tree)[chains.new]
    inputs = torch.cat([earlier, states[:, None]], 1)
    earlier.copy_(inputs[:, 1:])
    output = (inputs[:, ::dilation].float() * weight.T).sum(1)
    return (output if bias is None else output + bias).to(states.dtype)


class _ShiftedProducts(torch.autograd.Function):
    """The convolution as one product for each tap, summed in fp32. cuDNN would plan anew for each length."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
        taps = weight.T.to(torch.promote_types(inputs.dtype, torch.float32)).contiguous()
        length = len(inputs) - (len(taps) - 1) * dilation
        ctx.windows = [slice(at * dilation, at * dilation + length) for at in range(len(taps))]
        ctx.save_for_backward(inputs, taps)
        total = inputs[ctx.windows[0]] * taps[0]
        for window, tap in zip(ctx.windows[1:], taps[1:], strict=True):
            total.addcmul_(inputs[window], tap)
        return (total if bias is None else total.add_(bias)).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, taps = ctx.saved_tensors
        grad, grad_inputs = grads[0].to(taps.dtype), torch.zeros_like(inputs, dtype=taps.dtype)
        for window, tap in zip(ctx.windows, taps, strict=True):
            grad_inputs[window].addcmul_(grad, tap)
        _, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_weight = (
            torch.stack([(grad * inputs[at]).sum(0) for at in ctx.windows], 1) if needs_weight else None
        )
        return grad_inputs, grad_weight, grad.sum(0) if needs_bias else None, None


@lru_cache(maxsize=2)
def _plan(tree: bytes, reach: int, device: torch.device) -> tuple[Tensor, Tensor, Rearrangement]:
    """Each input row's node, the input rows before a root (which are zero), and each node's output row."""
    shape = shape_of(tree)
    parents = np.r_[shape.parents(), -1]  # so that the parent of -1 is -1
    sources, outputs = [], []
    for number, chain in enumerate(shape.chains()):
        ancestors = [chain.start]
        for _ in range(reach):
            ancestors.append(parents[ancestors[-1]])
        nodes = np.arange(chain.start, chain.stop)
        sources += [np.array(ancestors[:0:-1], np.int64), nodes]
        outputs.append(nodes + number * reach)
    rows = np.concatenate(sources)
    copied, blanks = (on_device(each, device) for each in (rows.clip(0), np.flatnonzero(rows < 0)))
    return copied, blanks, Rearrangement.of(np.concatenate(outputs), len(rows) - reach, device)
