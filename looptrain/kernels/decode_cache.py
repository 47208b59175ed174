"""The key-value cache for generation. No tensor ever moves or grows, so CUDA graphs can use it.

A prefill runs some prompts as one prefix tree. A decode step runs one token for each row, and a continuation
several. A layer finds its tensors by the order of the layers' calls. An attention layer has four: the shared
prefix's keys and values, then the rows' own. A recurrent layer has the prefix of each of its inputs, then
the rows' states.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import Indices, TreeShape
from looptrain.kernels.attention.decoding import Cached, Lengths
from looptrain.kernels.tree_scope import as_tensor, on_device


class CacheShape(NamedTuple):
    rows: int
    own: int  # tokens that each row has after the shared prefix
    shared: int  # tokens of the prefix that all rows share

    def ring(self, window: int) -> int:
        """The size of the ring buffer that holds a row's last keys, or 0 if no row outgrows the window."""
        return window if window < self.shared + self.own else 0


class RowSize(NamedTuple):
    """The memory that a model's cache takes."""

    attention: Sequence[tuple[int, int]]  # each layer's bytes for a token, and its window or 0
    states: int = 0  # the recurrent layers' bytes for a row
    prefix: int = 0  # the recurrent layers' bytes for a token of the shared prefix

    def bytes_for(self, shape: CacheShape) -> int:
        recurrent = shape.rows * self.states + shape.shared * self.prefix
        return recurrent + sum(
            size * (shape.rows * (shape.ring(window) or shape.own) + shape.shared)
            for size, window in self.attention
        )


class Chains(NamedTuple):
    """The rows of a continuation as a tree, in which each has some leading nodes before its new tokens."""

    tree: Tensor
    order: Tensor  # each node's index in the leading states, or from the end in the new tokens'
    new: Tensor  # the nodes of the new tokens
    ends: Indices  # each row's last node

    def joined(self, *states: Tensor) -> Tensor:
        """Each node's state, from those of the leading nodes and then those of the new tokens."""
        return torch.cat([each.to(states[-1].dtype) for each in states])[self.order]


class Continuation:
    """A pass that adds several tokens to rows, such as a tool's result. Its inputs are the new tokens alone.

    Each layer puts what it has cached of a row in front of that row's tokens: its keys, or its state.
    """

    def __init__(self, cached: Sequence[int], added: Sequence[int], device: torch.device) -> None:
        self._added, self._device = added, device
        self.positions = np.concatenate([np.arange(at, at + n) for at, n in zip(cached, added, strict=True)])
        self._chains: dict[int, Chains] = {}

    def chains(self, leading: int) -> Chains:
        """For a recurrent layer, which has equally many leading states for each row."""
        if leading not in self._chains:
            self._chains[leading] = self.uneven_chains(leading, np.arange(leading * len(self._added)))
        return self._chains[leading]

    def uneven_chains(self, leading: int | list[int], sources: Indices) -> Chains:
        """`leading` is each row's number of leading nodes, and `sources` has their indices in the states."""
        lengths = np.add(self._added, leading)
        positions = np.concatenate(list(map(np.arange, lengths)))
        is_new = positions >= (lengths - self._added).repeat(lengths)
        order = np.empty_like(positions)
        order[~is_new], order[is_new] = sources, np.arange(-len(self.positions), 0)
        shape = TreeShape(positions, lengths.cumsum().repeat(lengths), np.zeros_like(positions))
        indices = [on_device(each, self._device) for each in (order, np.flatnonzero(is_new))]
        return Chains(as_tensor(shape, cached=~is_new), indices[0], indices[1], lengths.cumsum() - 1)


