"""Copies of the trained weights. They are put back in place, since CUDA graphs hold addresses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from looptrain.runtime.sharding import local_shard


def copies_of(weights: Sequence[Tensor], on_device: bool = False) -> list[Tensor]:
    """Copies on the device cost no wait. Those on the host suit a full fine-tune, which fills the device."""
    copies = [torch.empty_like(shard, device=None if on_device else "cpu") for shard in _shards(weights)]
    overwrite(copies, weights)
    return copies


def _shards(weights: Sequence[Tensor]) -> list[Tensor]:
    return [local_shard(weight.detach()) for weight in weights]


@torch.no_grad()
def overwrite(weights: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    torch._foreach_copy_(_shards(weights), _shards(copies))


@contextmanager
def restoring(weights: Sequence[Tensor], on_device: bool = False) -> Iterator[None]:
    """After the block the weights are as before it, even if a signal strikes while they are put back."""
    saved, is_restored = copies_of(weights, on_device), False
    try:
        try:
            yield
        finally:
            overwrite(weights, saved)
            is_restored = True
    finally:
        if not is_restored:
            overwrite(weights, saved)
