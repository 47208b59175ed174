"""What the layers keep between the forward passes that generate answers. No tensor ever moves or grows.

A read is a pass over some prompts as one prefix tree. A step is a pass over one token for each row, side by
side. A layer finds what it has kept by the order in which the layers call. Attention keeps four tensors: the
prefix's keys and values, then the rows'. A recurrent layer keeps each input's prefix, then the rows' states.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import Indices
from looptrain.kernels.attention.decoding import Cached, Lengths


class CacheShape(NamedTuple):
    rows: int
    own: int  # tokens that each row has after the shared prefix
    shared: int  # tokens of the prefix that all rows share

    def ring(self, window: int) -> int:
        """The window, if a row can outgrow it. The row then keeps its last keys alone, shared ones too."""
        return window if window < self.shared + self.own else 0


class RowSize(NamedTuple):
    """The memory that a model's cache takes."""

    attention: Sequence[tuple[int, int]]  # each layer's bytes for a token, and its window or 0
    states: int = 0  # the recurrent layers' bytes for a row
    prefix: int = 0  # and for a token of the shared prefix

    def bytes_for(self, shape: CacheShape) -> int:
        recurrent = shape.rows * self.states + shape.shared * self.prefix
        return recurrent + sum(
            size * (shape.rows * (shape.ring(window) or shape.own) + shape.shared)
            for size, window in self.attention
        )


