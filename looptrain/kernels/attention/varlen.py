"""Tree attention on a GPU's kernels for sequences of varying lengths. States are [tokens, heads, width].

Each chain of the tree is one sequence. The kernel aligns a sequence's last query with its last key, so a
chain sees all the ancestors whose keys are placed before its own.

The operators are called directly, so that backward can gather the keys again. The public `varlen_attn` would
keep every chain's copy of them, and its arguments differ between versions.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import Indices, TreeShape
from looptrain.kernels.attention.blocks import KernelOptions, Qkv
from looptrain.kernels.tree_scope import on_device

MAX_FLASH_HEAD_WIDTH = 256
_NO_MASK, _CAUSAL_FROM_THE_END = 0, 2  # the efficient kernel's types of mask
_LOG_SUM_EXP_ALIGNMENT = 32


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        has_efficient_kernel(device)
        and dtype != torch.float32
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def has_efficient_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # ROCm lays its log-sum-exp out differently


@dataclass(frozen=True)
class Sequences:
    """One call of a kernel: where each sequence lies in tensors that hold several, one after the other."""

    queries: int  # in all sequences together
    keys: Tensor | slice  # the nodes to take the keys from
    # Where each sequence's queries start and the last one's end, in int32; the same for the keys; then the
    # most queries and the most keys of a sequence.
    bounds: tuple[Tensor, Tensor, int, int]
    window: int = 0  # the sliding window, which counts the query itself; 0 for none
    # For decoding, each sequence's number of keys in int32. Every query then sees all of those.
    key_counts: Tensor | None = None

    @property
    def is_causal(self) -> bool:
        return self.key_counts is None


class Flash(Sequences):
    """Flash attention, for 16 bits on GPUs of compute capability 8 or more."""

    def forward(self, qkv: Qkv, options: KernelOptions) -> tuple[Tensor, Tensor]:
        """The output, and the scores' log-sum-exp as [heads, tokens]."""
        output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            *qkv, *self.bounds, return_debug_mask=False, seqused_k=self.key_counts, **self._keywords(options)
        )
        return output, log_sum_exp

    def backward(
        self, grad: Tensor, output: Tensor, log_sum_exp: Tensor, qkv: Qkv, options: KernelOptions
    ) -> Any:
        """The gradients of the queries, keys and values."""
        return torch.ops.aten._flash_attention_backward(
            grad,
            *qkv,
            output,
            log_sum_exp.contiguous(),
            *self.bounds,
            rng_state=qkv[0].new_empty(2, dtype=torch.uint64),  # read only under dropout
            unused=qkv[0].new_empty(0, dtype=torch.float32),
            **self._keywords(options),
        )

    def _keywords(self, options: KernelOptions) -> dict[str, Any]:
        return {
            "dropout_p": 0.0,
            # With a window, its right edge of 0 makes it causal, as in `varlen_attn`.
            "is_causal": self.is_causal and not self.window,
            "window_size_left": self.window - 1,
            "window_size_right": 0 if self.is_causal else -1,
            "scale": options.scale,
        }


class Efficient(Sequences):
    """Memory-efficient attention, for fp32 and for GPUs without flash attention, such as the T4.

    It has the interface of `Flash`. The operator itself takes no grouped heads, and pads its log-sum-exp.
    """

    def forward(self, qkv: Qkv, options: KernelOptions) -> tuple[Tensor, Tensor]:
        output, padded, *_ = torch.ops.aten._efficient_attention_forward(
            *_with_equal_heads(*qkv),
            None,
            *self.bounds,
            compute_log_sumexp=True,
            seqlen_k=self.key_counts,
            **self._keywords(options),
        )
        sequence, place = self._places
        return output[0], padded[sequence, :, place].T.contiguous()

    def backward(
        self, grad: Tensor, output: Tensor, log_sum_exp: Tensor, qkv: Qkv, options: KernelOptions
    ) -> Any:
        (starts, _, most_queries, _), (sequence, place) = self.bounds, self._places
        length = most_queries + -most_queries % _LOG_SUM_EXP_ALIGNMENT
        padded = log_sum_exp.new_full((len(starts) - 1, len(log_sum_exp), length), torch.inf)
        padded[sequence, :, place] = log_sum_exp.T
        unused = torch.empty((), dtype=torch.long)  # dropout's seed and offset
        grad_query, *repeated, _ = torch.ops.aten._efficient_attention_backward(
            grad[None],
            *_with_equal_heads(*qkv),
            None,
            output[None],
            *self.bounds,
            padded,
            philox_seed=unused,
            philox_offset=unused,
            bias_requires_grad=False,
            **self._keywords(options),
        )
        return grad_query[0], *(each[0].unflatten(1, (qkv[1].shape[1], -1)).sum(2) for each in repeated)

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """For each query, the index of its sequence and its index within that sequence."""
        starts = self.bounds[0]
        queries = torch.arange(self.queries, dtype=torch.int32, device=starts.device)
        sequence = torch.searchsorted(starts[1:], queries, right=True)
        return sequence, (queries - starts[sequence]).long()

    def _keywords(self, options: KernelOptions) -> dict[str, Any]:
        return {
            "dropout_p": 0.0,
            "custom_mask_type": _CAUSAL_FROM_THE_END if self.is_causal else _NO_MASK,
            "window_size": self.window or None,
            "scale": options.scale,
        }


def _with_equal_heads(query: Tensor, key: Tensor, value: Tensor) -> Qkv:
    """The states as a batch of one, with keys and values repeated for each query head."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return [query[None], key[None], value[None]]


VARLEN_KERNELS: dict[str, type[Flash | Efficient]] = {"flash": Flash, "efficient": Efficient}


def most_keys(nodes: int) -> int:
    """The keys that one call may copy, since each chain needs its own copy of its ancestors' keys.

    A small tree gets two for each node, which saves calls. In a large one, memory matters more.
    """
    return max(nodes, min(2 * nodes, 2**15))


def varlen_calls(
    shape: TreeShape, chains: list[slice], window: int, device: torch.device, kernel: str
) -> list[Flash | Efficient]:
    """Divide these chains of the tree among as few calls of the kernel as memory allows."""
    groups: list[list[tuple[int, Indices]]] = [[]]  # each chain's number of queries, and its keys
    total = longest = 0
    for chain in chains:
        keys = shape.keys(chain, window)
        total, longest = total + len(keys), max(longest, len(keys))
        # The efficient kernel's backward takes scratch memory as if every sequence were the longest.
        size = longest * (len(groups[-1]) + 1) if kernel == "efficient" else total
        if size > most_keys(len(shape.positions)):
            groups.append([])
            total = longest = len(keys)
        groups[-1].append((chain.stop - chain.start, keys))

    calls = []
    for group in groups:
        queries, keys_by_chain = zip(*group, strict=True)
        nodes, counts = np.concatenate(keys_by_chain), list(map(len, keys_by_chain))
        needs_a_copy = (np.diff(nodes) != 1).any()
        sources = on_device(nodes, device) if needs_a_copy else slice(nodes[0], nodes[-1] + 1)
        starts = [on_device(np.cumsum([0, *each], dtype=np.int32), device) for each in (queries, counts)]
        bounds = starts[0], starts[1], max(queries), max(counts)
        calls.append(VARLEN_KERNELS[kernel](sum(queries), sources, bounds, window))
    return calls
