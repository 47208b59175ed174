"""Attention that follows a prefix tree, plugged into the model's own layers through AttentionInterface.

It is a custom operator that takes the tree as a tensor, so one compiled layer serves trees of every shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from looptrain.kernels.attention.block_kernels import KernelOptions
from looptrain.kernels.attention.blocks import BlockPlan, new_statistics
from looptrain.kernels.attention.decoding import attend_to_cache
from looptrain.kernels.attention.varlen import VarlenPlan
from looptrain.kernels.attention.varlen_kernels import MAX_FLASH_HEAD_WIDTH, VARLEN_KERNELS
from looptrain.kernels.decode_cache import DecodeCache
from looptrain.kernels.tree_scope import as_key, shape_of

NAME = "looptrain_tree"


class AttentionKind(NamedTuple):
    """The settings with which a layer calls attention. The probes test each kind that a model uses."""

    kernel: str  # one of VARLEN_KERNELS, or of block_kernels.KERNELS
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
        elif query.device.type == "cpu":
            # In bf16, PyTorch's fused CPU kernel is less than half as fast as matrix products.
            kernel = "fused_cpu" if width == value_width and query.dtype != torch.bfloat16 else "matmul"
        else:  # sinks need the log-sum-exp, which SDPA does not give
            kernel = "sdpa" if s_aux is None else "matmul"
        window, softcap = sliding_window or 0, softcap or 0.0
        if not torch.compiler.is_compiling():
            group, has_sinks = heads // key.shape[1], s_aux is not None
            self.kinds.add(AttentionKind(kernel, group, width, value_width, window, softcap, has_sinks))
        scale = width**-0.5 if scaling is None else scaling
        if self.cache and (continuation := self.cache.continuation):
            key, value = self.cache.add_keys_and_values(key, value, window)
            options = KernelOptions(scale, 0, softcap, 0, s_aux is not None)
            with torch.autocast(query.device.type, enabled=False):
                output, log_sum_exp = continuation.attend(query, key, value, kernel, window, options)
            return (output if s_aux is None else _with_sinks(output, log_sum_exp, s_aux)[0])[None], None
        if self.cache and not self.cache.is_prefill:
            cached = self.cache.add_key_and_value(key, value, window)
            return attend_to_cache(query, *cached, kernel, scale, softcap, s_aux)[None], None
        if self.cache:  # a prefix from an earlier prefill has its keys in the cache, and needs no queries
            key, value = self.cache.keep_keys_and_values(key, value, window)
            query = F.pad(query, (0, 0, 0, 0, self.cache.skipped, 0))
        seed = torch.randint(2**62, ()) if dropout else None
        output, _ = tree_attention(
            query, key, value, self.tree, seed, kernel, window, scale, dropout, softcap, s_aux
        )
        return (output[self.cache.skipped :] if self.cache else output)[None], None


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.config.looptrain_attention.attend(module, *args, **kwargs)


AttentionInterface.register(NAME, _attend)


def plan(tree: Tensor, kernel: str, window: int, like: Tensor) -> VarlenPlan | BlockPlan:
    """The kernel calls that attend along this tree, for tensors of `like`'s device and dtype."""
    return _cached_plan(as_key(tree), kernel, window, like.device, like.dtype)


@lru_cache(maxsize=2)  # a batch's layers share one tree, and need a plan with and without a window
def _cached_plan(
    tree: bytes, kernel: str, window: int, device: torch.device, dtype: torch.dtype
) -> VarlenPlan | BlockPlan:
    shape = shape_of(tree, bool(window))
    window = window if window <= shape.positions.max() else 0  # no row reaches it
    # The efficient kernel's backward pass misplaces a window where a chain has more keys than queries.
    if kernel == "efficient" and window and any(shape.positions[each.start] for each in shape.chains()):
        kernel = "matmul"
    if kernel in VARLEN_KERNELS and shape.ahead.any():  # their sequences are causal throughout
        kernel = "matmul"
    if kernel in VARLEN_KERNELS:
        return VarlenPlan(shape, window, device, kernel)
    return BlockPlan(shape, window, device, dtype, kernel)


# torch.compile's disk cache knows an operator only by its name. Raise the number if its outputs change.
@torch.library.custom_op("looptrain::tree_attention_2", mutates_args=())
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
) -> tuple[Tensor, Tensor]:
    """Attend on states of [tokens, heads, width]. Also returns what the kernel's backward pass needs."""
    settings = KernelOptions(scale, dropout, softcap, 0 if seed is None else int(seed), sinks is not None)
    with torch.autocast(query.device.type, enabled=False):
        output, log_sum_exp = plan(tree, kernel, window, query).forward(query, key, value, settings)
    return (output, log_sum_exp) if sinks is None else _with_sinks(output, log_sum_exp, sinks)


def _with_sinks(output: Tensor, log_sum_exp: Any, sinks: Tensor) -> tuple[Tensor, Tensor]:
    # An attention sink only enlarges the softmax's denominator. Backward rebuilds the probabilities from the
    # log-sum-exp, so with the enlarged one and the rescaled output, no kernel's backward pass has to change.
    with_sinks = torch.logaddexp(log_sum_exp, sinks.float()[:, None])
    return output.mul_((log_sum_exp - with_sinks).exp().T[..., None]), with_sinks


@torch.library.custom_op("looptrain::tree_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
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
    has_sinks: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    settings = KernelOptions(scale, dropout, softcap, 0 if seed is None else int(seed), has_sinks)
    with torch.autocast(query.device.type, enabled=False):
        saved = output, log_sum_exp, query, key, value
        return plan(tree, kernel, window, query).backward(grad.contiguous(), saved, settings)


@tree_attention.register_fake
def _output_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _, _, kernel, *_, softcap, sinks = others
    output = query.new_empty(*query.shape[:2], value.shape[2])
    return output, new_statistics(kernel, query, softcap, sinks is not None)


@_backward.register_fake
def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(states.new_empty(states.shape) for states in arguments[3:6])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5], inputs[-1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[5:-1]


def _differentiate(ctx: Any, grad: Tensor | None, _: Tensor) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 11
    *saved, sinks = ctx.saved_tensors
    grad_sinks = None
    if ctx.needs_input_grad[-1]:
        output, log_sum_exp = saved[:2]
        taken = (sinks.float()[:, None] - log_sum_exp).exp()  # the sink's probability
        grad_sinks = -(taken * (grad.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
    return *_backward(grad, *saved, *ctx.settings, sinks is not None), *[None] * 7, grad_sinks


tree_attention.register_autograd(_differentiate, setup_context=_save)
