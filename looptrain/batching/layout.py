"""Dividing a step into micro-batches, and those among the ranks. No layout changes the update."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from looptrain.batching.plan import Group, MicroBatch
from looptrain.batching.tree import count_nodes, input_tokens, sort_by_prefix

Packing = Literal["tree", "flat", "padded"]
Cost = Callable[[int, int], int]  # the tokens that the sorted groups from `start` to `stop` would compute
DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 768, "mps": 2048, "cuda": 16384}


@dataclass(frozen=True)
class Layout:
    packing: Packing
    max_tokens: int  # in one micro-batch; a longer group gets a micro-batch to itself
    min_micro_batches: int = 1  # on each rank
    world_size: int = 1

    def split(self, groups: Sequence[Group]) -> list[list[MicroBatch]]:
        """Each rank's micro-batches. All ranks get equally many, so the last ones may be empty."""
        ordered, cost = self._sorted(groups)
        needed = len(_cut(len(ordered), cost, self.max_tokens))
        per_rank = max(self.min_micro_batches, math.ceil(needed / self.world_size))
        slots = per_rank * self.world_size
        # The lowest token limit that needs no more micro-batches makes them even in size.
        limit = bisect_left(
            range(self.max_tokens), True, key=lambda tokens: len(_cut(len(ordered), cost, tokens)) <= slots
        )
        largest_first = sorted(_cut(len(ordered), cost, limit), key=lambda span: -cost(*span))
        ranks: list[list[MicroBatch]] = [[] for _ in range(self.world_size)]
        loads = [(0, rank) for rank in range(self.world_size)]  # a heap of the ranks that can take more
        for start, stop in largest_first:
            load, rank = heapq.heappop(loads)
            ranks[rank].append(ordered[start:stop])
            if len(ranks[rank]) < per_rank:
                heapq.heappush(loads, (load + cost(start, stop), rank))
        most = max(map(len, ranks))
        return [own + [[]] * (most - len(own)) for own in ranks]

    def _sorted(self, groups: Sequence[Group]) -> tuple[list[Group], Cost]:
        """Order the groups so that neighbours share a prefix, or have similar lengths."""
        if self.packing == "tree":
            # Only each group's first example is compared, so the cost may be too high but never too low.
            order, shared = sort_by_prefix([group[0] for group in groups])
            ordered = [groups[index] for index in order]
            sizes = [count_nodes(group) for group in ordered]
        else:
            ordered, shared = sorted(groups, key=_longest), [0] * len(groups)
            sizes = [sum(len(input_tokens(example)) for example in group) for group in ordered]
        if self.packing == "padded":
            rows, widths = [0, *accumulate(map(len, ordered))], [_longest(group) for group in ordered]
            return ordered, lambda start, stop: (rows[stop] - rows[start]) * widths[stop - 1]
        new = [0, *accumulate(size - common for size, common in zip(sizes, shared, strict=True))]
        return ordered, lambda start, stop: new[stop] - new[start] + shared[start]


def _longest(group: Group) -> int:
    return max(len(input_tokens(example)) for example in group)


def _cut(count: int, cost: Cost, limit: int) -> list[tuple[int, int]]:
    """Cut the sorted groups into spans that each cost at most `limit`."""
    spans, start = [], 0
    for stop in range(1, count + 1):
        if stop == count or cost(start, stop + 1) > limit:
            spans.append((start, stop))
            start = stop
    return spans
