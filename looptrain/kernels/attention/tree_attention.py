"""Attention that follows a prefix tree, plugged into the model's own layers through AttentionInterface.

It is a custom operator that takes the tree as a tensor, so one compiled layer serves trees of every shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from looptrain.kernels.attention.blocks import KernelOptions, Qkv, blocks_for, space_for_probabilities
from looptrain.kernels.attention.decoding import attend_to_cache
from looptrain.kernels.attention.varlen import MAX_FLASH_HEAD_WIDTH, VARLEN_KERNELS, varlen_calls
from looptrain.kernels.decode_cache import DecodeCache
from looptrain.kernels.linear import concatenated
from looptrain.kernels.tree_scope import as_key, chains_with_queries, shape_of

NAME = "looptrain_tree"


class AttentionKind(NamedTuple):
    """The settings with which a layer calls attention. The probes test each kind that a model uses."""

    kernel: str  # one of VARLEN_KERNELS, or "fused_cpu", "sdpa" or "matmul" for blocks.py
    group: int  # query heads for each key head
    width: int
    value_width: int
    window: int  # the sliding window, which counts the query itself; 0 for none
    softcap: float
    has_sinks: bool = False


class TreeAttention:
    """One model's attention function. It replaces the model's own inside `following`."""

    def __init__(self, config: Any) -> None:
        self._config = config.get_text_config()
        self._own_attention = self._config._attn_implementation
        self.use_flash = self.use_efficient = False
        self.kinds: set[AttentionKind] = set()  # those that the layers have used so far
        self.tree: Tensor | None = None
        self.cache: DecodeCache | None = None  # set while answers are generated

    @contextmanager
    def following(self, tree: Tensor | None) -> Iterator[None]:
        """Attend along this tree inside the block. With None, use the model's own attention."""
        outer = self.tree
        self._switch_to(tree)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, tree: Tensor | None) -> None:
        # Some models drop extra keywords on the way to their layers, but every layer has the config.
        self.tree = tree
        if tree is None:
            self._config._attn_implementation = self._own_attention
            vars(self._config).pop("looptrain_attention", None)  # or it would be saved with the config
        else:
            self._config._attn_implementation, self._config.looptrain_attention = NAME, self

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **extras: Any,
    ) -> tuple[Tensor, None]:
        """Transformers' attention interface: from [1, heads, tokens, width] to [1, tokens, heads, width].

        `s_aux` is each head's sink: a logit that takes part in the softmax, and has no value.
        """
        unknown = [
            name for name, extra in extras.items() if isinstance(extra, Tensor) and name != "position_ids"
        ]
        if unknown or attention_mask is not None:
            raise NotImplementedError(f"the model's attention takes {unknown or 'a mask of its own'}")
        # Under autocast, the rotary embedding can leave queries and keys in fp32.
        query, key, value = (
            states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value)
        )
        heads, width, value_width = query.shape[1], query.shape[2], value.shape[2]
        if dropout or softcap:
            kernel = "matmul"
        elif self.use_flash and width == value_width <= MAX_FLASH_HEAD_WIDTH and width % 8 == 0:
            kernel = "flash"
        elif (self.use_flash or self.use_efficient) and query.is_cuda and width % 8 == value_width % 8 == 0:
            kernel = "efficient"
        elif query.is_cpu and width == value_width and query.dtype != torch.bfloat16:
            kernel = "fused_cpu"  # in bf16, it is less than half as fast as matrix products
        else:  # sinks need the log-sum-exp, which SDPA does not give
            kernel = "matmul" if query.is_cpu or s_aux is not None else "sdpa"
        window, softcap = sliding_window or 0, softcap or 0.0
        if not torch.compiler.is_compiling():
            group, has_sinks = heads // key.shape[1], s_aux is not None
            self.kinds.add(AttentionKind(kernel, group, width, value_width, window, softcap, has_sinks))
        scale = width**-0.5 if scaling is None else scaling
        tree, seed = self.tree, torch.randint(2**62, ()) if dropout else None
        if self.cache and self.cache.is_prefill:
            key, value = self.cache.keep_keys_and_values(key, value, window)
        elif self.cache and self.cache.continuation:
            key, value, tree = self.cache.add_keys_and_values(key, value, window)
        elif self.cache:
            cached = self.cache.add_key_and_value(key, value, window)
            return attend_to_cache(query, *cached, kernel, scale, softcap, s_aux)[None], None
        output = tree_attention(query, key, value, tree, seed, kernel, window, scale, dropout, softcap, s_aux)
        return output[0][None], None


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.config.looptrain_attention.attend(module, *args, **kwargs)


AttentionInterface.register(NAME, _attend)


