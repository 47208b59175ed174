"""Fused forms of common layers. Each gives the same result with fewer copies and saved tensors.

Under `torch.compile` they use plain operations. The compiler fuses those itself, and torch 2.11 loses the
gradient of a compiled autograd function that works in place.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looptrain.kernels.fused_experts import experts_forward, is_fusable_experts
from looptrain.kernels.fused_lora import has_dropout, is_plain_lora, lora_forward, mlp_forward

FUSED_EXPERTS = "fused experts"


class Fusion(NamedTuple):
    applies: Callable[[Any], bool]
    forward: Callable[..., Tensor]


def possible_fusions(model: nn.Module) -> list[str]:
    return [name for name, fusion in FUSIONS.items() if any(map(fusion.applies, model.modules()))]


def use_fusions(model: nn.Module, names: Sequence[str]) -> None:
    """Turn these on, and the others off. Where two apply to a module, the later in FUSIONS wins."""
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


def _is_usual_norm(module: Any) -> bool:
    named = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
    return named and getattr(module, "weight", None) is not None and module.weight.ndim == 1


def _norm_forward(module: Any, inputs: Tensor) -> Tensor:
    """RMSNorm that saves its input for backward in the input's dtype, and not as an fp32 copy."""
    if torch.compiler.is_compiling():
        return _own_class(module).forward(module, inputs)
    output: Tensor = module.weight * _Normalize.apply(inputs, module.variance_epsilon)
    return output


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


def _is_gated_mlp(module: Any) -> bool:
    # Only a `forward` that uses just these names qualifies. Another may clamp, which a probe could miss.
    parts = set(getattr(getattr(_own_class(module).forward, "__code__", None), "co_names", ()))
    return parts == {"gate_proj", "up_proj", "down_proj", "act_fn"} and "SiLU" in type(module.act_fn).__name__


def _is_adapted_mlp(module: Any) -> bool:
    layers = (module.gate_proj, module.up_proj, module.down_proj) if _is_gated_mlp(module) else ()
    return bool(layers) and all(is_plain_lora(layer) and not has_dropout(layer) for layer in layers)


def _gate_forward(module: Any, inputs: Tensor) -> Tensor:
    """A gated MLP that computes its activation again in backward, and so saves one wide tensor less."""
    if torch.compiler.is_compiling():
        return _own_class(module).forward(module, inputs)
    output: Tensor = module.down_proj(_Gate.apply(module.gate_proj(inputs), module.up_proj(inputs)))
    return output


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grads[0] * up, gate), F.silu(gate).mul_(grads[0])


def _gelu_forward(module: Any, inputs: Tensor) -> Tensor:
    """GELU's tanh form as one kernel. GPT-2 and Phi write it as eight operations."""
    return F.gelu(inputs, approximate="tanh")


FUSIONS = {
    "fused LoRA": Fusion(is_plain_lora, lora_forward),
    "fused norm": Fusion(_is_usual_norm, _norm_forward),
    "fused gate": Fusion(_is_gated_mlp, _gate_forward),
    "fused MLP": Fusion(_is_adapted_mlp, mlp_forward),
    FUSED_EXPERTS: Fusion(is_fusable_experts, experts_forward),
    "fused GELU": Fusion(lambda module: type(module).__name__ == "NewGELUActivation", _gelu_forward),
}
