"""Fused forms of common layers. Each gives the same result with fewer copies and saved tensors.

Under `torch.compile` they use plain operations. The compiler fuses those itself, and torch 2.11 loses the
gradient of a compiled autograd function that works in place.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from looptrain.kernels.fused_experts import experts_forward, is_fusable_experts
from looptrain.kernels.fused_lora import (
    ACTIVATIONS,
    GELU,
    Activation,
    can_join,
    computed_together,
    is_plain_lora,
    lora_forward,
    mlp_forward,
)
from looptrain.kernels.tree_scope import swapped

FUSED_EXPERTS = "fused experts"
_ROTARY = "apply_rotary_pos_emb"


class Fusion(NamedTuple):
    applies: Callable[[Any], bool]
    forward: Callable[..., Tensor]


def possible_fusions(model: nn.Module) -> list[str]:
    return [name for name, fusion in FUSIONS.items() if any(map(fusion.applies, model.modules()))]


def use_fusions(model: nn.Module, names: Sequence[str]) -> None:
    """Turn these fusions on, and the others off. If two apply to a module, the later in FUSIONS wins."""
    for module in model.modules():
        forwards = [each.forward for name, each in FUSIONS.items() if name in names and each.applies(module)]
        own = _own_class(module)
        if forwards or own is not type(module):
            module.__class__ = _with_forward(own, forwards[-1]) if forwards else own


@cache
def _with_forward(own: type, forward: Callable[..., Tensor]) -> type:
    """A subclass with this `forward`. Setting it on each module would make the compiler recompile each."""
    return type(own.__name__, (own,), {"forward": forward, "_unfused_class": own})


def _own_class(module: nn.Module) -> Any:
    return getattr(type(module), "_unfused_class", type(module))


def joined_layers(model: nn.Module) -> list[tuple[Any, ...]]:
    """The LoRA layers that currently run fused, grouped by the input that they share."""
    groups: list[tuple[Any, ...]] = []
    for module in model.modules():
        if type(module).forward is _attention_forward:
            groups.append(_projections(module))
        elif type(module).forward is mlp_forward:
            groups += [(module.gate_proj, module.up_proj), (module.down_proj,)]
    joined = {layer for group in groups for layer in group}
    fused = (each for each in model.modules() if type(each).forward is lora_forward)
    return groups + [(layer,) for layer in fused if layer not in joined]


def _is_norm(offset: int, module: Any) -> bool:
    """Whether this is an RMSNorm that adds `offset` to its weight: 1 in Gemma and Qwen3.5, and mostly 0."""
    own_class, weight = _own_class(module), getattr(module, "weight", None)
    if not (own_class.__name__.endswith("RMSNorm") and weight is not None and weight.ndim == 1):
        return False
    # Run the module's own forward pass to tell. The values grow along the row, to reveal a grouped norm.
    trial, inputs = copy.copy(module), torch.linspace(0.1, 2, len(weight), device="cpu")[None]
    trial._parameters = {"weight": inputs[0].flip(0)}
    with suppress(Exception):
        normalized = F.rms_norm(inputs, weight.shape, eps=_epsilon(module))
        return torch.allclose(
            own_class.forward(trial, inputs), normalized * (offset + trial.weight), rtol=1e-4
        )
    return False


def _norm_forward(module: Any, inputs: Tensor, offset: int = 0) -> Tensor:
    """RMSNorm in few kernels. For backward it saves one tensor in the input's dtype, and no fp32 copy."""
    if torch.compiler.is_compiling():
        return _own_class(module).forward(module, inputs)
    weight = module.weight
    if inputs.is_cuda:
        # One kernel each way, provided that the dtypes agree. Autocast would make both fp32.
        takes_weight = not offset and weight.dtype == inputs.dtype
        with torch.autocast("cuda", enabled=False):
            normalized = F.rms_norm(inputs, weight.shape, weight if takes_weight else None, _epsilon(module))
        if takes_weight:
            return normalized
    else:
        # A root mean square of 1 is a length of sqrt(width).
        width = inputs.shape[-1]
        normalized = Normalize.apply(inputs, width**0.5, width * _epsilon(module))
    # In 16 bits, `1 + weight` would round most of a small weight away.
    return torch.addcmul(normalized, normalized, weight.to(inputs.dtype)) if offset else weight * normalized


def _offset_norm_forward(module: Any, inputs: Tensor) -> Tensor:
    return _norm_forward(module, inputs, offset=1)


