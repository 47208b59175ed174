"""Examples merged into a prefix tree: each node is one token, and attends to its ancestors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from looptrain.data.example import Example, common_length

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class TreeShape:
    """A tree's structure, with its nodes in depth-first order."""

    positions: Indices
    subtree_ends: Indices  # node i attends to node j where j <= i < subtree_ends[j]
    # How many of the next nodes each node sees too. In some models, an image's tokens all see each other.
    ahead: Indices

    def chains(self) -> list[slice]:
        """The stretches of nodes in which each is a child of the one before it."""
        starts = [0, *(np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist(), len(self.positions)]
        return [slice(start, stop) for start, stop in pairwise(starts)]

    def parents(self) -> Indices:
        """Each node's parent, or -1 for a root."""
        parents = np.arange(len(self.positions)) - 1
        latest = np.full(self.positions.max() + 2, -1)  # at p + 1, the last node so far that has position p
        for chain in self.chains():
            parents[chain.start] = latest[self.positions[chain.start]]
            latest[self.positions[chain] + 1] = np.arange(chain.start, chain.stop)
        return parents

    def keys(self, queries: slice, window: int) -> Indices:
        """The nodes that these queries may attend to: the first one's ancestors, themselves, any ahead."""
        ancestors = np.flatnonzero(self.subtree_ends[: queries.start] > queries.start)
        if window:
            ancestors = ancestors[self.positions[ancestors] > self.positions[queries].min() - window]
        return np.concatenate(
            [ancestors, np.arange(queries.start, queries.stop + self.ahead[queries.stop - 1])]
        )


@dataclass(frozen=True)
class Tree(TreeShape):
    tokens: Indices
    paths: list[Indices]  # for each example, in the order given, the nodes of its input tokens


def input_tokens(example: Example) -> NDArray[np.int32]:
    """The tokens that go through the model: those before the last target, as the rest predict nothing."""
    targets = np.flatnonzero(example.is_target)
    return example.input_ids[: targets[-1]] if len(targets) else example.input_ids


def _input_content(example: Example) -> NDArray[np.integer]:
    return example.content_ids[: len(input_tokens(example))]


def sort_by_prefix(examples: Sequence[Example]) -> tuple[list[int], list[int]]:
    """The examples' order by their content, and how many tokens each shares with the one before it."""
    sequences = [_input_content(example) for example in examples]
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes())
    shared = [common_length(sequences[a], sequences[b]) for a, b in pairwise(order)]
    return order, [0, *shared][: len(order)]


def count_nodes(examples: Sequence[Example]) -> int:
    return sum(len(input_tokens(example)) for example in examples) - sum(sort_by_prefix(examples)[1])


def build_tree(examples: Sequence[Example], share: bool = True) -> Tree:
    """Merge the examples' common prefixes. Without `share` nothing is merged, which is ordinary packing."""
    order, shared = sort_by_prefix(examples)
    sequences, shared = [input_tokens(each) for each in examples], shared if share else [0] * len(order)
    size = sum(map(len, sequences)) - sum(shared)
    tokens, positions, ends = (np.empty(size, np.int64) for _ in range(3))
    path = np.empty(0, np.int64)
    paths, count = [path] * len(sequences), 0
    for index, common in zip(order, shared, strict=True):
        ids = sequences[index]
        own = np.arange(count, count + len(ids) - common)
        tokens[own], positions[own] = ids[common:], np.arange(common, len(ids))
        count += len(own)
        paths[index] = path = np.concatenate([path[:common], own])
        ends[path] = count
    return Tree(positions, ends, np.zeros(size, np.int64), tokens, paths)
