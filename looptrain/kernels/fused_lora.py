"""LoRA layers with hand-written backward passes: a single projection, and a whole gated MLP."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from looptrain.kernels.linear import compute_dtype, dequantized, is_four_bit, linear


def is_plain_lora(module: Any) -> bool:
    """Whether this is ordinary LoRA on a frozen linear or 4-bit layer, which the fused form can replace."""
    if not isinstance(module, LoraLayer) or module.lora_variant:
        return False
    base = module.base_layer
    if not (type(base) in (nn.Linear, Conv1D) or is_four_bit(base)):
        return False
    (name,) = module.active_adapters
    return module.lora_B[name].bias is None and not any(weight.requires_grad for weight in base.parameters())


def has_dropout(module: Any) -> bool:
    return any(isinstance(each, nn.Dropout) for each in module.lora_dropout.values())


def lora_forward(module: Any, inputs: Tensor) -> Tensor:
    """A LoRA layer's forward pass, without PEFT's casts to fp32 and its three copies of the output."""
    if module.disable_adapters:
        return module.base_layer(inputs)
    name = module.active_adapters[0]
    down, up, scale, base = (
        module.lora_A[name].weight,
        module.lora_B[name].weight,
        module.scaling[name],
        module.base_layer,
    )
    inputs = inputs.to(compute_dtype(inputs))
    dropped = module.lora_dropout[name](inputs)
    if torch.compiler.is_compiling():
        return base(inputs) + F.linear(F.linear(dropped, down) * scale, up)
    return _Lora.apply(inputs, None if dropped is inputs else dropped, down, up, scale, base)


def mlp_forward(module: Any, inputs: Tensor) -> Tensor:
    """A gated MLP with LoRA on all three layers. It saves only two wide tensors for backward."""
    layers = module.gate_proj, module.up_proj, module.down_proj
    if torch.compiler.is_compiling() or any(layer.disable_adapters for layer in layers):
        gate, up = (lora_forward(layer, inputs) for layer in layers[:2])
        return lora_forward(layers[2], F.silu(gate) * up)
    name = layers[0].active_adapters[0]
    weights = [each[name].weight for layer in layers for each in (layer.lora_A, layer.lora_B)]
    bases, scales = [layer.base_layer for layer in layers], [layer.scaling[name] for layer in layers]
    return _LoraMlp.apply(inputs.to(compute_dtype(inputs)), bases, scales, *weights)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, dropped: Tensor | None, down: Tensor, up: Tensor, scale: float, base: Any
    ) -> Tensor:
        down, up = down.to(inputs.dtype), up.to(inputs.dtype)
        adapter_rows = (inputs if dropped is None else dropped).flatten(0, -2)
        low_rank = linear(adapter_rows, down)
        ctx.save_for_backward(adapter_rows, low_rank, down, up)
        ctx.scale, ctx.base, ctx.has_dropout = scale, base, dropped is not None
        return _adapted(base, inputs, low_rank, up, scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        adapter_rows, low_rank, down, up = ctx.saved_tensors
        grad, shape = grads[0].flatten(0, -2).contiguous(), (*grads[0].shape[:-1], -1)
        grad_low_rank, grad_up = _through_up(grad, low_rank, up, ctx.scale)
        grad_inputs = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_rows = _through_base(grad, ctx.base)
            if ctx.has_dropout:
                grad_dropped = (grad_low_rank @ down).view(shape)
            else:
                grad_rows.addmm_(grad_low_rank, down)
            grad_inputs = grad_rows.view(shape)
        return grad_inputs, grad_dropped, grad_low_rank.T @ adapter_rows, grad_up, None, None


class _LoraMlp(torch.autograd.Function):
    """A and B are LoRA's matrices. The gate and up layers have one input, so their As are concatenated."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bases: list[Any], scales: list[float], *weights: Tensor) -> Tensor:
        gate_a, gate_b, up_a, up_b, down_a, down_b = (weight.to(inputs.dtype) for weight in weights)
        rows, both_a = inputs.flatten(0, -2), torch.cat([gate_a, up_a])
        gate_low, up_low = (
            each.contiguous() for each in linear(rows, both_a).split([len(gate_a), len(up_a)], 1)
        )
        gate = _adapted(bases[0], inputs, gate_low, gate_b, scales[0])
        up = _adapted(bases[1], inputs, up_low, up_b, scales[1])
        gated = F.silu(gate).mul_(up)
        down_low = linear(gated.flatten(0, -2), down_a)
        ctx.save_for_backward(
            rows, gate, up, gate_low, up_low, down_low, both_a, down_a, gate_b, up_b, down_b
        )
        ctx.bases, ctx.scales = bases, scales
        return _adapted(bases[2], gated, down_low, down_b, scales[2])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, gate, up, gate_low, up_low, down_low, both_a, down_a, gate_b, up_b, down_b = ctx.saved_tensors
        grad, gate, up = (each.flatten(0, -2).contiguous() for each in (grads[0], gate, up))
        grad_down_low, grad_down_b = _through_up(grad, down_low, down_b, ctx.scales[2])
        grad_gated = _through_base(grad, ctx.bases[2]).addmm_(grad_down_low, down_a)
        activated = F.silu(gate)
        grad_down_a = grad_down_low.T @ (activated * up)
        grad_up = activated.mul_(grad_gated)
        grad_gate = torch.ops.aten.silu_backward(grad_gated.mul_(up), gate)

        grad_gate_low, grad_gate_b = _through_up(grad_gate, gate_low, gate_b, ctx.scales[0])
        grad_up_low, grad_up_b = _through_up(grad_up, up_low, up_b, ctx.scales[1])
        grad_both_low = torch.cat([grad_gate_low, grad_up_low], 1)
        grad_gate_a, grad_up_a = (grad_both_low.T @ rows).split([gate_b.shape[1], up_b.shape[1]])
        grad_rows = _through_base(grad_gate, ctx.bases[0]).add_(_through_base(grad_up, ctx.bases[1]))
        grad_inputs = grad_rows.addmm_(grad_both_low, both_a).view(*grads[0].shape[:-1], -1)
        return (
            grad_inputs,
            None,
            None,
            grad_gate_a,
            grad_gate_b,
            grad_up_a,
            grad_up_b,
            grad_down_a,
            grad_down_b,
        )


def _adapted(base: Any, inputs: Tensor, low_rank: Tensor, up: Tensor, scale: float) -> Tensor:
    """The base layer's output, with the LoRA update added in place."""
    output: Tensor
    if type(base) is nn.Linear and base.weight.dtype == inputs.dtype:
        output = linear(inputs, base.weight, base.bias)
    else:
        output = base(inputs)
    output.view(-1, output.shape[-1]).addmm_(low_rank, up.T, alpha=scale)
    return output


def _through_up(grad: Tensor, low_rank: Tensor, up: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The gradients of `low_rank` and of `up`. The second is faster to compute transposed."""
    return linear(grad, up.T).mul_(scale), (low_rank.T @ grad).mul_(scale).T


def _through_base(grad: Tensor, base: Any) -> Tensor:
    """The gradient of a frozen layer's input. A 4-bit weight is unpacked each time, and never kept."""
    weight: Tensor = dequantized(base) if is_four_bit(base) else base.weight
    return linear(grad, (weight if isinstance(base, Conv1D) else weight.T).to(grad.dtype))