class DecodeCache:
    """Keys and values of the shared prefix are kept once. All else is kept for each row."""

    def __init__(self, shape: CacheShape, device: torch.device) -> None:
        self.shape, self._device = shape, device
        self.is_prefill = True
        self.continuation: Continuation | None = None  # set if the present pass is one
        self.shared = 0  # the length of the prefix that the present prompts share
        self.skipped = 0  # how many of a prefill's first nodes an earlier prefill has computed
        self._shared_on_device = torch.zeros(1, dtype=torch.long, device=device)
        self._tensors: list[Tensor] = []  # in the order of the layers' calls
        self._by_row: list[Tensor] = []
        self._has_columns: list[bool] = []  # for each of those, whether it has a column for every token
        self._attention_sizes: list[tuple[int, int]] = []
        self._state_bytes = self._prefix_bytes = self._calls = 0

    @property
    def row_size(self) -> RowSize:
        """The memory that the layers have asked for. It is known after the first prefill."""
        attention_bytes = sum(size for size, _ in self._attention_sizes)
        return RowSize(self._attention_sizes, self._state_bytes, self._prefix_bytes - attention_bytes)

    @property
    def can_rewind(self) -> bool:
        """Whether a row's last tokens can be taken back. A ring buffer and a recurrent state cannot."""
        return all(self._has_columns)

    def begin_prompts(self, shared: int) -> None:
        """Start on prompts that have `shared` first tokens in common, and at least one more token each."""
        self.shared, self._has_prefix = shared, False
        self._shared_on_device.fill_(shared)

    def begin_prefill(self, paths: Sequence[Indices], first_row: int) -> None:
        """`paths` has each prompt's nodes in the tree. The prompts go to the rows from `first_row` on."""
        self._begin(slice(first_row, first_row + len(paths)), is_prefill=True)
        self.skipped, self._has_prefix = self.shared if self._has_prefix else 0, True
        self._paths, self._starts = paths, [0] * len(paths)

    def begin_step(self, positions: Tensor, highest: int | None) -> None:
        """Start a decode step at these positions. `highest` is their maximum, or None in a CUDA graph."""
        self._begin(slice(len(positions)))
        self._positions, self._highest = positions, highest
        self._row_numbers = torch.arange(len(positions), device=self._device)
        self._prefix_lengths = Lengths(self._shared_on_device, self.shared if highest else self.shape.shared)

    def begin_continuation(self, cached: Sequence[int], added: Sequence[int], first_row: int) -> Continuation:
        """Start a pass that adds tokens to the rows from `first_row` on, which have `cached` tokens."""
        self._begin(slice(first_row, first_row + len(added)))
        self._paths, self._starts = np.split(np.arange(sum(added)), np.cumsum(added)[:-1]), list(cached)
        self.continuation = Continuation(cached, added, self._device)
        return self.continuation

    def _begin(self, rows: slice, is_prefill: bool = False) -> None:
        self.is_prefill, self.continuation, self._calls, self._rows = is_prefill, None, 0, rows
        self._plans: dict[int, Any] = {}  # the indices that layers with the same window share in this pass

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """For each (target, source) pair, copy the source row's cache to the target row."""
        _copy([(each[target], each[source]) for each in self._by_row for target, source in moves])

    def copy_of(self, row: int, length: int) -> list[Tensor]:
        """What a row of `length` tokens holds, so that other prompts can use the row meanwhile."""
        parts = self._parts(row, length)
        copies = [part.new_empty(part.shape) for part in parts]
        _copy(list(zip(copies, parts, strict=True)))
        return copies

    def restore(self, row: int, length: int, copies: Sequence[Tensor]) -> None:
        """Put what `copy_of` gave into a row."""
        _copy(list(zip(self._parts(row, length), copies, strict=True)))

    def _parts(self, row: int, length: int) -> list[Tensor]:
        return [
            each[row, :, : length - self.shared] if has_columns else each[row]
            for each, has_columns in zip(self._by_row, self._has_columns, strict=True)
        ]

    @property
    def prompt_ends(self) -> Indices:
        return np.array([path[-1] for path in self._paths])

    def last_nodes(self, count: int) -> Tensor:
        """Each prompt's last nodes as [rows, count], padded with -1 on the left."""
        rows = [np.r_[np.full(count, -1), path][len(path) :] for path in self._paths]
        return on_device(np.stack(rows), self._device)

    def with_prefix(self, states: Tensor) -> Tensor:
        """In a prefill, cache the shared prefix's states, or prepend them if they are cached already."""
        if self._calls == len(self._tensors):
            self._prefix_bytes += states[0].nbytes
        size = states.shape[1], self.shape.shared, *states.shape[2:]
        prefix = self._next(lambda: states.new_zeros(size)).transpose(0, 1)[: self.shared]
        if self.skipped:
            return torch.cat([prefix, states])
        prefix.copy_(states[: self.shared])
        return states

    def keep_states(self, states: Tensor) -> None:
        """In a prefill, keep a recurrent layer's state for each prompt."""
        if self._calls == len(self._tensors):
            self._state_bytes += states[0].nbytes
        self._next_by_row(states, states.shape[1:])[self._rows] = states

    def states(self, prefixes: int) -> Tensor:
        """After the prefill, a recurrent layer's states, to update in place. It has `prefixes` inputs."""
        self._calls += prefixes + 1
        return self._tensors[self._calls - 1][self._rows]

    def keep_keys_and_values(self, key: Tensor, value: Tensor, window: int) -> list[Tensor]:
        """In a prefill, cache keys and values of [nodes, heads, width]. Returns them with the prefix's."""
        if self._calls == len(self._tensors):
            self._attention_sizes.append((key[0].nbytes + value[0].nbytes, window))
        ring, whole = self.shape.ring(window), [self.with_prefix(key), self.with_prefix(value)]
        if window not in self._plans:
            self._plans[window] = self._plan_writes(ring)
        rows, columns, nodes = self._plans[window]
        for states in whole:
            size = states.shape[1], ring or self.shape.own, states.shape[2]
            self._next_by_row(states, size, has_columns=not ring)[rows, :, columns] = states[nodes]
        return whole

    def add_keys_and_values(self, key: Tensor, value: Tensor, window: int) -> list[Tensor]:
        """In a continuation, cache keys and values. Returns them with the earlier ones, and their tree."""
        if window not in self._plans:
            self._plans[window] = *self._plan_reads(window), self._plan_writes(self.shape.ring(window))
        chains, read, (rows, columns, tokens) = self._plans[window]
        tensors, whole = self._tensors[self._calls : self._calls + 4], []
        self._calls += 4
        for states, prefix, own in zip((key, value), tensors[:2], tensors[2:], strict=True):
            whole.append(
                chains.joined(prefix.transpose(0, 1)[: self.shared], own[read[0], :, read[1]], states)
            )
            own[rows, :, columns] = states[tokens]
        return [*whole, chains.tree]

    def add_key_and_value(self, key: Tensor, value: Tensor, window: int) -> tuple[Cached, Cached | None]:
        """In a decode step, cache [rows, heads, width]. Returns the rows' own cache, and the shared one."""
        shared_keys, shared_values, keys, values = self._tensors[self._calls : self._calls + 4]
        self._calls += 4
        if (ring := self.shape.ring(window)) not in self._plans:
            self._plans[ring] = self._plan_columns(ring)
        columns, lengths = self._plans[ring]
        keys[self._row_numbers, :, columns], values[self._row_numbers, :, columns] = key, value
        own = Cached(keys[self._rows], values[self._rows], lengths)
        if ring or not self.shared:
            return own, None
        return own, Cached(shared_keys[None], shared_values[None], self._prefix_lengths)

    def _plan_writes(self, ring: int) -> Tensor:
        """The cache row, the cache column and the input of each token that this pass stores."""
        writes = []
        for row, (start, path) in enumerate(zip(self._starts, self._paths, strict=True), self._rows.start):
            end = start + len(path)
            positions = np.arange(max(start, end - ring if ring else self.shared), end)
            columns = positions % ring if ring else positions - self.shared
            writes.append(np.stack([np.full(len(positions), row), columns, path[positions - start]]))
        return on_device(np.concatenate(writes, 1), self._device)

    def _plan_reads(self, window: int) -> tuple[Chains, Tensor]:
        """A continuation's chains of keys, and the cache row and column of those outside the prefix."""
        assert self.continuation
        seen = [np.arange(max(0, start - window + 1) if window else 0, start) for start in self._starts]
        ring, counts, positions = self.shape.ring(window), list(map(len, seen)), np.concatenate(seen)
        rows = np.arange(self._rows.start, self._rows.stop).repeat(counts)
        columns = positions % ring if ring else positions - self.shared
        is_own = columns >= 0
        sources = np.where(is_own, self.shared + is_own.cumsum() - 1, positions)
        read = on_device(np.stack([rows[is_own], columns[is_own]]), self._device)
        return self.continuation.uneven_chains(counts, sources), read

    def _plan_columns(self, ring: int) -> tuple[Tensor, Lengths]:
        """The column of each row's new token, and the rows' lengths with it."""
        if ring:  # a key encodes its own position, so their order does not matter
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

    def _next_by_row(self, like: Tensor, size: Sequence[int], has_columns: bool = False) -> Tensor:
        def make() -> Tensor:  # zeros, since NaN in a masked column would still reach the output
            self._by_row.append(like.new_zeros(self.shape.rows, *size))
            self._has_columns.append(has_columns)
            return self._by_row[-1]

        return self._next(make)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each (target, source) pair."""
    for dtype in {target.dtype for target, _ in pairs}:  # one kernel takes one dtype
        targets, sources = zip(*(pair for pair in pairs if pair[0].dtype == dtype), strict=True)
        torch._foreach_copy_(targets, sources)
