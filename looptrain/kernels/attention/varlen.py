"""Tree attention by a GPU's variable-length kernel: each chain of nodes is one sequence of a call.

The kernel aligns a chain's last query with its last key, so ancestors placed before the chain are all seen.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import Indices, TreeShape
from looptrain.kernels.attention import efficient, flash
from looptrain.kernels.attention.block_kernels import KernelOptions
from looptrain.kernels.attention.sequences import Sequences

VARLEN_KERNELS: dict[str, Any] = {"flash": flash, "efficient": efficient}
# Each chain needs its own copy of its ancestors' keys. A call copies at most this many keys per tree node.
KEYS_PER_NODE = 2
Chain = tuple[slice, Indices]  # its nodes, and those of its keys


@dataclass(frozen=True)
class Call:
    """Neighbouring chains that go to the kernel together."""

    queries: slice
    keys: Tensor | None  # None if no chain has ancestors, so that the keys are the queries' own nodes
    sequences: Sequences

    def states(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        def gather(states: Tensor) -> Tensor:
            return states[self.queries] if self.keys is None else states.index_select(0, self.keys)

        return [each.contiguous() for each in (query[self.queries], gather(key), gather(value))]


class VarlenPlan:
    """One tree's calls of the kernel."""

    def __init__(self, shape: TreeShape, window: int, device: torch.device, kernel: str) -> None:
        self._kernel = VARLEN_KERNELS[kernel]
        groups: list[list[Chain]] = [[]]
        total = longest = 0
        for chain in shape.chains():
            keys = shape.keys(chain, window)
            total, longest = total + len(keys), max(longest, len(keys))
            size = longest * (len(groups[-1]) + 1) if self._kernel.PADS_SEQUENCES else total
            if size > KEYS_PER_NODE * len(shape.positions):
                groups.append([])
                total = longest = len(keys)
            groups[-1].append((chain, keys))
        self.calls = [_call(group, window, device) for group in groups]

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, settings: KernelOptions
    ) -> tuple[Tensor, Tensor]:
        results = [
            self._kernel.forward(*call.states(query, key, value), call.sequences, settings.scale)
            for call in self.calls
        ]
        outputs, log_sum_exps = zip(*results, strict=True)
        return _joined(outputs, 0), _joined(log_sum_exps, 1)

    def backward(
        self,
        grad: Tensor,
        output: Tensor,
        log_sum_exp: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        settings: KernelOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        def gradients(call: Call) -> Any:
            of_output = grad[call.queries], output[call.queries], log_sum_exp[:, call.queries]
            states = call.states(query, key, value)
            return self._kernel.backward(*of_output, *states, call.sequences, settings.scale)

        if len(self.calls) == 1 and self.calls[0].keys is None:
            grad_query, grad_key, grad_value = gradients(self.calls[0])
            return grad_query, grad_key, grad_value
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
        return _joined(grad_queries, 0), totals[0].to(key.dtype), totals[1].to(value.dtype)


def _call(chains: list[Chain], window: int, device: torch.device) -> Call:
    queries, keys = [chain.stop - chain.start for chain, _ in chains], [len(nodes) for _, nodes in chains]
    query_starts, key_starts = (
        to_device(torch.tensor(np.cumsum([0, *counts]), dtype=torch.int32), device)
        for counts in (queries, keys)
    )
    gathered = torch.from_numpy(np.concatenate([nodes for _, nodes in chains]))
    return Call(
        slice(chains[0][0].start, chains[-1][0].stop),
        None if keys == queries else to_device(gathered, device),
        Sequences(sum(queries), query_starts, key_starts, max(queries), max(keys), window=window),
    )


def _joined(parts: Any, dim: int) -> Tensor:
    joined: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return joined
