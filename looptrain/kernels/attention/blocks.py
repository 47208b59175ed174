"""Tree attention without a variable-length kernel: each block of queries attends to the keys it may see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import TreeShape
from looptrain.kernels.attention.block_kernels import KERNELS, KernelOptions
from looptrain.kernels.tree_scope import on_device

BLOCK_QUERIES = {"cpu": 176, "mps": 256, "cuda": 1024}
_KEY_MULTIPLE = 32  # a CPU's bf16 softmax is twice as fast when the row length is a multiple of this
_KEPT_MASK_BYTES = 2**26  # masks are cached up to this total; further ones are rebuilt for each layer
KEPT_PROBABILITIES = 256  # the probabilities that are saved for each token and head, on average


def new_statistics(kernel: str, query: Tensor, softcap: float, has_sinks: bool) -> Tensor:
    """The tensor in which forward saves the softmax for backward: usually each query's log-sum-exp.

    On a CPU it holds as many probabilities as fit instead, since the scores are the slowest part there.
    """
    tokens, heads, _ = query.shape
    if kernel == "matmul" and query.is_cpu and query.dtype != torch.float16 and not (softcap or has_sinks):
        return query.new_zeros(heads, tokens * KEPT_PROBABILITIES)
    return query.new_zeros(heads, tokens, dtype=torch.float32)


@dataclass
class Block:
    queries: slice
    keys: Tensor  # the first query's ancestors, the block itself, any nodes ahead, and any padding
    padding: int  # this many keys at the end only round the count up, and are masked
    unmasked: int  # every query sees this many keys at the start, so the mask omits them
    mask: Tensor | None = None

    def gather(self, states: Tensor) -> Tensor:
        """This block's keys or values, out of [heads, tokens, width]."""
        return states.index_select(1, self.keys)


class BlockPlan:
    """One tree, cut into blocks. To save memory, backward computes most probabilities again."""

    def __init__(
        self, shape: TreeShape, window: int, device: torch.device, dtype: torch.dtype, kernel: str
    ) -> None:
        self.kernel, self._name, self._window = KERNELS[kernel], kernel, window
        self._dtype = self.kernel.dtype(dtype, device)
        nodes = np.stack([np.arange(len(shape.positions)), shape.positions, shape.subtree_ends, shape.ahead])
        self._nodes = on_device(nodes, device)
        self.blocks = [self._block(shape, queries) for queries in _cut(shape, BLOCK_QUERIES[device.type])]
        self._cached_mask_bytes = 0

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, settings: KernelOptions
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, _ = query.shape
        output = query.new_empty(tokens, heads, value.shape[2])
        statistics = new_statistics(self._name, query, settings.softcap, settings.has_sinks)
        query, key, value = self._by_head(query, key, value)
        key, value = key.contiguous(), value.contiguous()
        for block, options in self._with_options(settings, statistics, len(key)):
            qkv = [query[:, block.queries], block.gather(key), block.gather(value)]
            attended, sums = self.kernel.forward(qkv, self._mask(block), options)
            output[block.queries] = attended.transpose(0, 1)
            if sums is not None:
                statistics[:, block.queries] = sums
        return output, statistics

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], settings: KernelOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, statistics, query, key, value = saved
        grad_query = query.new_empty(query.shape)
        grad, output, query, key, value = self._by_head(grad, output, query, key, value)
        grad_key, grad_value = (each.new_zeros(each.shape, dtype=torch.float32) for each in (key, value))
        key, value = key.contiguous(), value.contiguous()
        for block, options in self._with_options(settings, statistics, len(key)):
            qkv = [query[:, block.queries], block.gather(key), block.gather(value)]
            outputs = output[:, block.queries], statistics[:, block.queries]
            grad_queries, grad_keys, grad_values = self.kernel.backward(
                grad[:, block.queries], outputs, qkv, self._mask(block), options
            )
            grad_query[block.queries] = grad_queries.transpose(0, 1)
            grad_key.index_add_(1, block.keys, grad_keys.float())
            grad_value.index_add_(1, block.keys, grad_values.float())
        grad_key, grad_value = (each.to(grad_query.dtype).transpose(0, 1) for each in (grad_key, grad_value))
        return grad_query, grad_key.contiguous(), grad_value.contiguous()

    def _with_options(
        self, settings: KernelOptions, statistics: Tensor, key_heads: int
    ) -> Iterator[tuple[Block, KernelOptions]]:
        """Each block with its own dropout seed, and its part of `statistics` if its probabilities fit."""
        is_log_sum_exp = statistics.shape[1] == self._nodes.shape[1]
        free = statistics[:0, 0] if is_log_sum_exp else statistics.view(-1)
        for index, block in enumerate(self.blocks):
            size, kept = len(statistics) * (block.queries.stop - block.queries.start) * len(block.keys), None
            if size <= len(free):
                kept, free = free[:size].view(key_heads, -1, len(block.keys)), free[size:]
            yield block, settings._replace(seed=settings.seed + index, saved_weights=kept)

    def _by_head(self, *states: Tensor) -> list[Tensor]:
        return [each.to(self._dtype).contiguous().transpose(0, 1) for each in states]

    def _block(self, shape: TreeShape, queries: slice) -> Block:
        keys = shape.keys(queries, self._window)
        seen_by_all = (keys < queries.start) & (shape.subtree_ends[keys] >= queries.stop)
        if self._window:
            seen_by_all &= shape.positions[keys] > shape.positions[queries].max() - self._window
        padding = -len(keys) % _KEY_MULTIPLE
        unmasked = 0 if self.kernel.needs_whole_mask else int(seen_by_all.argmin())
        return Block(queries, on_device(np.pad(keys, (0, padding)), self._nodes.device), padding, unmasked)

    def _mask(self, block: Block) -> Tensor:
        """The block's additive mask, as [queries, keys after the unmasked ones]."""
        if block.mask is not None:
            return block.mask
        query, query_position, _, ahead = self._nodes[:, block.queries, None]
        key, key_position, subtree_end, _ = block.gather(self._nodes)[:, block.unmasked :]
        hidden = (key > query + ahead) | (query >= subtree_end)
        if self._window:
            hidden |= key_position <= query_position - self._window
        hidden[:, hidden.shape[1] - block.padding :] = True
        dtype = self._dtype if self.kernel.needs_whole_mask else torch.float32  # the scores' dtype
        mask = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
        if self._cached_mask_bytes + mask.nbytes <= _KEPT_MASK_BYTES:
            block.mask = mask
            self._cached_mask_bytes += mask.nbytes
        return mask


def _cut(shape: TreeShape, size: int) -> list[slice]:
    """Cut the nodes into blocks of at most `size`, preferably where chains end, which masks least."""
    starts = [0]
    for chain in shape.chains():
        length = chain.stop - chain.start
        if chain.stop - starts[-1] > size and chain.start > starts[-1]:
            starts.append(chain.start)
        parts = -(-length // size)
        starts += [chain.start + length * part // parts for part in range(1, parts)]
    return [slice(start, stop) for start, stop in pairwise([*starts, len(shape.positions)])]
