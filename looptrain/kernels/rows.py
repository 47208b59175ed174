"""Rearranging rows with a backward pass that gathers too. PyTorch's would scatter, which is slower."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import Indices


class Rearrangement(NamedTuple):
    """Takes each row of a tensor once at most, and may put rows of zeros between them."""

    sources: Tensor  # for each row of the result, the row that it copies
    blanks: Tensor  # the result's rows that are zero instead
    places: Tensor  # for each row of the input, where it goes
    dropped: Tensor  # the input's rows that go nowhere

    @classmethod
    def of(cls, sources: Indices, rows: int, device: torch.device) -> "Rearrangement":
        """`sources` has -1 for a row of zeros. `rows` is the length of the input."""
        places = np.full(rows, -1)
        places[sources[sources >= 0]] = np.flatnonzero(sources >= 0)
        parts = [part for each in (sources, places) for part in (each.clip(0), np.flatnonzero(each < 0))]
        return cls(*(to_device(torch.from_numpy(part), device) for part in parts))

    @property
    def inverse(self) -> "Rearrangement":
        return Rearrangement(self.places, self.dropped, self.sources, self.blanks)

    def __call__(self, rows: Tensor) -> Tensor:
        result: Tensor = _Rearrange.apply(rows, self)
        return result


class _Rearrange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, how: Rearrangement) -> Tensor:
        ctx.how = how
        return rows.index_select(0, how.sources).index_fill_(0, how.blanks, 0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.how.inverse(grads[0].contiguous()), None
