"""Tree attention by PyTorch's flash kernel: each chain of nodes is one sequence of a variable-length call.

The kernel aligns a chain's last query with its last key, so ancestors placed before the chain are all seen.
These are the two operators behind `torch.nn.attention.varlen.varlen_attn`. Calling them directly lets
backward gather the keys again, where that function would keep every chain's copy of them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import Indices, TreeShape
from looptrain.kernels.attention.block_kernels import KernelOptions

# Each chain needs its own copy of its ancestors' keys. A call copies at most this many keys per tree node.
KEYS_PER_NODE = 2
MAX_HEAD_WIDTH = 256


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.version.hip is None  # ROCm's kernel lays its log-sum-exp out differently
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


@dataclass(frozen=True)
class Call:
    """Neighbouring chains that go to the kernel together."""

    queries: slice
    keys: Tensor | None  # None if no chain has ancestors, so that the keys are the queries' own nodes
    sequences: tuple[Tensor, Tensor, int, int]  # each chain's start in queries and keys; the longest ones

    def gather(self, states: Tensor) -> Tensor:
        return states[self.queries].contiguous() if self.keys is None else states.index_select(0, self.keys)


class FlashPlan:
    """One tree's calls of the flash kernel."""

    def __init__(self, shape: TreeShape, window: int, device: torch.device) -> None:
        groups: list[list[tuple[slice, Indices]]] = []
        room = 0
        for chain in shape.chains():
            keys = shape.keys(chain, window)
            if len(keys) > room:
                groups.append([])
                room = KEYS_PER_NODE * len(shape.positions)
            groups[-1].append((chain, keys))
            room -= len(keys)
        self.calls = [_call(group, device) for group in groups]
        self._is_causal = (
            not window
        )  # with a window, its right edge of 0 makes it causal, as in `varlen_attn`
        self._window = {"window_size_left": window - 1, "window_size_right": 0}

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, settings: KernelOptions
    ) -> tuple[Tensor, Tensor]:
        outputs, log_sum_exps = [], []
        for call in self.calls:
            output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
                query[call.queries].contiguous(),
                call.gather(key),
                call.gather(value),
                *call.sequences,
                dropout_p=0.0,
                is_causal=self._is_causal,
                return_debug_mask=False,
                scale=settings.scale,
                **self._window,
            )
            outputs.append(output)
            log_sum_exps.append(log_sum_exp)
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
            return torch.ops.aten._flash_attention_backward(
                grad[call.queries],
                query[call.queries].contiguous(),
                call.gather(key),
                call.gather(value),
                output[call.queries],
                log_sum_exp[:, call.queries].contiguous(),
                *call.sequences,
                dropout_p=0.0,
                is_causal=self._is_causal,
                rng_state=query.new_zeros(2, dtype=torch.uint64),  # read only under dropout
                unused=query.new_empty(0, dtype=torch.float32),
                scale=settings.scale,
                **self._window,
            )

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
                    total[call.queries] += part
                else:
                    total.index_add_(0, call.keys, part.float())
        return _joined(grad_queries, 0), totals[0].to(key.dtype), totals[1].to(value.dtype)


def _call(chains: list[tuple[slice, Indices]], device: torch.device) -> Call:
    queries, keys = [chain.stop - chain.start for chain, _ in chains], [len(nodes) for _, nodes in chains]
    query_starts, key_starts = (
        to_device(torch.tensor(np.cumsum([0, *counts]), dtype=torch.int32), device)
        for counts in (queries, keys)
    )
    gathered = torch.from_numpy(np.concatenate([nodes for _, nodes in chains]))
    return Call(
        slice(chains[0][0].start, chains[-1][0].stop),
        None if keys == queries else to_device(gathered, device),
        (query_starts, key_starts, max(queries), max(keys)),
    )


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
