"""How the decoder's layers run: eagerly or compiled, and kept for backward or computed again there."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from looptrain.kernels.attention.tree_attention import TreeAttention
from looptrain.kernels.compilation import compiled
from looptrain.runtime.torch_settings import random_state, using_random_state


class Layers:
    """Takes over each layer's `forward`, so that its hooks, FSDP's among them, stay outside."""

    def __init__(self, model: nn.Module, attention: TreeAttention, device: torch.device) -> None:
        self.modules = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
        self.recomputed = 0  # this many first layers keep only their inputs, and run again in backward
        self.compile = False
        self._attention, self._device = attention, device
        for index, layer in enumerate(self.modules):
            layer.forward = partial(self._forward, index)

    def __len__(self) -> int:
        return len(self.modules)

    def _forward(self, index: int, *args: Any, **kwargs: Any) -> Any:
        layer = self.modules[index]
        if not torch.is_grad_enabled():  # evaluating and generating would each need graphs of their own
            return _own_forward(layer, *args, **kwargs)
        run: Callable[..., Any] = partial(self._compiled if self.compile else _own_forward, layer, **kwargs)
        if index >= self.recomputed:
            return run(*args)
        return checkpoint(run, *args, use_reentrant=False, context_fn=self._same_random_state)

    def _compiled(self, layer: nn.Module, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if hidden.shape[1] == 1:  # a filler: the compiler takes a size of 1 for a case of its own
            return _own_forward(layer, hidden, *args, **kwargs)
        if not hidden.requires_grad:  # under a frozen embedding, which would make the first layer a case too
            hidden = hidden.detach().requires_grad_()
        inputs = [self._attention.tree, hidden, *args, *kwargs.values()]
        return compiled(_own_forward, inputs, varying=2)(layer, hidden, *args, **kwargs)

    def _same_random_state(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """`checkpoint` restores the generators of the CPU and of CUDA for the second run, but not MPS's."""
        if self._device.type != "mps":
            return nullcontext(), nullcontext()
        return nullcontext(), using_random_state(self._device, random_state(self._device))


def _own_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
