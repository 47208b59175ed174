"""Sequences of varying lengths side by side in one tensor, as a GPU's attention kernels take them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    queries: int  # in all
    query_starts: Tensor  # int32: where each sequence starts, and then where the last one ends
    key_starts: Tensor
    max_queries: int
    max_keys: int
    key_counts: Tensor | None = None  # int32; without it, a sequence's keys end where the next one's start
    # A causal sequence's last query lines up with its last key. Otherwise every query sees every key.
    is_causal: bool = True
    window: int = 0  # 0 for none; it counts the query itself

    @property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """In the order in which both kernels take them."""
        return self.query_starts, self.key_starts, self.max_queries, self.max_keys

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each query's sequence, and its place in that."""
        queries = torch.arange(self.queries, dtype=torch.int32, device=self.query_starts.device)
        sequence = torch.searchsorted(self.query_starts[1:], queries, right=True)
        return sequence, (queries - self.query_starts[sequence]).long()
