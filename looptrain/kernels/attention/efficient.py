"""PyTorch's memory-efficient kernel, for fp32 and for GPUs without the flash kernel, such as the T4.

It has the interface of flash.py. The kernel itself takes no grouped heads, and pads its log-sum-exp.
"""

from typing import Any

import torch
from torch import Tensor

from looptrain.kernels.attention.sequences import Sequences

PADS_SEQUENCES = True  # backward takes scratch memory as if every sequence were as long as the longest
_NO_MASK, _CAUSAL_FROM_THE_END = 0, 2
_SUM_ALIGNMENT = 32


def has_efficient_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def forward(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the scores' log-sum-exp as [heads, tokens]."""
    output, padded, *_ = torch.ops.aten._efficient_attention_forward(
        *_with_equal_heads(query, key, value),
        None,
        *sequences.bounds,
        compute_log_sumexp=True,
        seqlen_k=sequences.key_counts,
        **_options(sequences, scale),
    )
    sequence, place = sequences.places
    return output[0], padded[sequence, :, place].T.contiguous()


def backward(
    grad: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    scale: float,
) -> Any:
    """The gradients of the queries, keys and values."""
    length = sequences.max_queries + -sequences.max_queries % _SUM_ALIGNMENT
    padded = log_sum_exp.new_full((len(sequences.query_starts) - 1, len(log_sum_exp), length), torch.inf)
    sequence, place = sequences.places
    padded[sequence, :, place] = log_sum_exp.T
    unused = torch.empty((), dtype=torch.long)  # dropout's seed and offset
    of_query, of_key, of_value, _ = torch.ops.aten._efficient_attention_backward(
        grad[None],
        *_with_equal_heads(query, key, value),
        None,
        output[None],
        *sequences.bounds,
        padded,
        philox_seed=unused,
        philox_offset=unused,
        bias_requires_grad=False,
        **_options(sequences, scale),
    )
    return of_query[0], *(each[0].unflatten(1, (key.shape[1], -1)).sum(2) for each in (of_key, of_value))


def _with_equal_heads(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """As a batch of one, with a key and a value for each head of the queries."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return [query[None], key[None], value[None]]


def _options(sequences: Sequences, scale: float) -> dict[str, Any]:
    return {
        "dropout_p": 0.0,
        "custom_mask_type": _CAUSAL_FROM_THE_END if sequences.is_causal else _NO_MASK,
        "window_size": sequences.window or None,
        "scale": scale,
    }
