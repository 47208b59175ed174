"""The rotary embedding in three kernels forward and three backward. Transformers' takes five and nine."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from looptrain.kernels.tree_scope import swapped

_NAME = "apply_rotary_pos_emb"


class FusedRotary:
    """Replaces `apply_rotary_pos_emb` in the model's module, if that function gives the same result."""

    def __init__(self, model: nn.Module) -> None:
        self.is_on = False
        sources = {
            sys.modules.get(kind.__module__) for each in model.modules() for kind in type(each).__mro__
        }
        own = {source: vars(source)[_NAME] for source in sources if source and _NAME in vars(source)}
        self.functions = {
            (source, _NAME): _replacement_for(each) for source, each in own.items() if _rotates_halves(each)
        }

    def following(self, tree: Tensor | None) -> AbstractContextManager[None]:
        return swapped(self.functions if self.is_on else {})


def _rotates_halves(function: Callable[..., Any]) -> bool:
    """Whether the function pairs the two halves of a head. Some models pair neighbouring values instead."""
    numbers = torch.arange(24.0, device="cpu").sin()
    states, cos, sin = numbers.view(1, 2, 3, 4), *numbers.cos().view(2, 1, 3, 4)
    with suppress(Exception):
        expected = _rotated(states, cos[:, None], sin[:, None])
        return all(torch.allclose(each, expected, atol=1e-5) for each in function(states, states, cos, sin))
    return False


@cache  # a new function object would make torch.compile recompile
def _replacement_for(own: Callable[..., Any]) -> Callable[..., Any]:
    def rotate(*args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or options or len(args) != 4:
            return own(*args, **options)
        query, key, cos, sin = args
        # The fused form needs both tensors and constant angles, and it rotates whole heads only.
        if key is None or cos.requires_grad or cos.shape[2:] != query.shape[3:]:
            return own(*args)
        apply = _Rotate.apply if torch.is_grad_enabled() else _rotated
        cos, sin = cos[:, None], sin[:, None]
        return apply(query, cos, sin), apply(key, cos, sin)

    return rotate


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool = False) -> Tensor:
    """States are [rows, heads, tokens, width], and keep their order in memory."""
    output, sign = states * cos, -1 if is_backward else 1
    (first, second), (out_first, out_second) = states.chunk(2, -1), output.chunk(2, -1)
    sines = sin.chunk(2, -1)
    if is_backward:  # each half's gradient comes through the other half's product
        sines = sines[1], sines[0]
    out_first.addcmul_(second, sines[0], value=-sign)
    out_second.addcmul_(first, sines[1], value=sign)
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grads[0], cos, sin, is_backward=True), None, None
