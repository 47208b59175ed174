"""What the layers keep between the forward passes that generate a batch of answers.

The first pass reads all prompts as one prefix tree. Each later pass has one token for each unfinished answer,
side by side in a single row. A layer finds what it has kept by the order in which the layers call.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import Indices
from looptrain.kernels.attention.block_kernels import KERNELS


class DecodeCache:
    """Keys and values of the prefix that all prompts share are kept once. All else is kept for each row."""

    def __init__(self, paths: Sequence[Indices], max_new_tokens: int, device: torch.device) -> None:
        """`paths` has each prompt's nodes in the tree."""
        self._paths, self._device, self._room = paths, device, max_new_tokens - 1
        shortest = min(map(len, paths))
        starts = np.stack([path[:shortest] for path in paths])
        self._shared = int((starts == starts[0]).all(0).sum())
        # The rows' own tokens are padded on the left, so that every row's next token goes to one column.
        self._columns = max(map(len, paths)) - self._shared
        self._padding = np.array([self._columns + self._shared - len(path) for path in paths])
        self._own_nodes = self.last_nodes(self._columns).clamp(min=0)
        self.has_prompts = False
        self._by_row: list[Tensor] = []
        self._prefixes: dict[int, Tensor] = {}
        self._masks: dict[int, Tensor] = {}
        self._calls = 0

    def last_nodes(self, count: int) -> Tensor:
        """Each prompt's last nodes as [rows, count], after -1s where it has fewer."""
        rows = [np.r_[np.full(count, -1), path][len(path) :] for path in self._paths]
        return to_device(torch.from_numpy(np.stack(rows)), self._device)

    @property
    def prompt_ends(self) -> Indices:
        return np.array([path[-1] for path in self._paths])

    def keep(self, states: Tensor) -> None:
        """In the first pass, keep a tensor that has the rows in its first dimension."""
        self._by_row.append(states)

    def kept(self) -> Tensor:
        """In a later pass, the next of the kept tensors. The layer updates it in place."""
        self._calls += 1
        return self._by_row[self._calls - 1]

    def next_pass(self, order: list[int]) -> None:
        """Go on with these rows. Only a row whose place changes is copied."""
        if moved := [(place, row) for place, row in enumerate(order) if place != row]:
            places, rows = to_device(torch.tensor(moved), self._device).T
            for states in self._by_row:
                states[places] = states[rows]
        if len(order) < len(self._padding):
            self._by_row, self._padding = [each[: len(order)] for each in self._by_row], self._padding[order]
        self.has_prompts, self._columns, self._calls, self._masks = True, self._columns + 1, 0, {}

    def keep_keys_and_values(self, key: Tensor, value: Tensor) -> None:
        """Both are [nodes, heads, width]. The tree's first nodes are the shared prefix."""
        for states in key, value:
            states = states.to(KERNELS["matmul"].dtype(states.dtype))
            self._prefixes[len(self._by_row)] = states[: self._shared].transpose(0, 1).contiguous()
            own = states.new_empty(
                len(self._paths), states.shape[1], self._columns + self._room, states.shape[2]
            )
            own[:, :, : self._columns] = states[self._own_nodes].transpose(1, 2)
            self.keep(own)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int,
        scale: float,
        softcap: float,
        sinks: Tensor | None,
    ) -> Tensor:
        """Add each row's key and value, and attend from its query. States are [rows, heads, width]."""
        rows, key_heads, _ = key.shape
        first = max(int(self._padding.min()), self._columns - window if window else 0)
        shared_keys, keys = self._with_new(key, first)
        shared_values, values = self._with_new(value, first)
        with torch.autocast(query.device.type, enabled=False):
            queries = (query.to(keys.dtype) * scale).reshape(rows, key_heads, -1, query.shape[2])
            scores = torch.cat([_for_all_rows(queries, shared_keys.mT), queries @ keys.mT], -1).float()
            if softcap:
                scores = scores.div_(softcap).tanh_().mul_(softcap)
            scores += self._mask(window, first)
            if sinks is not None:
                scores = torch.cat(
                    [scores, sinks.float().view(key_heads, -1, 1).expand(rows, -1, -1, -1)], -1
                )
            weights = scores.softmax(-1).to(values.dtype)
            output = weights[..., self._shared : self._shared + values.shape[2]] @ values
            output += _for_all_rows(weights[..., : self._shared], shared_values)
        return output.flatten(1, 2).to(value.dtype)

    def _with_new(self, new: Tensor, first: int) -> tuple[Tensor, Tensor]:
        """The shared states, and each row's own from the column `first` to the new one."""
        shared, own = self._prefixes[self._calls], self.kept()
        own[:, :, self._columns - 1] = new
        return shared, own[:, :, first : self._columns]

    def _mask(self, window: int, first: int) -> Tensor:
        """Hides the padding, and the part of the shared prefix that lies beyond a row's window."""
        if window not in self._masks:
            padding = self._padding[:, None]
            distances = self._columns - 1 - padding + np.arange(self._shared, 0, -1)
            hidden = np.c_[distances >= (window or np.inf), np.arange(first, self._columns) < padding]
            mask = np.where(hidden, -np.inf, 0).astype(np.float32)[:, None, None]
            self._masks[window] = to_device(torch.from_numpy(mask), self._device)
        return self._masks[window]


def _for_all_rows(left: Tensor, shared: Tensor) -> Tensor:
    """[rows, heads, group, n] times [heads, n, m] as one product a head, so `shared` is read only once."""
    rows, heads, group, inner = left.shape
    product = left.transpose(0, 1).reshape(heads, rows * group, inner).bmm(shared)
    return product.view(heads, rows, group, shared.shape[2]).transpose(0, 1)
