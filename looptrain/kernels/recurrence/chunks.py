"""The layout of a tree's nodes for the recurrent kernels: rearranged rows, and chunks for a scan.

A chunk's entry node is the parent of its first node. Everything before a chunk reaches it through the state
at that node. Most branches are short, so a mask of ancestors lets several share a chunk.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import Indices, TreeShape
from looptrain.kernels.tree_scope import on_device, shape_of

CHUNK_NODES = 64


class Rearrangement(NamedTuple):
    """Reorders a tensor's rows, and may drop some or insert rows of zeros. No row is used twice.

    Its backward pass can therefore gather too. That of `index_select` would scatter, which is slower.
    """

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
        return cls(*(on_device(part, device) for part in parts))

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


@dataclass(frozen=True)
class Level:
    """Chunks that can run together, since their entry nodes are all in the level before."""

    count: int
    parents: Tensor | None  # for each chunk, the one that holds its entry node; None if it has the same index
    entries: Tensor  # each entry node's index within its chunk


class Chunks:
    """A tree cut into chunks, sorted by level. Each holds whole subtrees, or the start of one."""

    def __init__(self, shape: TreeShape, size: int, device: torch.device) -> None:
        self.size, self._device, self._tokens = size, device, len(shape.positions)
        parents = shape.parents()
        starts = _cut(shape, parents, size)
        entries = parents[starts]
        holders = np.searchsorted(starts, entries, side="right") - 1  # the chunk that holds each entry node
        depths = np.zeros(len(starts), np.int64)
        for chunk in np.flatnonzero(entries >= 0):
            depths[chunk] = depths[holders[chunk]] + 1
        by_level = [np.flatnonzero(depths == depth) for depth in range(depths.max() + 1)]
        self.levels = []
        for before, chunks in zip([by_level[0], *by_level], by_level, strict=False):
            above = np.searchsorted(before, holders[chunks])
            is_in_line = np.array_equal(above, np.arange(len(before)))
            places = on_device(entries[chunks] - starts[holders[chunks]], device)
            self.levels.append(Level(len(chunks), None if is_in_line else on_device(above, device), places))

        order = np.concatenate(by_level)
        nodes = starts[order, None] + np.arange(size)
        self._nodes = nodes = np.where(nodes < np.r_[starts[1:], self._tokens][order, None], nodes, -1)
        node, other = nodes[:, :, None], nodes[:, None]
        is_ancestor = (other >= 0) & (other <= node) & (node < shape.subtree_ends[other])
        # As [chunks, 1, node, other]: whether the other is the node itself or one of its ancestors.
        self.reaches = on_device(is_ancestor, device)[:, None]
        self._by_heads: dict[int, Rearrangement] = {}

    def locate(self, nodes: Indices) -> list[tuple[Tensor, Level]]:
        """For each level: the indices of the `nodes` in it, and a `Level` with those as entry nodes."""
        filled = np.flatnonzero(self._nodes >= 0)
        chunks, places = np.divmod(filled[self._nodes.flat[filled].argsort()][nodes], self.size)
        located, first = [], 0
        for level in self.levels:
            own = np.flatnonzero((chunks >= first) & (chunks < first + level.count))
            arrays = own, chunks[own] - first, places[own]
            indices, parents, entries = (on_device(each, self._device) for each in arrays)
            located.append((indices, Level(len(own), parents, entries)))
            first += level.count
        return located

    def gather(self, states: Tensor) -> Tensor:
        """From [tokens, heads, width] to [chunks, heads, size, width], with zeros in the unused places."""
        _, heads, width = states.shape
        return self._rearrangement(heads)(states.reshape(-1, width)).view(-1, heads, self.size, width)

    def scatter(self, chunked: Tensor) -> Tensor:
        """The reverse of `gather`."""
        _, heads, _, width = chunked.shape
        return self._rearrangement(heads).inverse(chunked.reshape(-1, width)).view(-1, heads, width)

    def _rearrangement(self, heads: int) -> Rearrangement:
        if heads not in self._by_heads:
            nodes = self._nodes[:, None]
            rows = np.where(nodes < 0, -1, nodes * heads + np.arange(heads)[:, None])
            self._by_heads[heads] = Rearrangement.of(rows.ravel(), self._tokens * heads, self._device)
        return self._by_heads[heads]


@lru_cache(maxsize=2)
def chunks_of(tree: bytes, size: int, device: torch.device) -> Chunks:
    return Chunks(shape_of(tree), size, device)


def _cut(shape: TreeShape, parents: Indices, size: int) -> Indices:
    """Where each chunk starts. In depth-first order, a chunk may go on until its entry's subtree ends."""
    starts, start, ends = [], 0, shape.subtree_ends
    while start < len(parents):
        starts.append(start)
        entry = parents[start]
        limit = ends[entry] if entry >= 0 else len(parents)
        stop = min(start + size, limit)
        last_subtree = start + np.flatnonzero(parents[start:stop] == entry)[-1]
        # A subtree that fits into the next chunk is not split: its second part would fill a chunk alone.
        is_split = ends[last_subtree] > stop
        start = last_subtree if is_split and ends[last_subtree] - last_subtree <= size else stop
    return np.array(starts)
