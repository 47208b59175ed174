"""Runs the parts of a layer that treat each token alone in tiles along the row, which saves memory.

Such a part keeps only its input. Backward computes each tile again, so what lies within is never whole.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from looptrain.kernels.fused_lora import can_join
from looptrain.runtime.torch_settings import random_state, using_random_state

_MOST_TILES = 16


def tile_length(tokens: int, width: int) -> int:
    """The tokens in a tile. With under half the model's width, reading the weights would take the time."""
    return max(width // 2, -(-tokens // _MOST_TILES))


class Tiles:
    def __init__(self, layers: Sequence[nn.Module], width: int) -> None:
        self.width, self.is_on = width, False
        self.has_failed = False  # its probe has, so it stays off
        self._modules = list(dict.fromkeys(each for layer in layers for each in _token_wise_parts(layer)))

    def use(self, is_on: bool) -> None:
        self.is_on = is_on = is_on and not self.has_failed
        for module in self._modules:
            vars(module).pop("forward", None)
            if is_on:
                module.forward = partial(self._forward, module)

    def _forward(self, module: nn.Module, *inputs: Any, **options: Any) -> Any:
        """The inputs are [tokens, width] or [rows, tokens, width]."""
        forward = partial(type(module).forward, module)
        are_rows = inputs and all(isinstance(each, Tensor) and each.ndim in (2, 3) for each in inputs)
        # Experts that are given no routes, as in Llama 4, get their rows sorted by expert.
        are_rows = are_rows and (len(inputs) > 1 or not type(module).__name__.endswith("Experts"))
        if options or not are_rows or (tokens := inputs[0].shape[-2]) <= tile_length(tokens, self.width):
            return forward(*inputs, **options)
        length = tile_length(tokens, self.width)
        state = random_state(inputs[0].device) if torch.is_grad_enabled() else None
        results = (torch.no_grad()(forward)(*tile) for tile in _tiles(inputs, length))
        if not isinstance(first := next(results), Tensor):
            return forward(*inputs)
        weights = [each for each in module.parameters() if each.requires_grad]
        # The output is filled only after its place in the graph is made. Gradient checkpointing stops at the
        # last tensor that a layer saves, so its second run of a layer skips the other tiles of the MLP.
        output = _Tiled.apply((forward, length, state, weights), first, *inputs, *weights)
        for place, result in zip(output.data.split(length, -2), chain([first], results), strict=True):
            place.copy_(result)
        return output


def _token_wise_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The MLPs, experts, norms and unfused LoRA layers. A router stays whole, for its balancing loss."""
    for child in module.children():
        base = child.get_base_layer() if isinstance(child, LoraLayer) else child
        is_linear = base is not child and isinstance(base, nn.Linear | Conv1D)
        is_named_so = type(base).__name__.endswith(("MLP", "FeedForward", "Experts", "Norm"))
        if (is_named_so and not hasattr(child, "experts")) or (is_linear and not can_join([child])):
            yield child
        elif not is_linear:
            yield from _token_wise_parts(child)


def _tiles(tensors: Sequence[Tensor], length: int) -> Iterator[list[Tensor]]:
    for parts in zip(*(each.detach().split(length, -2) for each in tensors), strict=True):
        yield [part.contiguous() for part in parts]


class _Tiled(torch.autograd.Function):
    """Forward returns an empty tensor, which the caller fills."""

    @staticmethod
    def forward(ctx: Any, task: tuple[Any, ...], first_tile: Tensor, *tensors: Tensor) -> Tensor:
        ctx.task, device = task, first_tile.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.save_for_backward(*tensors[: len(tensors) - len(task[-1])])
        return first_tile.new_empty(*tensors[0].shape[:-1], first_tile.shape[-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        forward: Callable[..., Tensor]
        (forward, length, state, weights), inputs = ctx.task, ctx.saved_tensors
        wanted = [at for at in range(len(inputs)) if ctx.needs_input_grad[2 + at]]
        of_inputs = {at: torch.empty_like(inputs[at]) for at in wanted}
        of_weights: dict[int, Tensor] = {}
        with using_random_state(grads[0].device, state):  # for the same dropout masks
            for number, (grad, *tile) in enumerate(_tiles([grads[0], *inputs], length)):
                varying = [tile[at].requires_grad_() for at in wanted]
                with torch.enable_grad(), torch.autocast(*ctx.autocast):
                    output = forward(*tile)
                found = torch.autograd.grad(output, [*varying, *weights], grad, allow_unused=True)
                for at, part in zip(wanted, found, strict=False):
                    of_inputs[at].split(length, -2)[number].copy_(part)
                for at, part in enumerate(found[len(wanted) :]):
                    if part is not None:  # summed in fp32, even where FSDP gives 16-bit weights
                        of_weights[at] = of_weights[at].add_(part) if at in of_weights else part.float()
                del output, found  # before the next tile's are computed
        return None, None, *map(of_inputs.get, range(len(inputs))), *map(of_weights.get, range(len(weights)))
