"""Copies of the trained weights. They stay on the host, since a full fine-tune leaves no room on a GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from looptrain.runtime.sharding import local_shard


def copy_to_host(weights: Sequence[Tensor]) -> list[Tensor]:
    return [local_shard(weight.detach()).to("cpu", copy=True) for weight in weights]


@torch.no_grad()
def overwrite(weights: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for weight, copy in zip(weights, copies, strict=True):
        local_shard(weight.detach()).copy_(copy)


@contextmanager
def restoring(weights: Sequence[Tensor]) -> Iterator[None]:
    """After the block the weights are as before it, even if a signal strikes while they are put back."""
    saved, is_restored = copy_to_host(weights), False
    try:
        try:
            yield
        finally:
            overwrite(weights, saved)
            is_restored = True
    finally:
        if not is_restored:
            overwrite(weights, saved)
