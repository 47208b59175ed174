"""LoRA's matrices in the dtype that the products take, copied all at once before a pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

_in_use: ContextVar["AdapterCopies | None"] = ContextVar("adapter_copies", default=None)


class Matrices(NamedTuple):
    """Of LoRA layers that have one input. Their As are stacked, so that one product serves them all."""

    down: Tensor
    ups: Sequence[Tensor]


def trained_weights(layers: Sequence[Any]) -> list[Tensor]:
    """Every layer's A, and then every layer's B."""
    name = layers[0].active_adapters[0]
    return [each.lora_A[name].weight for each in layers] + [each.lora_B[name].weight for each in layers]


def matrices_of(layers: Sequence[Any], dtype: torch.dtype) -> Matrices:
    """The kept copies, where there are any. Otherwise new ones."""
    copies = _in_use.get()
    if copies and (kept := copies.kept.get(tuple(layers))) and kept.down.dtype == dtype:
        return kept
    weights = [weight.detach().to(dtype) for weight in trained_weights(layers)]
    downs, ups = weights[: len(layers)], weights[len(layers) :]
    return Matrices(downs[0] if len(downs) == 1 else torch.cat(downs), ups)


class AdapterCopies:
    """The copies stay at their addresses, so a CUDA graph that reads them follows the training."""

    def __init__(self) -> None:
        self.kept: dict[tuple[Any, ...], Matrices] = {}
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []

    def keep(self, groups: Sequence[tuple[Any, ...]], dtype: torch.dtype) -> None:
        """From now on, keep copies for these groups of layers alone."""
        self.kept, self._targets, self._sources = {}, [], []
        for layers in groups:
            weights = trained_weights(layers)
            downs, ups = weights[: len(layers)], weights[len(layers) :]
            ranks = [len(each) for each in downs]
            down = downs[0].new_empty(sum(ranks), downs[0].shape[1], dtype=dtype)
            self.kept[layers] = Matrices(down, [torch.empty_like(each, dtype=dtype) for each in ups])
            self._targets += [*down.split(ranks), *self.kept[layers].ups]
            self._sources += weights

    @torch.no_grad()
    def refresh(self) -> None:
        if self._targets:
            torch._foreach_copy_(self._targets, self._sources)

    @contextmanager
    def following(self, tree: Tensor | None) -> Iterator[None]:
        """Use the copies inside the block. A call of the model from elsewhere might find them out of date."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)
