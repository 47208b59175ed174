"""Keeping tensors in host memory while the device does not need them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# PyTorch rounds each block of pinned memory up to a power of two. Pieces of one such size waste nearly none.
_PIECE_BYTES = 2**23


class CopyStream:
    """A second CUDA stream, whose copies overlap the computation. While it is off, they run in turn.

    A tensor that it reads or writes must stay alive until `wait` has been called.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None

    def use(self, is_on: bool) -> None:
        self.wait()
        self._stream = torch.cuda.Stream(self._device) if is_on and self._device.type == "cuda" else None

    @contextmanager
    def copying(self) -> Iterator[None]:
        """The copies inside the block start once the computation that is queued so far has finished."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def wait(self) -> None:
        """Hold any further computation back until the copies so far have finished. The host does not wait."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)


class HostCopy:
    """A contiguous tensor's values on the host. From CUDA they are pinned, so no copy makes the host wait."""

    def __init__(self, tensor: Tensor) -> None:
        self._is_pinned = pin = tensor.is_cuda
        self._pieces = [
            torch.empty(len(piece), dtype=piece.dtype, device="cpu", pin_memory=pin).copy_(piece, pin)
            for piece in _pieces(tensor)
        ]

    def copy_to(self, target: Tensor) -> None:
        for piece, kept in zip(_pieces(target), self._pieces, strict=True):
            piece.copy_(kept, self._is_pinned)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.detach().view(-1).split(_PIECE_BYTES // tensor.element_size())


class OffloadedInput:
    """A layer's input, which waits on the host for the backward pass."""

    _fetched: Tensor | None = None

    def __init__(self, tensor: Tensor, stream: CopyStream, previous: "OffloadedInput | None") -> None:
        """`previous` is the input of the layer before, which backward needs next."""
        self._stream, self._previous = stream, previous
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        with stream.copying():
            self._on_host = HostCopy(tensor)

    def take(self) -> Tensor:
        """The tensor on its device. The previous layer's starts to follow, while this layer computes."""
        tensor, self._fetched = self._fetch(), None
        self._stream.wait()
        if self._previous:
            self._previous._fetch()
        return tensor

    def _fetch(self) -> Tensor:
        if self._fetched is None:
            self._fetched = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            with self._stream.copying():
                self._on_host.copy_to(self._fetched)
        return self._fetched

    def __del__(self) -> None:
        if self._fetched is not None:  # backward failed, and the copy may still be writing to this memory
            self._stream.wait()


class HostEmbedding:
    """Looks tokens up in host memory, if the embedding is a plain, frozen table that no other layer uses."""

    def __init__(self, model: Any) -> None:
        layer = model.get_input_embeddings()
        self._layer = layer if is_untied_table(model) and not layer.weight.requires_grad else None
        self._table: Tensor | None = None

    @property
    def is_on(self) -> bool:
        return self._table is not None

    def use(self, is_on: bool) -> None:
        if self._layer is None or is_on == self.is_on:
            return
        weight = self._layer.weight
        if self._table is None:
            self._table, self._layer.forward = weight.data.cpu(), self._look_up
            weight.data = stand_in(weight.shape, weight.dtype, weight.device)
        else:
            weight.data, self._table = self._table.to(weight.device), None
            del self._layer.forward

    def _look_up(self, ids: Tensor) -> Tensor:
        assert self._table is not None
        return F.embedding(ids.cpu(), self._table).to(ids.device)


def is_untied_table(model: Any) -> bool:
    layer = model.get_input_embeddings()
    users = [name for name, each in model.named_parameters(remove_duplicate=False) if each is layer.weight]
    return type(layer) is nn.Embedding and len(users) == 1


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Takes the place of a weight that is elsewhere. It needs no memory, and gives NaN if used by mistake."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(
        shape
    )
