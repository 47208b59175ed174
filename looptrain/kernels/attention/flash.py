"""PyTorch's variable-length flash kernel. States are [tokens, heads, width].

These are the two operators behind `torch.nn.attention.varlen.varlen_attn`. Calling them directly lets
backward gather the keys again, where that function would keep every chain's copy of them.
"""

from typing import Any

import torch
from torch import Tensor

from looptrain.kernels.attention.sequences import Sequences

MAX_HEAD_WIDTH = 256
PADS_SEQUENCES = False


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.version.hip is None  # ROCm's kernel lays its log-sum-exp out differently
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def forward(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the scores' log-sum-exp as [heads, tokens]."""
    output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        *sequences.bounds,
        return_debug_mask=False,
        seqused_k=sequences.key_counts,
        **_options(sequences, scale),
    )
    return output, log_sum_exp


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
    return torch.ops.aten._flash_attention_backward(
        grad,
        query,
        key,
        value,
        output,
        log_sum_exp.contiguous(),
        *sequences.bounds,
        rng_state=query.new_empty(2, dtype=torch.uint64),  # read only under dropout
        unused=query.new_empty(0, dtype=torch.float32),
        **_options(sequences, scale),
    )


def _options(sequences: Sequences, scale: float) -> dict[str, Any]:
    return {
        "dropout_p": 0.0,
        # With a window, its right edge of 0 makes it causal, as in `varlen_attn`.
        "is_causal": sequences.is_causal and not sequences.window,
        "window_size_left": sequences.window - 1,
        "window_size_right": 0 if sequences.is_causal else -1,
        "scale": scale,
    }
