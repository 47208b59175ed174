"""LoRA with hand-written backward passes: for projections that share an input, and for a whole gated MLP."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from looptrain.kernels.linear import (
    compute_dtype,
    concatenated,
    dequantized,
    input_gradient,
    is_four_bit,
    linear,
    scaled_linear,
    weight_gradient,
)


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # takes the output's gradient, and the input


_SILU = Activation(F.silu, torch.ops.aten.silu_backward)
GELU = Activation(
    partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")
)
ACTIVATIONS = {"SiLU": _SILU, "SiLUActivation": _SILU, "GELUTanh": GELU}  # by the name of the module's class
# The attribute of a layer that holds its input, and its output from `computed_together`.
_COMPUTED = "_looptrain_computed"
_active_copies: ContextVar["AdapterCopies | None"] = ContextVar("adapter_copies", default=None)


class AdapterCopies:
    """Copies of LoRA's fp32 matrices in the compute dtype, all refreshed by one kernel before each pass.

    The copies stay at their addresses, so a CUDA graph that reads them sees every update.
    """

    def __init__(self) -> None:
        self.kept: dict[tuple[Any, ...], _Joined] = {}
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []

    def keep(self, groups: Sequence[tuple[Any, ...]], dtype: torch.dtype) -> None:
        """From now on, keep copies for these groups of layers only."""
        self.kept, self._targets, self._sources = {}, [], []
        for layers in groups:
            self.kept[layers] = joined = _Joined.cast(layers, dtype, copy=True)
            self._targets += [*joined.by_layer(joined.down, 0), *joined.ups]
            self._sources += _trained_weights(layers)

    @torch.no_grad()
    def refresh(self) -> None:
        if self._targets:
            torch._foreach_copy_(self._targets, self._sources)

    @contextmanager
    def following(self, tree: Tensor | None) -> Iterator[None]:
        """Use the copies inside the block only, since they may be stale when other code calls the model."""
        token = _active_copies.set(self)
        try:
            yield
        finally:
            _active_copies.reset(token)


def _trained_weights(layers: Sequence[Any]) -> list[Tensor]:
    """Every layer's A, and then every layer's B."""
    name = layers[0].active_adapters[0]
    return [each.lora_A[name].weight for each in layers] + [each.lora_B[name].weight for each in layers]


def is_plain_lora(module: Any) -> bool:
    """Whether this is ordinary LoRA on a frozen linear or 4-bit layer, which the fused form can replace."""
    if not isinstance(module, LoraLayer) or module.lora_variant:
        return False
    base = module.base_layer
    if not (type(base) in (nn.Linear, Conv1D) or is_four_bit(base)):
        return False
    (name,) = module.active_adapters
    return module.lora_B[name].bias is None and not any(weight.requires_grad for weight in base.parameters())


def can_join(layers: Sequence[Any]) -> bool:
    """Whether these layers can share their products. With dropout, each would see another input."""
    if not all(map(is_plain_lora, layers)):
        return False
    has_dropout = any(
        isinstance(each, nn.Dropout) for layer in layers for each in layer.lora_dropout.values()
    )
    return not has_dropout and len(set(map(_scale, layers))) == 1


def lora_forward(module: Any, inputs: Tensor) -> Tensor:
    """A LoRA layer's forward pass, without PEFT's casts to fp32 and its three copies of the output."""
    if module.disable_adapters:
        return module.base_layer(inputs)
    is_compiling, name = torch.compiler.is_compiling(), module.active_adapters[0]
    if not is_compiling and (computed := vars(module).pop(_COMPUTED, None)) and computed[0] is inputs:
        return computed[1]
    inputs = inputs.to(compute_dtype(inputs))
    dropped = module.lora_dropout[name](inputs)
    if is_compiling:
        down, up = module.lora_A[name].weight, module.lora_B[name].weight
        return module.base_layer(inputs) + F.linear(F.linear(dropped, down) * module.scaling[name], up)
    return _project([module], inputs, None if dropped is inputs else dropped)[0]


@contextmanager
def computed_together(layers: Sequence[Any], inputs: Tensor) -> Iterator[None]:
    """Run these layers together now. Inside the block, each returns its output when called with `inputs`."""
    outputs = _project(layers, inputs.to(compute_dtype(inputs)), None)
    for layer, output in zip(layers, outputs, strict=True):
        vars(layer)[_COMPUTED] = inputs, output
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop(_COMPUTED, None)


def mlp_forward(module: Any, inputs: Tensor) -> Tensor:
    """A gated MLP with LoRA on all three layers. It saves only two wide tensors for backward."""
    layers = module.gate_proj, module.up_proj, module.down_proj
    if torch.compiler.is_compiling() or any(layer.disable_adapters for layer in layers):
        gate, up = (lora_forward(layer, inputs) for layer in layers[:2])
        return lora_forward(layers[2], module.act_fn(gate) * up)
    inputs = inputs.to(compute_dtype(inputs))
    first, second = _Joined.of(layers[:2], inputs.dtype), _Joined.of(layers[2:], inputs.dtype)
    activation = ACTIVATIONS[type(module.act_fn).__name__]
    if not torch.is_grad_enabled():
        (gate, up), _ = first.forward(inputs, inputs)
        gated = activation.forward(gate).mul_(up)
        return second.forward(gated, gated)[0][0]
    weights = *_trained_weights(layers[:2]), *_trained_weights(layers[2:])
    return _LoraMlp.apply(inputs, first, second, activation, *weights)


def _project(layers: Sequence[Any], inputs: Tensor, dropped: Tensor | None) -> Sequence[Tensor]:
    joined = _Joined.of(layers, inputs.dtype)
    if not torch.is_grad_enabled():
        return joined.forward(inputs, inputs if dropped is None else dropped)[0]
    outputs: Sequence[Tensor] = _Lora.apply(inputs, dropped, joined, *_trained_weights(layers))
    return outputs


def _scale(layer: Any) -> float:
    return float(layer.scaling[layer.active_adapters[0]])


class _Joined(NamedTuple):
    """LoRA layers with one input. Each is `base(x) + low_rank @ B.T`, with `low_rank = scale * x @ A.T`."""

    bases: list[Any]
    down: Tensor  # the As, stacked so that one product serves them all
    ups: Sequence[Tensor]  # the Bs
    scale: float

    @classmethod
    def of(cls, layers: Sequence[Any], dtype: torch.dtype) -> "_Joined":
        """With the active copies of the layers' matrices, or with new ones if there are none."""
        copies = _active_copies.get()
        if copies and (kept := copies.kept.get(tuple(layers))) and kept.down.dtype == dtype:
            return kept
        return cls.cast(layers, dtype)

    @classmethod
    def cast(cls, layers: Sequence[Any], dtype: torch.dtype, copy: bool = False) -> "_Joined":
        weights = [weight.detach().to(dtype, copy=copy) for weight in _trained_weights(layers)]
        downs, ups = weights[: len(layers)], weights[len(layers) :]
        return cls([each.base_layer for each in layers], concatenated(downs), ups, _scale(layers[0]))

    def forward(self, inputs: Tensor, adapter_inputs: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each layer's output, and their low-rank states side by side."""
        low_rank = scaled_linear(adapter_inputs.flatten(0, -2), self.down, self.scale)
        outputs = [_base_output(base, inputs) for base in self.bases]
        for output, own, up in zip(outputs, self.by_layer(low_rank, 1), self.ups, strict=True):
            output.view(-1, output.shape[-1]).addmm_(own, up.T)
        return outputs, low_rank

    def adapter_gradients(
        self, grads: Sequence[Tensor], adapter_rows: Tensor, low_rank: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, list[Tensor]]:
        """The gradient of `x @ A.T`, and those of the trained weights in their own dtype."""
        parts = [scaled_linear(grad, up.T, self.scale) for grad, up in zip(grads, self.ups, strict=True)]
        grad_low_rank = concatenated(parts, 1)
        grad_downs = self.by_layer(weight_gradient(grad_low_rank, adapter_rows, dtype), 0)
        pairs = zip(grads, self.by_layer(low_rank, 1), strict=True)
        return grad_low_rank, [*grad_downs, *(weight_gradient(grad, own, dtype) for grad, own in pairs)]

    def input_gradient(self, grads: Sequence[Tensor], grad_low_rank: Tensor | None) -> Tensor:
        """Through the frozen layers, and the adapters if given. An unpacked 4-bit weight is not kept."""
        total = None
        for grad, base in zip(grads, self.bases, strict=True):
            weight = dequantized(base) if is_four_bit(base) else base.weight
            weight = weight.T if isinstance(base, Conv1D) else weight
            total = input_gradient(grad, weight.to(grad.dtype), total)
        assert total is not None
        return total if grad_low_rank is None else total.addmm_(grad_low_rank, self.down)

    def by_layer(self, tensor: Tensor, dim: int) -> Sequence[Tensor]:
        """Split a tensor along the dimension that has the layers' ranks."""
        ranks = [up.shape[1] for up in self.ups]
        return [tensor] if len(ranks) == 1 else tensor.split_with_sizes(ranks, dim)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, dropped: Tensor | None, joined: _Joined, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        adapter_inputs = inputs if dropped is None else dropped
        outputs, low_rank = joined.forward(inputs, adapter_inputs)
        ctx.save_for_backward(adapter_inputs, low_rank)
        ctx.joined, ctx.has_dropout, ctx.dtype = joined, dropped is not None, weights[0].dtype
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (adapter_inputs, low_rank), joined = ctx.saved_tensors, ctx.joined
        rows, shape = [_rows(grad) for grad in grads], adapter_inputs.shape
        grad_low_rank, grad_weights = joined.adapter_gradients(
            rows, _rows(adapter_inputs), low_rank, ctx.dtype
        )
        grad_inputs = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_inputs = joined.input_gradient(rows, None if ctx.has_dropout else grad_low_rank).view(shape)
            grad_dropped = (grad_low_rank @ joined.down).view(shape) if ctx.has_dropout else None
        return grad_inputs, grad_dropped, None, *grad_weights


class _LoraMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, first: _Joined, second: _Joined, activation: Activation, *weights: Tensor
    ) -> Tensor:
        (gate, up), first_low_rank = first.forward(inputs, inputs)
        gated = activation.forward(gate).mul_(up)
        (output,), second_low_rank = second.forward(gated, gated)
        ctx.save_for_backward(inputs, gate, up, first_low_rank, second_low_rank)
        ctx.parts, ctx.dtype = (first, second, activation), weights[0].dtype
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate, up, first_low_rank, second_low_rank = map(_rows, ctx.saved_tensors)
        first, second, activation = ctx.parts
        grad, activated = _rows(grads[0]), activation.forward(gate)
        grad_low_rank, grads_second = second.adapter_gradients(
            [grad], activated * up, second_low_rank, ctx.dtype
        )
        grad_gated = second.input_gradient([grad], grad_low_rank)
        grad_up = activated.mul_(grad_gated)
        grad_gate_up = activation.backward(grad_gated.mul_(up), gate), grad_up

        grad_low_rank, grads_first = first.adapter_gradients(grad_gate_up, inputs, first_low_rank, ctx.dtype)
        grad_inputs = first.input_gradient(grad_gate_up, grad_low_rank)
        return grad_inputs.view(*grads[0].shape[:-1], -1), None, None, None, *grads_first, *grads_second


def _base_output(base: Any, inputs: Tensor) -> Tensor:
    if type(base) is nn.Linear and base.weight.dtype == inputs.dtype:
        output = linear(inputs, base.weight, base.bias)
    else:
        output = base(inputs)
    # Detached, since autograd would not let a model or the loss change a view in place.
    return output.detach()


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2).contiguous()
