"""The layers' frozen weights, divided among the ranks or kept on the host, and gathered a layer at a time.

FSDP shards the trained weights. It does not suit these: in torch 2.11 it casts 4-bit codes to floats, it
cannot shard the scales that bitsandbytes keeps beside them, and its offloading moves the optimizer too.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from looptrain.compat import tensor_all_gather
from looptrain.runtime.offload import CopyStream, HostCopy, stand_in

_ALIGNMENT = 256  # bytes; kernels expect a weight to start at such an address


@dataclass
class _Shard:
    tensor: Tensor  # it has values only while its layer runs
    empty: Tensor  # what it holds at other times
    own: Tensor | HostCopy  # this rank's part, as bytes
    whole_bytes: int  # of all ranks' parts, which may end in padding

    @property
    def aligned_bytes(self) -> int:
        return self.whole_bytes + -self.whole_bytes % _ALIGNMENT


class FrozenShards:
    """Even and odd layers take turns in two buffers, so one is filled while the other's layer computes.

    A layer's weights are always at the same place in the same buffer. So the views of them that autograd
    saves take no memory, and are valid again when the layer is gathered for backward.
    """

    def __init__(self, device: torch.device, rank: int, ranks: int, on_host: bool) -> None:
        self.device, self.rank, self.ranks, self.on_host = device, rank, ranks, on_host
        self.stream = CopyStream(device)
        self._shards: dict[int, _Shard] = {}  # by the id of their tensor
        self._layers: dict[nn.Module, int] = {}
        self._by_layer: list[list[_Shard]] = []
        self._buffers: list[Tensor] = []
        self._layer_in: list[int | None] = [None, None]  # what each buffer holds
        self._shown: list[_Shard] = []
        self._stays_gathered = False

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._shards

    @property
    def whole_bytes(self) -> int:
        return sum(shard.whole_bytes for shard in self._shards.values())

    def own_part(self, values: Tensor, dtype: torch.dtype, multiple: int = 1) -> Tensor:
        """This rank's part of the flat values, padded with zeros. Of a mapped file, only that is read."""
        size = -(-values.numel() // (self.ranks * multiple)) * multiple
        part = values.detach().flatten()[self.rank * size : (self.rank + 1) * size]
        padded = torch.zeros(size, dtype=dtype, device=self.device)
        padded[: len(part)].copy_(part)
        return padded

    def keep(self, tensor: Tensor, own: Tensor) -> None:
        """Drop the tensor's values, and keep this rank's part of them."""
        tensor.data = empty = stand_in(tensor.shape, own.dtype, self.device)
        own = own.view(-1).view(torch.uint8)
        kept = HostCopy(own) if self.on_host else own
        self._shards[id(tensor)] = _Shard(tensor, empty, kept, len(own) * self.ranks)

    def all_gather(self, whole: Tensor) -> None:
        """Fill in the other ranks' parts of a tensor that has this rank's in its place."""
        if self.ranks > 1:
            tensor_all_gather(torch.distributed)(whole, whole.chunk(self.ranks)[self.rank])

    def attach(self, layers: Mapping[nn.Module, Sequence[Tensor]]) -> None:
        """From now on, gather these tensors whenever their layer runs, forward or backward."""
        self._by_layer = [[self._shards[id(each)] for each in tensors] for tensors in layers.values()]
        size = max(map(_size_of, self._by_layer), default=0)
        self._buffers = [torch.empty(size, dtype=torch.uint8, device=self.device) for _ in range(2)]
        # No hook would gather a tensor that lies outside the layers, so it gets its values back for good.
        inside = {id(each) for tensors in layers.values() for each in tensors}
        self._gather([self._shards.pop(key) for key in list(self._shards) if key not in inside])
        self._shown = []
        for index, layer in enumerate(layers):
            self._layers |= dict.fromkeys(layer.modules(), index)
            layer.register_forward_pre_hook(partial(self._before_forward, index))
            layer.register_forward_hook(partial(self._after_forward, index))

    def gathering_wrapped_layers(self) -> AbstractContextManager[Any]:
        """Gather a module's weights when another one wraps it, since PEFT may then read or copy them."""

        def gather(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if child in self._layers:
                self._use(self._layers[child])

        return register_module_module_registration_hook(gather)

    @contextmanager
    def staying_gathered(self) -> Iterator[None]:
        """Give all layers their weights inside the block, for passes without gradients."""
        self.release()
        try:
            self._stays_gathered = True
            for layer in self._by_layer:
                self._gather(layer)
            yield
        finally:
            self._stays_gathered = False
            self._hide()

    def release(self) -> None:
        """Free the two buffers until a layer runs again."""
        self._hide()
        self.stream.wait()
        self._layer_in = [None, None]
        for buffer in self._buffers:
            buffer.untyped_storage().resize_(0)

    def _before_forward(self, index: int, *_: Any) -> None:
        if not self._stays_gathered:
            self._use(index, index + 1)

    def _after_forward(self, index: int, layer: nn.Module, inputs: Any, outputs: Any) -> None:
        hidden = outputs if isinstance(outputs, Tensor) else outputs[0]
        if hidden.requires_grad:  # its gradient arrives just before the layer's backward pass
            hidden.register_hook(lambda _: self._use(index, index - 1))

    def _use(self, index: int, upcoming: int = -1) -> None:
        self._hide()
        self._fetch(index)
        self.stream.wait()
        self._show(self._buffers[index % 2], self._by_layer[index])
        if 0 <= upcoming < len(self._by_layer):
            self._fetch(upcoming)

    def _fetch(self, index: int) -> None:
        buffer = self._buffers[index % 2]
        if self._layer_in[index % 2] != index:
            self._layer_in[index % 2] = None
            if not buffer.untyped_storage().size():
                buffer.untyped_storage().resize_(len(buffer))
            with self.stream.copying():
                self._fill(buffer, self._by_layer[index])
            self._layer_in[index % 2] = index

    def _gather(self, shards: list[_Shard]) -> None:
        """Give these tensors their values, in memory of their own."""
        buffer = torch.empty(_size_of(shards), dtype=torch.uint8, device=self.device)
        self._fill(buffer, shards)
        self._show(buffer, shards)

    def _fill(self, buffer: Tensor, layer: list[_Shard]) -> None:
        for shard, whole in _places(buffer, layer):
            part = whole.chunk(self.ranks)[self.rank]
            if isinstance(shard.own, HostCopy):
                shard.own.copy_to(part)
            else:
                part.copy_(shard.own)
            self.all_gather(whole)

    def _show(self, buffer: Tensor, layer: list[_Shard]) -> None:
        self._shown += layer
        for shard, whole in _places(buffer, layer):
            shard.tensor.data = whole[: shard.empty.nbytes].view(shard.empty.dtype).view(shard.empty.shape)

    def _hide(self) -> None:
        for shard in self._shown:
            shard.tensor.data = shard.empty
        self._shown = []


def _size_of(layer: list[_Shard]) -> int:
    return sum(shard.aligned_bytes for shard in layer)


def _places(buffer: Tensor, layer: list[_Shard]) -> Iterator[tuple[_Shard, Tensor]]:
    start = 0
    for shard in layer:
        yield shard, buffer[start : start + shard.whole_bytes]
        start += shard.aligned_bytes
