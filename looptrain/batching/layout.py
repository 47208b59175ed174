"""Lay a step's examples out over ranks and passes. No layout changes the update."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from looptrain.batching.step import MicroBatch
from looptrain.batching.tree import input_tokens, sort_by_prefix
from looptrain.data.example import Example

Packing = Literal["tree", "flat", "padded"]
Cost = Callable[[int, int], int]  # the tokens computed for a slice of the sorted examples


@dataclass(frozen=True)
class Layout:
    packing: Packing
    max_tokens: int  # for one pass; a longer example runs alone
    min_micro_batches: int = 1
    world_size: int = 1

    def split(self, examples: Sequence[Example]) -> list[list[MicroBatch]]:
        """For each rank, its passes. Every rank has as many; an empty one is a filler."""
        ordered, cost = self._sorted(examples)
        needed = len(_cut(len(ordered), cost, self.max_tokens))
        passes = max(self.min_micro_batches, math.ceil(needed / self.world_size))
        slots = passes * self.world_size
        # The lowest cap that needs no more slots makes the passes even.
        cap = bisect_left(
            range(self.max_tokens), True, key=lambda n: len(_cut(len(ordered), cost, n)) <= slots
        )
        parts = sorted(_cut(len(ordered), cost, cap), key=lambda part: -cost(*part))
        ranks: list[list[tuple[int, int]]] = [[] for _ in range(self.world_size)]
        loads = [(0, number) for number in range(self.world_size)]  # a heap of the ranks that have room
        for part in parts:
            load, number = heapq.heappop(loads)
            ranks[number].append(part)
            if len(ranks[number]) < passes:
                heapq.heappush(loads, (load + cost(*part), number))
        longest = max(len(rank) for rank in ranks)
        return [[ordered[a:b] for a, b in rank] + [[]] * (longest - len(rank)) for rank in ranks]

    def _sorted(self, examples: Sequence[Example]) -> tuple[list[Example], Cost]:
        """Neighbours in this order share prefixes, or waste little padding."""
        if self.packing == "tree":
            order, shared = sort_by_prefix(examples)
            ordered = [examples[index] for index in order]
        else:
            ordered, shared = sorted(examples, key=lambda each: len(input_tokens(each))), [0] * len(examples)
        lengths = [len(input_tokens(example)) for example in ordered]
        if self.packing == "padded":
            return ordered, lambda a, b: (b - a) * lengths[b - 1]
        added = [0, *accumulate(length - common for length, common in zip(lengths, shared, strict=True))]
        return ordered, lambda a, b: added[b] - added[a] + shared[a]


def _cut(count: int, cost: Cost, cap: int) -> list[tuple[int, int]]:
    parts, start = [], 0
    for end in range(1, count + 1):
        if end == count or cost(start, end + 1) > cap:
            parts.append((start, end))
            start = end
    return parts


DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 768, "mps": 2048, "cuda": 16384}
