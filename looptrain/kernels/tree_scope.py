"""Which prefix tree a model's layers follow at the moment."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import Tree, TreeShape


class Follower(Protocol):
    def following(self, tree: Tensor | None) -> AbstractContextManager[None]:
        """Make one kind of layer follow this tree inside the block. With None, it takes ordinary rows."""


class TreeScope:
    """One model's current tree. Outside of `following`, the model runs as Transformers wrote it."""

    def __init__(self, *followers: Follower) -> None:
        self._followers = followers
        self.tree: Tensor | None = None

    @contextmanager
    def following(self, tree: Tensor | None) -> Iterator[None]:
        outer, self.tree = self.tree, tree
        try:
            with ExitStack() as stack:
                for follower in self._followers:
                    stack.enter_context(follower.following(tree))
                yield
        finally:
            self.tree = outer


def as_tensor(tree: Tree) -> Tensor:
    """The tree's shape as [1, tokens, 2]. It stays on the host, where the kernels' work is planned."""
    return torch.from_numpy(np.stack([tree.positions, tree.subtree_ends], -1)[None].astype(np.int32))


def as_key(tree: Tensor) -> bytes:
    """The tree in a form by which its plans can be cached."""
    return tree.numpy().tobytes()


def shape_of(key: bytes) -> TreeShape:
    return TreeShape(*np.frombuffer(key, np.int32).reshape(-1, 2).T.astype(np.int64))
