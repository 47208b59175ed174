"""A tree cut into chunks for a scan. All that lies before a chunk reaches it through one node's state."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import Indices, TreeShape
from looptrain.kernels.rows import Rearrangement
from looptrain.kernels.tree_scope import shape_of

CHUNK_NODES = 64


@dataclass(frozen=True)
class Level:
    """Chunks that can run together, since their entry nodes are all in the level before."""

    count: int
    parents: Tensor | None  # for each, the chunk that holds its entry node; None if that is the same number
    entries: Tensor  # and that node's place in the chunk


class Chunks:
    """Each chunk is some subtrees under one entry node, or the start of one. They are sorted by level."""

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
            places = self._on_device(entries[chunks] - starts[holders[chunks]])
            self.levels.append(Level(len(chunks), None if is_in_line else self._on_device(above), places))

        order = np.concatenate(by_level)
        nodes = starts[order, None] + np.arange(size)
        self._nodes = nodes = np.where(nodes < np.r_[starts[1:], self._tokens][order, None], nodes, -1)
        node, other = nodes[:, :, None], nodes[:, None]
        is_ancestor = (other >= 0) & (other <= node) & (node < shape.subtree_ends[other])
        # As [chunks, 1, node, other]: whether the other is the node itself or one of its ancestors.
        self.reaches = self._on_device(is_ancestor)[:, None]
        self._by_heads: dict[int, Rearrangement] = {}

    def locate(self, nodes: Indices) -> list[tuple[Tensor, Level]]:
        """For each level: the indices of those `nodes` that are in it, and a level that they would enter."""
        filled = np.flatnonzero(self._nodes >= 0)
        chunks, places = np.divmod(filled[self._nodes.flat[filled].argsort()][nodes], self.size)
        located, first = [], 0
        for level in self.levels:
            own = np.flatnonzero((chunks >= first) & (chunks < first + level.count))
            indices, parents, entries = map(self._on_device, (own, chunks[own] - first, places[own]))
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

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)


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
