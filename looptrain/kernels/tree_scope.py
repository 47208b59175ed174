"""Tells a model's layers which prefix tree to follow, and passes that tree to the kernels.

A tree holds a micro-batch's examples in one row, with each shared prefix once. See batching/tree.py.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import TreeShape

Attributes = Mapping[tuple[Any, str], Any]  # values, by their owner and their name


class TreeScope:
    """One model's current tree. Outside of `following`, the model runs as Transformers wrote it."""

    def __init__(self, *followers: Any) -> None:
        # Each has a context manager `following(tree)` for one kind of layer. None means ordinary rows.
        self._followers = followers
        self.tree: Tensor | None = None

    @contextmanager
    def following(self, tree: Tensor | None) -> Iterator[None]:
        with swapped({(self, "tree"): tree}), ExitStack() as stack:
            for follower in self._followers:
                stack.enter_context(follower.following(tree))
            yield


def as_tensor(tree: TreeShape, ahead_in_full_layers: bool = True, cached: Any = slice(0)) -> Tensor:
    """The tree's shape as [1, tokens, 5]. It stays on the host, where the kernels' work is planned.

    It has `ahead` twice: for layers of full attention, and for those with a sliding window. The `cached`
    nodes, at the starts of chains, have keys and values in the sampler's cache, and no queries.
    """
    is_cached = np.zeros_like(tree.positions)
    is_cached[cached] = 1
    columns = [tree.positions, tree.subtree_ends, tree.ahead * ahead_in_full_layers, tree.ahead, is_cached]
    return torch.from_numpy(np.stack(columns, -1)[None].astype(np.int32))


def as_key(tree: Tensor) -> bytes:
    """The tree as a hashable key, for caching the kernels' plans."""
    return tree.numpy().tobytes()


def shape_of(key: bytes, has_window: bool = False) -> TreeShape:
    positions, subtree_ends, *ahead, _ = _columns(key)
    return TreeShape(positions, subtree_ends, ahead[has_window])


def chains_with_queries(key: bytes) -> list[slice]:
    """The tree's chains, without their cached nodes."""
    is_cached = _columns(key)[-1]
    return [slice(each.start + int(is_cached[each].sum()), each.stop) for each in shape_of(key).chains()]


def _columns(key: bytes) -> np.ndarray:
    return np.frombuffer(key, np.int32).reshape(-1, 5).T.astype(np.int64)


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(array), device)


@contextmanager
def swapped(values: Attributes) -> Iterator[None]:
    """Give these attributes other values inside the block. One may be a function of a module."""
    before = {place: getattr(*place) for place in values}
    try:
        for place, value in values.items():
            setattr(*place, value)
        yield
    finally:
        for place, value in before.items():
            setattr(*place, value)