@lru_cache(maxsize=2)  # a batch's layers share one tree, and need a plan with and without a window
def plan(tree: bytes, kernel: str, window: int, device: torch.device) -> list[Any]:
    """The kernel calls that attend along this tree. Each takes the next few queries, and gathers its keys."""
    shape = shape_of(tree, bool(window))
    window = window if window <= shape.positions.max() else 0  # no row reaches it
    # The efficient kernel's backward pass misplaces a window where a chain has more keys than queries.
    if kernel == "efficient" and window and any(shape.positions[each.start] for each in shape.chains()):
        kernel = "matmul"
    if kernel in VARLEN_KERNELS and shape.ahead.any():  # their sequences are causal throughout
        kernel = "matmul"
    if kernel in VARLEN_KERNELS:
        return varlen_calls(shape, chains_with_queries(tree), window, device, kernel)
    return blocks_for(shape, chains_with_queries(tree), window, device, kernel)


def _inputs(call: Any, query: Tensor, key: Tensor, value: Tensor) -> Qkv:
    if isinstance(call.keys, slice):
        return [each.contiguous() for each in (query, key[call.keys], value[call.keys])]
    return query.contiguous(), key.index_select(0, call.keys), value.index_select(0, call.keys)


# torch.compile's disk cache knows an operator only by its name. Raise the number if its outputs change.
@torch.library.custom_op("looptrain::tree_attention_3", mutates_args=())
def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Tensor,
    seed: Tensor | None,
    kernel: str,
    window: int,
    scale: float,
    dropout: float,
    softcap: float,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend on states of [tokens, heads, width]. Also returns two tensors for the backward pass."""
    kept = space_for_probabilities(query, softcap, sinks is not None)
    number = 0 if seed is None else int(seed)
    options = KernelOptions(scale, dropout, softcap, number, sinks is not None, kept)
    calls = plan(as_key(tree), kernel, window, query.device)
    with torch.autocast(query.device.type, enabled=False):
        parts = zip(calls, query.split([call.queries for call in calls]), strict=True)
        results = [call.forward(_inputs(call, own, key, value), options) for call, own in parts]
    outputs, sums = zip(*results, strict=True)
    output, log_sum_exp = concatenated(outputs).contiguous(), concatenated(sums, 1)
    if sinks is None:
        return output, log_sum_exp, kept
    # An attention sink only enlarges the softmax's denominator. Backward rebuilds the probabilities from the
    # log-sum-exp, so with the enlarged one and the rescaled output, no kernel's backward pass has to change.
    with_sinks = torch.logaddexp(log_sum_exp, sinks.float()[:, None])
    return output.mul_((log_sum_exp - with_sinks).exp().T[..., None]), with_sinks, kept


@torch.library.custom_op("looptrain::tree_attention_backward_3", mutates_args=())
def _backward(
    grad: Tensor,
    saved: list[Tensor | None],
    kernel: str,
    window: int,
    scale: float,
    dropout: float,
    cap: float,
) -> list[Tensor]:
    query, key, value, tree, seed, sinks, output, log_sum_exp, kept = cast(list[Any], saved)
    options = KernelOptions(scale, dropout, cap, 0 if seed is None else int(seed), sinks is not None, kept)
    calls = plan(as_key(tree), kernel, window, query.device)

    def gradients(call: Any, start: int) -> Any:
        own = slice(start, start + call.queries)
        inputs = _inputs(call, query[own], key, value)
        with torch.autocast(query.device.type, enabled=False):
            return call.backward(grad[own], output[own], log_sum_exp[:, own], inputs, options)

    if len(calls) == 1 and isinstance(calls[0].keys, slice):
        return list(gradients(calls[0], 0))
    # A shared key gets a gradient from every chain below it, and 16 bits would round the small ones away.
    totals = [states.new_zeros(states.shape, dtype=torch.float32) for states in (key, value)]
    grad_queries, start = [], 0
    for call in calls:
        grad_query, *parts = gradients(call, start)
        grad_queries.append(grad_query)
        start += call.queries
        for total, part in zip(totals, parts, strict=True):
            if isinstance(call.keys, slice):
                total[call.keys].add_(part)
            else:
                total.index_add_(0, call.keys, part.contiguous().float())  # strided is slower on a CPU
    return [each.to(query.dtype) for each in (concatenated(grad_queries).contiguous(), *totals)]


@tree_attention.register_fake
def _output_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (tokens, heads, _), (softcap, sinks) = query.shape, others[-2:]
    kept = space_for_probabilities(query, softcap, sinks is not None)
    log_sum_exp = query.new_empty(heads, tokens, dtype=torch.float32)
    return query.new_empty(tokens, heads, value.shape[2]), log_sum_exp, kept


@_backward.register_fake
def _gradient_shapes(grad: Tensor, saved: list[Tensor], *_: Any) -> list[Tensor]:
    return [states.new_empty(states.shape) for states in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], inputs[-1], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[5:-1]


def _differentiate(ctx: Any, grad: Tensor | None, *_: Tensor) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 11
    saved, grad_sinks = list(ctx.saved_tensors), None
    if ctx.needs_input_grad[-1]:
        sinks, output, log_sum_exp = saved[5:8]
        taken = (sinks.float()[:, None] - log_sum_exp).exp()  # the sink's probability
        grad_sinks = -(taken * (grad.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
    return *_backward(grad.contiguous(), saved, *ctx.settings), *[None] * 7, grad_sinks


tree_attention.register_autograd(_differentiate, setup_context=_save)
