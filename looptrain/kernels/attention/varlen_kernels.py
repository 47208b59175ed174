"""PyTorch's two GPU kernels for sequences of varying lengths. States are [tokens, heads, width].

Their operators are called directly, so that backward can gather the keys again. The public `varlen_attn`
would keep every chain's copy of them, and its arguments differ between versions.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

MAX_FLASH_HEAD_WIDTH = 256
_NO_MASK, _CAUSAL_FROM_THE_END = 0, 2  # the efficient kernel's types of mask
_LOG_SUM_EXP_ALIGNMENT = 32
Qkv = list[Tensor]  # the queries, keys and values


@dataclass(frozen=True)
class Sequences:
    """Where each sequence lies in a tensor that holds several, one after the other."""

    queries: int  # in all sequences together
    query_starts: Tensor  # int32: where each sequence starts, and then where the last one ends
    key_starts: Tensor
    max_queries: int
    max_keys: int
    key_counts: Tensor | None = None  # int32; without it, a sequence's keys end where the next one's start
    # A causal sequence's last query lines up with its last key. Otherwise every query sees every key.
    is_causal: bool = True
    window: int = 0  # the sliding window, which counts the query itself; 0 for none

    @property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """The offsets and maximum lengths, in the order in which both kernels take them."""
        return self.query_starts, self.key_starts, self.max_queries, self.max_keys

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """For each query, the index of its sequence and its index within that sequence."""
        queries = torch.arange(self.queries, dtype=torch.int32, device=self.query_starts.device)
        sequence = torch.searchsorted(self.query_starts[1:], queries, right=True)
        return sequence, (queries - self.query_starts[sequence]).long()


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.version.hip is None  # ROCm's kernel lays its log-sum-exp out differently
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def has_efficient_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


class Flash:
    """Flash attention, for 16 bits on GPUs of compute capability 8 or more."""

    pads_sequences = False

    def forward(self, qkv: Qkv, sequences: Sequences, scale: float) -> tuple[Tensor, Tensor]:
        """The output, and the scores' log-sum-exp as [heads, tokens]."""
        output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            *qkv,
            *sequences.bounds,
            return_debug_mask=False,
            seqused_k=sequences.key_counts,
            **self._options(sequences, scale),
        )
        return output, log_sum_exp

    def backward(
        self, grad: Tensor, output: Tensor, log_sum_exp: Tensor, qkv: Qkv, sequences: Sequences, scale: float
    ) -> Any:
        """The gradients of the queries, keys and values."""
        return torch.ops.aten._flash_attention_backward(
            grad,
            *qkv,
            output,
            log_sum_exp.contiguous(),
            *sequences.bounds,
            rng_state=qkv[0].new_empty(2, dtype=torch.uint64),  # read only under dropout
            unused=qkv[0].new_empty(0, dtype=torch.float32),
            **self._options(sequences, scale),
        )

    def _options(self, sequences: Sequences, scale: float) -> dict[str, Any]:
        return {
            "dropout_p": 0.0,
            # With a window, its right edge of 0 makes it causal, as in `varlen_attn`.
            "is_causal": sequences.is_causal and not sequences.window,
            "window_size_left": sequences.window - 1,
            "window_size_right": 0 if sequences.is_causal else -1,
            "scale": scale,
        }


class Efficient:
    """Memory-efficient attention, for fp32 and for GPUs without flash attention, such as the T4.

    It has the interface of `Flash`. The operator itself takes no grouped heads, and pads its log-sum-exp.
    """

    pads_sequences = True  # backward takes scratch memory as if every sequence were as long as the longest

    def forward(self, qkv: Qkv, sequences: Sequences, scale: float) -> tuple[Tensor, Tensor]:
        output, padded, *_ = torch.ops.aten._efficient_attention_forward(
            *_with_equal_heads(*qkv),
            None,
            *sequences.bounds,
            compute_log_sumexp=True,
            seqlen_k=sequences.key_counts,
            **self._options(sequences, scale),
        )
        sequence, place = sequences.places
        return output[0], padded[sequence, :, place].T.contiguous()

    def backward(
        self, grad: Tensor, output: Tensor, log_sum_exp: Tensor, qkv: Qkv, sequences: Sequences, scale: float
    ) -> Any:
        length = sequences.max_queries + -sequences.max_queries % _LOG_SUM_EXP_ALIGNMENT
        padded = log_sum_exp.new_full((len(sequences.query_starts) - 1, len(log_sum_exp), length), torch.inf)
        sequence, place = sequences.places
        padded[sequence, :, place] = log_sum_exp.T
        unused = torch.empty((), dtype=torch.long)  # dropout's seed and offset
        grad_query, *repeated, _ = torch.ops.aten._efficient_attention_backward(
            grad[None],
            *_with_equal_heads(*qkv),
            None,
            output[None],
            *sequences.bounds,
            padded,
            philox_seed=unused,
            philox_offset=unused,
            bias_requires_grad=False,
            **self._options(sequences, scale),
        )
        return grad_query[0], *(each[0].unflatten(1, (qkv[1].shape[1], -1)).sum(2) for each in repeated)

    def _options(self, sequences: Sequences, scale: float) -> dict[str, Any]:
        return {
            "dropout_p": 0.0,
            "custom_mask_type": _CAUSAL_FROM_THE_END if sequences.is_causal else _NO_MASK,
            "window_size": sequences.window or None,
            "scale": scale,
        }


def _with_equal_heads(query: Tensor, key: Tensor, value: Tensor) -> Qkv:
    """The states as a batch of one, with keys and values repeated for each query head."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return [query[None], key[None], value[None]]


VARLEN_KERNELS: dict[str, Flash | Efficient] = {"flash": Flash(), "efficient": Efficient()}
