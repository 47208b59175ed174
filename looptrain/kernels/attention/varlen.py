"""Tree attention on a GPU's variable-length kernel: each chain of nodes is one sequence of a call.

A chain is a run of nodes in which each is the child of the one before. The kernel aligns a sequence's last
query with its last key, so a chain sees all the ancestors whose keys are placed before its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import Indices, TreeShape
from looptrain.kernels.attention.block_kernels import KernelOptions
from looptrain.kernels.attention.varlen_kernels import VARLEN_KERNELS, Qkv, Sequences
from looptrain.kernels.linear import concatenated
from looptrain.kernels.tree_scope import on_device

Chain = tuple[slice, Indices]  # the nodes of its queries, and the nodes of its keys


def most_keys(nodes: int) -> int:
    """The keys that one call may copy, since each chain needs its own copy of its ancestors' keys.

    A small tree gets two for each node, which saves calls. In a large one, memory matters more.
    """
    return max(nodes, min(2 * nodes, 2**15))


@dataclass(frozen=True)
class _KernelCall:
    """Neighbouring chains, the unbranched runs of tokens in the tree, that go to the kernel together."""

    queries: slice
    keys: Tensor | None  # None if no chain has ancestors, so that the keys are the queries' own nodes
    sequences: Sequences

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> Qkv:
        def gather(states: Tensor) -> Tensor:
            return states[self.queries] if self.keys is None else states.index_select(0, self.keys)

        return [each.contiguous() for each in (query[self.queries], gather(key), gather(value))]


class VarlenPlan:
    """The kernel calls that attend along one tree."""

    def __init__(self, shape: TreeShape, window: int, device: torch.device, kernel: str) -> None:
        self._kernel = VARLEN_KERNELS[kernel]
        groups: list[list[Chain]] = [[]]
        total = longest = 0
        for chain in shape.chains():
            keys = shape.keys(chain, window)
            total, longest = total + len(keys), max(longest, len(keys))
            size = longest * (len(groups[-1]) + 1) if self._kernel.pads_sequences else total
            if size > most_keys(len(shape.positions)):
                groups.append([])
                total = longest = len(keys)
            groups[-1].append((chain, keys))
        self.calls = [_call(group, window, device) for group in groups]

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, settings: KernelOptions
    ) -> tuple[Tensor, Tensor]:
        results = [
            self._kernel.forward(call.inputs(query, key, value), call.sequences, settings.scale)
            for call in self.calls
        ]
        outputs, log_sum_exps = zip(*results, strict=True)
        return concatenated(outputs, 0), concatenated(log_sum_exps, 1)

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], settings: KernelOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, log_sum_exp, query, key, value = saved

        def gradients(call: _KernelCall) -> Any:
            outputs = grad[call.queries], output[call.queries], log_sum_exp[:, call.queries]
            inputs = call.inputs(query, key, value)
            return self._kernel.backward(*outputs, inputs, call.sequences, settings.scale)

        if len(self.calls) == 1 and self.calls[0].keys is None:
            return gradients(self.calls[0])
        # A shared key gets a gradient from every chain below it, and 16 bits would round the small ones away.
        totals = [states.new_zeros(states.shape, dtype=torch.float32) for states in (key, value)]
        grad_queries = []
        for call in self.calls:
            grad_query, *parts = gradients(call)
            grad_queries.append(grad_query)
            for total, part in zip(totals, parts, strict=True):
                if call.keys is None:
                    total[call.queries].add_(part)
                else:
                    total.index_add_(0, call.keys, part.float())
        return concatenated(grad_queries, 0), totals[0].to(key.dtype), totals[1].to(value.dtype)


def _call(chains: list[Chain], window: int, device: torch.device) -> _KernelCall:
    queries, keys = [chain.stop - chain.start for chain, _ in chains], [len(nodes) for _, nodes in chains]
    starts = (np.cumsum([0, *counts], dtype=np.int32) for counts in (queries, keys))
    query_starts, key_starts = (on_device(each, device) for each in starts)
    return _KernelCall(
        slice(chains[0][0].start, chains[-1][0].stop),
        None if keys == queries else on_device(np.concatenate([nodes for _, nodes in chains]), device),
        Sequences(sum(queries), query_starts, key_starts, max(queries), max(keys), window=window),
    )
