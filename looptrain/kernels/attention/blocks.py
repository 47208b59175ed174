"""Tree attention without a variable-length kernel: a block of queries at a time, on the keys it may see."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import TreeShape
from looptrain.kernels.attention.block_kernels import KERNELS, KernelOptions

BLOCK_QUERIES = {"cpu": 176, "mps": 256, "cuda": 1024}
_KEY_MULTIPLE = 32  # a CPU's bf16 softmax is twice as fast when the row length is a multiple of this
_KEPT_MASK_BYTES = 2**26  # masks are cached up to this total; further ones are rebuilt for each layer
KEPT_PROBABILITIES = 256  # for each token and head, on average


def keeps_probabilities(kernel: str, query: Tensor, softcap: float, has_sinks: bool) -> bool:
    """Whether forward gives backward the probabilities that fit, in place of the log-sum-exp.

    A CPU has no product from bf16 to fp32, so the scores are the slowest part of its attention.
    """
    return kernel == "matmul" and query.is_cpu and query.dtype != torch.float16 and not (softcap or has_sinks)


@dataclass
class Block:
    queries: slice
    keys: Tensor  # the first query's ancestors, then the block itself, then any padding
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
        nodes = np.stack([np.arange(len(shape.positions)), shape.positions, shape.subtree_ends])
        self._nodes = to_device(torch.from_numpy(nodes), device)
        self.blocks = [self._block(shape, queries) for queries in _cut(shape, BLOCK_QUERIES[device.type])]
        self._room = _KEPT_MASK_BYTES

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, settings: KernelOptions
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, _ = query.shape
        output = query.new_empty(tokens, heads, value.shape[2])
        if keeps_probabilities(self._name, query, settings.softcap, settings.has_sinks):
            saved = query.new_zeros(heads, tokens * KEPT_PROBABILITIES)
        else:
            saved = query.new_zeros(heads, tokens, dtype=torch.float32)
        query, key, value = self._by_head(query, key, value)
        key, value = key.contiguous(), value.contiguous()
        for block, options in self._with_options(settings, saved, len(key)):
            states = query[:, block.queries], block.gather(key), block.gather(value)
            attended, sums = self.kernel.forward(*states, self._mask(block), options)
            output[block.queries] = attended.transpose(0, 1)
            if sums is not None:
                saved[:, block.queries] = sums
        return output, saved

    def backward(
        self,
        grad: Tensor,
        output: Tensor,
        saved: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        settings: KernelOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_query = query.new_empty(query.shape)
        grad, output, query, key, value = self._by_head(grad, output, query, key, value)
        grad_key, grad_value = (each.new_zeros(each.shape, dtype=torch.float32) for each in (key, value))
        key, value = key.contiguous(), value.contiguous()
        for block, options in self._with_options(settings, saved, len(key)):
            own = (each[:, block.queries] for each in (grad, output, saved, query))
            of_queries, of_keys, of_values = self.kernel.backward(
                *own, block.gather(key), block.gather(value), self._mask(block), options
            )
            grad_query[block.queries] = of_queries.transpose(0, 1)
            grad_key.index_add_(1, block.keys, of_keys.float())
            grad_value.index_add_(1, block.keys, of_values.float())
        grad_key, grad_value = (each.to(grad_query.dtype).transpose(0, 1) for each in (grad_key, grad_value))
        return grad_query, grad_key.contiguous(), grad_value.contiguous()

    def _with_options(
        self, settings: KernelOptions, saved: Tensor, key_heads: int
    ) -> Iterator[tuple[Block, KernelOptions]]:
        """Each block with its own seed, and with its part of `saved` if its probabilities are kept."""
        is_log_sum_exp = saved.shape[1] == self._nodes.shape[1]
        free = saved[:0, 0] if is_log_sum_exp else saved.view(-1)
        for index, block in enumerate(self.blocks):
            size, kept = len(saved) * (block.queries.stop - block.queries.start) * len(block.keys), None
            if size <= len(free):
                kept, free = free[:size].view(key_heads, -1, len(block.keys)), free[size:]
            yield block, settings._replace(seed=settings.seed + index, kept=kept)

    def _by_head(self, *states: Tensor) -> list[Tensor]:
        return [each.to(self._dtype).contiguous().transpose(0, 1) for each in states]

    def _block(self, shape: TreeShape, queries: slice) -> Block:
        keys = shape.keys(queries, self._window)
        seen_by_all = (keys < queries.start) & (shape.subtree_ends[keys] >= queries.stop)
        if self._window:
            seen_by_all &= shape.positions[keys] > shape.positions[queries].max() - self._window
        padding = -len(keys) % _KEY_MULTIPLE
        unmasked = 0 if self.kernel.needs_whole_mask else int(seen_by_all.argmin())
        return Block(
            queries,
            to_device(torch.from_numpy(np.pad(keys, (0, padding))), self._nodes.device),
            padding,
            unmasked,
        )

    def _mask(self, block: Block) -> Tensor:
        """The block's additive mask, as [queries, keys after the unmasked ones]."""
        if block.mask is not None:
            return block.mask
        query, query_position, _ = self._nodes[:, block.queries, None]
        key, key_position, subtree_end = block.gather(self._nodes)[:, block.unmasked :]
        hidden = (key > query) | (query >= subtree_end)
        if self._window:
            hidden |= key_position <= query_position - self._window
        hidden[:, hidden.shape[1] - block.padding :] = True
        dtype = self._dtype if self.kernel.needs_whole_mask else torch.float32  # that of the scores
        mask = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
        if mask.nbytes <= self._room:
            block.mask, self._room = mask, self._room - mask.nbytes
        return mask


def _cut(shape: TreeShape, size: int) -> list[slice]:
    """Cut the nodes into blocks of at most `size`, where chains end if possible, which wastes least."""
    starts = [0]
    for chain in shape.chains():
        length = chain.stop - chain.start
        if chain.stop - starts[-1] > size and chain.start > starts[-1]:
            starts.append(chain.start)
        parts = -(-length // size)
        starts += [chain.start + length * part // parts for part in range(1, parts)]
    return [slice(start, stop) for start, stop in pairwise([*starts, len(shape.positions)])]
