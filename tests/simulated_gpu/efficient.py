"""Memory-efficient attention over packed sequences.

After attention.cu and attention_backward.cu, and kernel_forward.h and kernel_backward.h in mem_eff_attention.
"""

import torch

from tests.simulated_gpu import attention
from tests.simulated_gpu.state import HALF, card, counts, require

_NO_MASK, _FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = range(3)


def _padded(length):
    return -(-length // 32) * 32


def _alignment(dtype):
    return 8 if dtype in HALF else 4 if card.capability >= (8, 0) else 1


def _checked(query, key, value, bias, starts_q, starts_k, most_q, dropout, used_k=None):
    states = query, key, value
    require(
        starts_q is not None and starts_k is not None and bias is None and not dropout,
        "efficient attention is simulated with offsets, and without a bias or dropout",
    )
    require(
        all(each.dim() == 4 and len(each) == 1 for each in states),
        "efficient attention takes [1, tokens, heads, width] with offsets",
    )
    rules = {
        "needs max_seqlen_q": most_q is not None,
        "takes one of fp32, fp16 and bf16": query.dtype in (torch.float32, *HALF)
        and query.dtype == key.dtype == value.dtype,
        "has no kernel for bf16 below compute capability 8": query.dtype != torch.bfloat16
        or card.capability >= (8, 0),
        "needs equal numbers of heads": query.shape[2] == key.shape[2] == value.shape[2],
        "needs a value for each key": key.shape[1] == value.shape[1],
        "needs queries and keys of one width": query.shape[3] == key.shape[3],
        "needs a contiguous last dimension": all(each.stride(-1) == 1 for each in states),
        "needs aligned heads": all(attention.is_aligned(each, _alignment(query.dtype)) for each in states),
    }
    for rule, holds in rules.items():
        require(holds, f"efficient attention {rule}")
    found = attention.sequences(starts_q, starts_k, used_k, query[0], key[0])
    require(len(found) < 2**16, "CUDA error: invalid configuration argument: a grid has 65,535 sequences")
    require(
        all(each.queries <= most_q for each in found),
        "a sequence is longer than max_seqlen_q: the real kernel would skip part of it",
    )
    return found


def _mask(kind, window):
    """The window counts the query's own key."""
    require(kind in (_NO_MASK, _FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT), "invalid value for `custom_mask_type`")
    left = window - 1 if window and window > 0 else None
    require(left is None or kind != _NO_MASK, "a window needs a causal `custom_mask_type`")
    return attention.Mask(left, None if kind == _NO_MASK else 0, kind == _FROM_BOTTOM_RIGHT)


def forward(
    query,
    key,
    value,
    bias,
    starts_q,
    starts_k,
    most_q,
    most_k,
    dropout,
    kind,
    with_sums=False,
    *,
    scale=None,
    seqlen_k=None,
    window_size=None,
):
    found = _checked(query, key, value, bias, starts_q, starts_k, most_q, dropout, seqlen_k)
    counts.efficient_calls += 1
    scale, mask = query.shape[-1] ** -0.5 if scale is None else scale, _mask(kind, window_size)
    # Without keys the output may stay unwritten, and the log-sum-exp is 0, as if the keys had some weight.
    output, sums = attention.forward(query[0], key[0], value[0], found, mask, scale, (torch.nan, 0))
    padded = torch.full((len(found), query.shape[2], _padded(most_q) * with_sums), torch.nan)
    if with_sums:
        place, lengths = torch.arange(padded.shape[2]), starts_q.diff()[:, None]
        by_token = padded.transpose(1, 2)
        by_token[place < _padded(lengths)] = torch.inf
        by_token[place < lengths] = sums.T[found[0].first : found[-1].first + found[-1].queries]
    seed, offset = (torch.zeros((), dtype=torch.int64) for _ in range(2))
    return output[None], padded, seed, offset, most_q, most_k or 0


def backward(
    grad,
    query,
    key,
    value,
    bias,
    output,
    starts_q,
    starts_k,
    most_q,
    most_k,
    padded,
    dropout,
    seed,
    offset,
    kind,
    bias_requires_grad,
    *,
    scale=None,
    num_splits_key=None,
    window_size=None,
    shared_storage_dqdkdv=False,
):
    require(not bias_requires_grad and not shared_storage_dqdkdv, "this option is not simulated")
    found = _checked(query, key, value, bias, starts_q, starts_k, most_q, dropout)
    mask, shape = _mask(kind, window_size), (*query.shape[:3], value.shape[3])
    require(0 < most_q <= query.shape[1] and 0 < most_k <= key.shape[1], "Invalid max_seqlen_q or _k")
    require(all(each.keys <= most_k for each in found), "a sequence is longer than max_seqlen_k")
    require(
        all((each.shape, each.dtype) == (shape, query.dtype) for each in (grad, output))
        and output.is_contiguous(),
        "efficient attention needs a contiguous output, and its gradient, in the queries' dtype",
    )
    require(
        padded.dtype == torch.float32
        and padded.shape[:-1] == (len(found), query.shape[2])
        and padded.shape[2] >= _padded(max(each.queries for each in found))
        and padded.stride(2) == 1
        and attention.is_aligned(padded, 8),
        "efficient attention reads the log-sum-exp as aligned fp32 of [sequences, heads, a multiple of 32]",
    )
    # The backward kernel places the window's left edge from the top left, whatever the mask's type.
    require(
        mask.left is None
        or not mask.from_the_end
        or all(
            each.queries in (0, each.keys) or max(each.queries, each.keys) <= window_size for each in found
        ),
        "a window over unequal numbers of queries and keys gives wrong gradients in the real kernel",
    )
    place, lengths = torch.arange(padded.shape[2]), starts_q.diff()[:, None]
    by_token = padded.transpose(1, 2)
    require(
        by_token[(place >= lengths) & (place < _padded(lengths))].neg().exp().isfinite().all(),
        "the real kernel reads each log-sum-exp's padding up to a multiple of 32, which should be inf",
    )
    sums = torch.full(query.shape[1:3], torch.nan)
    sums[found[0].first : found[-1].first + found[-1].queries] = by_token[place < lengths]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    grads = attention.backward(grad[0], query[0], key[0], value[0], output[0], sums.T, found, mask, scale)
    return *(each[None] for each in grads), None
