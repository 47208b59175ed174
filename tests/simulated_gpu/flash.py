"""Flash attention 2 over packed sequences, after `mha_varlen_fwd` and `mha_varlen_bwd` in flash_api.cpp."""

import torch

from tests.simulated_gpu import attention
from tests.simulated_gpu.state import HALF, card, counts, require


def _checked(query, key, value, starts_q, starts_k, most_q, most_k, dropout, used_k=None):
    states = query, key, value
    require(card.capability >= (8, 0), "FlashAttention needs compute capability 8")
    require(starts_q is not None and not dropout, "FlashAttention is simulated with offsets and no dropout")
    require(query.dim() == key.dim() == 3, "FlashAttention takes [tokens, heads, width] with offsets")
    rules = {
        "takes fp16 or bf16": query.dtype in HALF and query.dtype == key.dtype == value.dtype,
        "takes heads of at most 256, a multiple of 8": query.shape[2] <= 256 and query.shape[2] % 8 == 0,
        "takes heads of one width": key.shape == value.shape and key.shape[2] == query.shape[2],
        "needs the keys' heads to divide the queries'": query.shape[1] % key.shape[1] == 0,
        "needs a contiguous last dimension": all(each.stride(-1) == 1 for each in states),
        "reads addresses that are aligned to 16 bytes": all(attention.is_aligned(each, 8) for each in states),
    }
    for rule, holds in rules.items():
        require(holds, f"FlashAttention {rule}")
    found = attention.sequences(starts_q, starts_k, used_k, query, key)
    require(
        all(each.queries <= most_q and each.keys <= most_k for each in found),
        "a sequence is longer than max_q or max_k: the real kernel would skip part of it",
    )
    return found


def _mask(causal, left, right):
    left, right = (None if limit is None or limit < 0 else limit for limit in (left, right))
    return attention.Mask(left, 0 if causal else right, from_the_end=True)


def forward(
    query,
    key,
    value,
    starts_q,
    starts_k,
    most_q,
    most_k,
    dropout,
    causal,
    debug,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
    seqused_k=None,
    num_splits=None,
    **others,
):
    require(not debug and all(each is None for each in others.values()), "this option is not simulated")
    found = _checked(query, key, value, starts_q, starts_k, most_q, most_k, dropout, seqused_k)
    mask = _mask(causal and most_q > 1, window_size_left, window_size_right)
    if most_q == 1 and query.shape[1] > key.shape[1] and mask.left is None and mask.right is None:
        # The kernel then takes a group's heads as its queries, and does not read their offsets.
        require(
            len(query) == len(found) and all(each.queries == 1 for each in found),
            "with max_q = 1 and grouped heads, FlashAttention needs exactly one query in each sequence",
        )
    counts.flash_calls += 1
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    output, sums = attention.forward(query, key, value, found, mask, scale, without_keys=(0, torch.inf))
    state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return torch.empty_like(query).copy_(output), sums, state, unused, query.new_empty(0)


def backward(
    grad,
    query,
    key,
    value,
    output,
    sums,
    starts_q,
    starts_k,
    most_q,
    most_k,
    dropout,
    causal,
    state,
    unused,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
):
    found = _checked(query, key, value, starts_q, starts_k, most_q, most_k, dropout)
    require(
        all((each.shape, each.dtype) == (query.shape, query.dtype) for each in (grad, output)),
        "FlashAttention needs the output and its gradient in the queries' shape and dtype",
    )
    require(
        sums.shape == (query.shape[1], len(query)) and sums.dtype == torch.float32 and sums.is_contiguous(),
        "FlashAttention reads the log-sum-exp as contiguous fp32 of [heads, tokens]",
    )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    mask = _mask(causal, window_size_left, window_size_right)
    return attention.backward(grad, query, key, value, output, sums, found, mask, scale)
