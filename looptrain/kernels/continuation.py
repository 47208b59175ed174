"""A forward pass that adds several tokens to rows of the sampler's cache, such as a tool's result.

Its inputs are the new tokens alone, one row's after another. Each layer puts what it has cached of a row in
front of that row's tokens: an attention layer its keys, and a recurrent layer its state.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import Indices, TreeShape
from looptrain.kernels.attention.block_kernels import KERNELS, KernelOptions
from looptrain.kernels.attention.blocks import BLOCK_QUERIES
from looptrain.kernels.attention.varlen_kernels import VARLEN_KERNELS, Sequences
from looptrain.kernels.tree_scope import as_tensor, on_device


class Chains(NamedTuple):
    """The rows as a tree, in which each has some leading nodes before its new tokens."""

    tree: Tensor
    order: Tensor  # each node's index among all rows' leading nodes, followed by all new tokens
    new: Tensor  # the nodes of the new tokens
    ends: Indices  # each row's last node

    def joined(self, leading: Tensor, states: Tensor) -> Tensor:
        """Each node's state. `leading` is [rows, nodes, ...], and `states` is [new tokens, ...]."""
        return torch.cat([leading.flatten(0, 1).to(states.dtype), states])[self.order]


class _Keys(NamedTuple):
    """Where the keys of one kind of attention layer come from, and where the new ones go."""

    read: Tensor  # the row and the column of each key that is read from the rows' own cache
    order: Tensor  # each key's index among the shared prefix, those that were read, and the new ones
    written: Tensor  # the row, the column and the new token of each key that is stored
    sequences: Sequences
    counts: list[int]  # each row's keys


class Continuation:
    def __init__(
        self, cached: Sequence[int], added: Sequence[int], first_row: int, shared: int, device: torch.device
    ) -> None:
        """Each row from `first_row` on has `cached` tokens, `shared` among them, and gets `added` more."""
        self._cached, self._added, self._shared, self._device = cached, added, shared, device
        self._first_row, self._starts = first_row, np.cumsum([0, *added])
        self.positions = np.concatenate([np.arange(at, at + n) for at, n in zip(cached, added, strict=True)])
        self._chains: dict[int, Chains] = {}
        self._keys: dict[int, _Keys] = {}

    def chains(self, leading: int) -> Chains:
        if leading not in self._chains:
            lengths = np.add(self._added, leading)
            positions = np.concatenate(list(map(np.arange, lengths)))
            is_new = positions >= leading
            order = on_device(np.argsort(np.argsort(is_new, kind="stable")), self._device)
            new = on_device(np.flatnonzero(is_new), self._device)
            shape = TreeShape(positions, lengths.cumsum().repeat(lengths), np.zeros_like(positions))
            self._chains[leading] = Chains(as_tensor(shape), order, new, lengths.cumsum() - 1)
        return self._chains[leading]

    def with_cached(self, prefix: Tensor, own: Tensor, states: Tensor, window: int, ring: int) -> Tensor:
        """Store the new keys or values. Returns all that each row attends to, as [keys, heads, width]."""
        if window not in self._keys:
            self._keys[window] = self._plan_keys(window, ring)
        read, order, (rows, columns, tokens), *_ = self._keys[window]
        whole = torch.cat([prefix.transpose(0, 1)[: self._shared], own[read[0], :, read[1]], states])[order]
        own[rows, :, columns] = states[tokens]
        return whole

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, kernel: str, window: int, options: KernelOptions
    ) -> tuple[Tensor, Tensor | None]:
        """Attend to what `with_cached` gave. With sinks, the log-sum-exp is returned too."""
        if kernel in VARLEN_KERNELS:
            sequences = self._keys[window].sequences
            return VARLEN_KERNELS[kernel].forward([query.contiguous(), key, value], sequences, options.scale)
        dtype = KERNELS[kernel].dtype(query.dtype, query.device)
        queries, keys, values = (each.to(dtype).transpose(0, 1) for each in (query, key, value))
        outputs, sums = [], []
        for own, seen in self._blocks(window):
            mask = _causal_mask(own.stop - own.start, seen.stop - seen.start, window, self._device)
            mask = mask.to(dtype) if KERNELS[kernel].needs_whole_mask else mask
            qkv = [queries[:, own], keys[:, seen], values[:, seen]]
            output, log_sum_exp = KERNELS[kernel].forward(qkv, mask, options)
            outputs.append(output)
            sums += [] if log_sum_exp is None else [log_sum_exp]
        return torch.cat(outputs, 1).transpose(0, 1).to(query.dtype), torch.cat(sums, 1) if sums else None

    def _blocks(self, window: int) -> Iterator[tuple[slice, slice]]:
        """A few queries of one row at a time, and the keys up to the last of them."""
        size, counts = BLOCK_QUERIES[self._device.type], self._keys[window].counts
        for row, key_end in enumerate(np.cumsum(counts).tolist()):
            first, end = self._starts[row : row + 2].tolist()
            for start in range(first, end, size):
                stop = min(start + size, end)
                yield slice(start, stop), slice(key_end - counts[row], key_end - (end - stop))

    def _plan_keys(self, window: int, ring: int) -> _Keys:
        def places(row: int, positions: Indices) -> list[Indices]:
            columns = positions % ring if ring else positions - self._shared
            return [np.full(len(positions), self._first_row + row), columns]

        seen = [np.arange(max(0, at - window + 1) if window else 0, at) for at in self._cached]
        own = [positions if ring else positions[positions >= self._shared] for positions in seen]
        starts = self._shared + np.cumsum([0, *map(len, own)])
        read, order, written = [], [], []
        for row, positions in enumerate(own):
            tokens = np.arange(*self._starts[row : row + 2])
            of_prefix = seen[row][: len(seen[row]) - len(positions)]
            order.append(np.r_[of_prefix, starts[row] : starts[row + 1], starts[-1] + tokens])
            read.append(np.stack(places(row, positions)))
            stored = tokens[-ring:]  # all of them, without a ring
            written.append(np.stack([*places(row, self.positions[stored]), stored]))
        counts = list(map(len, order))
        queries, keys = (
            on_device(np.cumsum([0, *each], dtype=np.int32), self._device) for each in (self._added, counts)
        )
        sequences = Sequences(
            len(self.positions), queries, keys, max(self._added), max(counts), window=window
        )
        indices = [on_device(np.concatenate(each, -1), self._device) for each in (read, order, written)]
        return _Keys(indices[0], indices[1], indices[2], sequences, counts)


def _causal_mask(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """To be added to the scores. The last query is the last key."""
    hidden = torch.full((queries, keys), -torch.inf, device=device)
    later = hidden.triu(keys - queries + 1)
    return later + hidden.tril(keys - queries - window) if window else later