class DecodeCache:
    """Keys and values of the shared prefix are kept once. All else is kept for each row."""

    def __init__(self, shape: CacheShape, device: torch.device) -> None:
        self.shape, self._device = shape, device
        self.is_reading = True
        self.shared = 0  # the length of the prefix that the present prompts share
        self.skipped = 0  # this many of a read's first nodes were computed by an earlier read
        self._shared_on_device = torch.zeros(1, dtype=torch.long, device=device)
        self._tensors: list[Tensor] = []  # in the order of the layers' calls
        self._by_row: list[Tensor] = []
        self._attention_sizes: list[tuple[int, int]] = []
        self._state_bytes = self._prefix_bytes = self._calls = 0

    @property
    def row_size(self) -> RowSize:
        """It is known after the first read."""
        of_attention = sum(size for size, _ in self._attention_sizes)
        return RowSize(self._attention_sizes, self._state_bytes, self._prefix_bytes - of_attention)

    def begin_prompts(self, shared: int) -> None:
        """All prompts from now on have this many first tokens in common, and at least one more."""
        self.shared, self._has_prefix = shared, False
        self._shared_on_device.fill_(shared)

    def begin_read(self, paths: Sequence[Indices], first_row: int) -> None:
        """`paths` has each prompt's nodes in the tree. The prompts go to the rows from `first_row` on."""
        self.is_reading, self._calls = True, 0
        self.skipped, self._has_prefix = self.shared if self._has_prefix else 0, True
        self._paths, self._rows = paths, slice(first_row, first_row + len(paths))
        self._copies: dict[int, Tensor] = {}

    def begin_step(self, positions: Tensor, highest: int | None) -> None:
        """The first rows get a token at these positions. `highest` bounds them; a CUDA graph gives None."""
        self.is_reading, self._calls = False, 0
        self._positions, self._highest, self._rows = positions, highest, slice(len(positions))
        self._row_numbers = torch.arange(len(positions), device=self._device)
        self._columns: dict[int, tuple[Tensor, Lengths]] = {}
        self._of_prefix = Lengths(self._shared_on_device, self.shared if highest else self.shape.shared)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """For each pair of rows, make the first a copy of the second."""
        for dtype in {each.dtype for each in self._by_row} if moves else ():  # one kernel takes one dtype
            tensors = [each for each in self._by_row if each.dtype == dtype]
            targets, sources = ([each[pair[side]] for each in tensors for pair in moves] for side in (0, 1))
            torch._foreach_copy_(targets, sources)

    @property
    def prompt_ends(self) -> Indices:
        return np.array([path[-1] for path in self._paths])

    def last_nodes(self, count: int) -> Tensor:
        """Each prompt's last nodes as [rows, count], after -1s where it has fewer."""
        rows = [np.r_[np.full(count, -1), path][len(path) :] for path in self._paths]
        return to_device(torch.from_numpy(np.stack(rows)), self._device)

    def with_prefix(self, states: Tensor) -> Tensor:
        """In a read, these states for all of the tree's nodes. Those of the shared prefix are kept."""
        if self._calls == len(self._tensors):
            self._prefix_bytes += states[0].nbytes
        size = states.shape[1], self.shape.shared, *states.shape[2:]
        prefix = self._next(lambda: states.new_zeros(size)).transpose(0, 1)[: self.shared]
        if self.skipped:
            return torch.cat([prefix, states])
        prefix.copy_(states[: self.shared])
        return states

    def keep_states(self, states: Tensor) -> None:
        """In a read, keep a recurrent layer's state for each prompt."""
        if self._calls == len(self._tensors):
            self._state_bytes += states[0].nbytes
        self._next_by_row(states, states.shape[1:])[self._rows] = states

    def states(self, prefixes: int) -> Tensor:
        """In a step, a recurrent layer's states, to update in place. Its read kept so many prefixes first."""
        self._calls += prefixes + 1
        return self._tensors[self._calls - 1][self._rows]

    def keep_keys_and_values(self, key: Tensor, value: Tensor, window: int) -> list[Tensor]:
        """In a read, keep these states of [nodes, heads, width]. Returns them for all of the tree's nodes."""
        if self._calls == len(self._tensors):
            self._attention_sizes.append((key[0].nbytes + value[0].nbytes, window))
        ring, whole = self.shape.ring(window), [self.with_prefix(key), self.with_prefix(value)]
        if ring not in self._copies:
            self._copies[ring] = self._plan_copies(ring)
        rows, columns, nodes = self._copies[ring]
        for states in whole:
            own = self._next_by_row(states, (states.shape[1], ring or self.shape.own, states.shape[2]))
            own[rows, :, columns] = states[nodes]
        return whole

    def add_key_and_value(self, key: Tensor, value: Tensor, window: int) -> tuple[Cached, Cached | None]:
        """In a step, add these states of [rows, heads, width]. Returns the rows' own, and the shared ones."""
        shared_keys, shared_values, keys, values = self._tensors[self._calls : self._calls + 4]
        self._calls += 4
        if (ring := self.shape.ring(window)) not in self._columns:
            self._columns[ring] = self._plan_columns(ring)
        columns, lengths = self._columns[ring]
        keys[self._row_numbers, :, columns], values[self._row_numbers, :, columns] = key, value
        own = Cached(keys[self._rows], values[self._rows], lengths)
        if ring or not self.shared:
            return own, None
        return own, Cached(shared_keys[None], shared_values[None], self._of_prefix)

    def _plan_copies(self, ring: int) -> Tensor:
        """The row, the column and the node of each token that a read keeps."""
        copies = []
        for row, path in enumerate(self._paths, self._rows.start):
            positions = np.arange(max(0, len(path) - ring) if ring else self.shared, len(path))
            columns = positions % ring if ring else positions - self.shared
            copies.append(np.stack([np.full(len(positions), row), columns, path[positions]]))
        return to_device(torch.from_numpy(np.concatenate(copies, 1)), self._device)

    def _plan_columns(self, ring: int) -> tuple[Tensor, Lengths]:
        """The column of each row's new token, and the rows' lengths with it."""
        if ring:  # keys hold their own positions, so their order does not matter
            bound = min(ring, self._highest + 1) if self._highest else ring
            return self._positions % ring, Lengths((self._positions + 1).clamp_(max=ring), bound)
        columns = self._positions - self._shared_on_device
        bound = self._highest + 1 - self.shared if self._highest else self.shape.own
        return columns, Lengths(columns + 1, bound)

    def _next(self, make: Callable[[], Tensor]) -> Tensor:
        if self._calls == len(self._tensors):
            self._tensors.append(make())
        self._calls += 1
        return self._tensors[self._calls - 1]

    def _next_by_row(self, like: Tensor, size: Sequence[int]) -> Tensor:
        def make() -> Tensor:  # zeros, since a masked column still counts if it holds NaN
            self._by_row.append(like.new_zeros(self.shape.rows, *size))
            return self._by_row[-1]

        return self._next(make)
