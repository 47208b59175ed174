"""How the decoder's layers run: eagerly or compiled, and with which ways to save memory."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from looptrain.kernels.compilation import compiled
from looptrain.kernels.tiles import Tiles
from looptrain.kernels.tree_scope import TreeScope
from looptrain.runtime.offload import CopyStream, OffloadedInput
from looptrain.runtime.torch_settings import random_state, using_random_state


class DecoderLayers:
    """Replaces each layer's `forward`, so that hooks such as FSDP's are neither compiled nor run twice."""

    def __init__(self, model: Any, scope: TreeScope, device: torch.device) -> None:
        self.modules = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
        self.checkpointed = 0  # gradient checkpointing is on for this many layers, from the first
        self.offloads = False  # the checkpointed layers' inputs wait for backward in host memory
        self.tiles = Tiles(self.modules, model.get_input_embeddings().weight.shape[1])
        self.compile = False
        self._stream = CopyStream(device)
        self._stream.use(True)
        self._last_offloaded: Callable[[], OffloadedInput | None] = lambda: None
        self._scope, self._device = scope, device
        for index, layer in enumerate(self.modules):
            layer.forward = partial(self._forward, index)

    def __len__(self) -> int:
        return len(self.modules)

    def _forward(self, index: int, *args: Any, **kwargs: Any) -> Any:
        layer, tree = self.modules[index], self._scope.tree
        if not torch.is_grad_enabled():  # compiling for evaluation and generation would need more graphs
            return _own_forward(layer, *args, **kwargs)
        forward = self._compiled if self.compile and not self.tiles.is_on else _own_forward
        if index >= self.checkpointed:
            return forward(layer, *args, **kwargs)

        def repeatable(*args: Any) -> Any:
            # Another batch may have run by the time of backward, so the layer keeps this batch's tree.
            with self._scope.following(tree):
                return forward(layer, *args, **kwargs)

        with self._offloading(index, args[0]) if self.offloads and args else nullcontext():
            return checkpoint(repeatable, *args, use_reentrant=False, context_fn=self._same_random_state)

    @contextmanager
    def _offloading(self, index: int, hidden: Tensor) -> Iterator[None]:
        """Copy the layer's input to the host while the layer runs, and have `checkpoint` save that copy."""
        pending = {id(hidden): hidden.contiguous()}  # the hooks outlive the block, and must not keep it alive

        def pack(tensor: Tensor) -> Any:
            if id(tensor) not in pending:
                return tensor.detach()
            previous = self._last_offloaded() if index else None
            offloaded = OffloadedInput(pending[id(tensor)], self._stream, previous)
            self._last_offloaded = weakref.ref(offloaded)
            return offloaded

        def unpack(saved: Tensor | OffloadedInput) -> Tensor:
            return saved if isinstance(saved, Tensor) else saved.take()

        try:
            with saved_tensors_hooks(pack, unpack):
                yield
        finally:
            self._stream.wait()
            pending.clear()

    def _compiled(self, layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hidden.shape[1] == 1:  # the compiler would build a separate graph for a length of 1
            return _own_forward(layer, hidden, *args, **kwargs)
        if not hidden.requires_grad:  # after a frozen embedding; the first layer would need a separate graph
            hidden = hidden.detach().requires_grad_()
        inputs = [self._scope.tree, hidden, *args, *kwargs.values()]
        return compiled(_own_forward, inputs, varying=2)(layer, hidden, *args, **kwargs)

    def _same_random_state(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Repeat MPS's dropout masks in the second run. `checkpoint` does that for the CPU and CUDA only."""
        if self._device.type != "mps":
            return nullcontext(), nullcontext()
        return nullcontext(), using_random_state(self._device, random_state(self._device))


def _own_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