def _epsilon(module: Any) -> float:
    epsilon: float = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return epsilon


class Normalize(torch.autograd.Function):
    """Scale each vector to the given length. For backward it keeps the result, and no fp32 copies."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, length: float, epsilon: float) -> Tensor:
        exact = vectors.to(torch.float32, copy=True)
        factor = exact.norm(dim=-1, keepdim=True).square_().add_(epsilon).rsqrt_().mul_(length)
        output = exact.mul_(factor).to(vectors.dtype)
        ctx.save_for_backward(output, factor)
        ctx.length = length
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        output, factor = ctx.saved_tensors
        exact, grad = output.float(), grads[0].to(torch.float32, copy=True)
        along = (grad * exact).sum(-1, keepdim=True)
        return grad.addcmul_(exact, along, value=-(ctx.length**-2)).mul_(factor).to(output.dtype), None, None


def _projections(attention: Any) -> tuple[Any, ...]:
    """The query, key and value projections that have an adapter."""
    layers = (attention._modules.get(name) for name in ("q_proj", "k_proj", "v_proj"))
    return tuple(layer for layer in layers if isinstance(layer, LoraLayer))


def _is_adapted_attention(module: Any) -> bool:
    layers = _projections(module)
    borrows_keys = getattr(module, "is_kv_shared_layer", False)
    return len(layers) > 1 and can_join(layers) and not borrows_keys


def _attention_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's own attention layer, with its queries, keys and values computed together beforehand."""
    if torch.compiler.is_compiling() or (layers := _projections(module))[0].disable_adapters:
        return _own_class(module).forward(module, *args, **kwargs)
    with computed_together(layers, args[0] if args else kwargs["hidden_states"]):
        return _own_class(module).forward(module, *args, **kwargs)


def _is_gated_mlp(module: Any) -> bool:
    # Only a `forward` that uses just these names qualifies. Any other might clamp, which a probe could miss.
    parts = set(getattr(getattr(_own_class(module).forward, "__code__", None), "co_names", ()))
    is_usual = parts == {"gate_proj", "up_proj", "down_proj", "act_fn"}
    return is_usual and type(module.act_fn).__name__ in ACTIVATIONS


def _is_adapted_mlp(module: Any) -> bool:
    return (
        _is_gated_mlp(module)
        and can_join([module.gate_proj, module.up_proj])
        and can_join([module.down_proj])
    )


def _gate_forward(module: Any, inputs: Tensor) -> Tensor:
    """A gated MLP that computes its activation again in backward, and so saves one wide tensor less."""
    if torch.compiler.is_compiling():
        return _own_class(module).forward(module, inputs)
    gated = _Gate.apply(
        module.gate_proj(inputs), module.up_proj(inputs), ACTIVATIONS[type(module.act_fn).__name__]
    )
    output: Tensor = module.down_proj(gated)
    return output


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return activation.forward(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return ctx.activation.backward(grads[0] * up, gate), ctx.activation.forward(gate).mul_(grads[0]), None


def _gelu_forward(module: Any, inputs: Tensor) -> Tensor:
    """GELU's tanh form as one kernel. GPT-2 and Phi write it as eight operations."""
    return GELU.forward(inputs)


class FusedRotary:
    """The rotary embedding in three kernels each way, where Transformers' takes five and nine.

    It replaces the function in the model's module, if that gives the same result.
    """

    def __init__(self, model: nn.Module) -> None:
        self.is_on = False
        sources = {
            sys.modules.get(kind.__module__) for each in model.modules() for kind in type(each).__mro__
        }
        own = {source: vars(source)[_ROTARY] for source in sources if source and _ROTARY in vars(source)}
        self.functions = {
            (source, _ROTARY): _replacement_for(each) for source, each in own.items() if _rotates_halves(each)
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


FUSIONS = {
    "fused LoRA": Fusion(is_plain_lora, lora_forward),
    "joined projections": Fusion(_is_adapted_attention, _attention_forward),
    "fused norm": Fusion(partial(_is_norm, 0), _norm_forward),
    "fused offset norm": Fusion(partial(_is_norm, 1), _offset_norm_forward),
    "fused gate": Fusion(_is_gated_mlp, _gate_forward),
    "fused MLP": Fusion(_is_adapted_mlp, mlp_forward),
    FUSED_EXPERTS: Fusion(is_fusable_experts, experts_forward),
    "fused GELU": Fusion(lambda module: type(module).__name__ == "NewGELUActivation", _gelu_forward),
}
