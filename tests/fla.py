"""The recurrences one token at a time, and flash-linear-attention's kernel on a CPU, by its contract."""

import sys
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import torch


def step_by_step(query, key, value, log_decay, beta=None, state=None):
    """One row of [tokens, heads, ...]. Returns the outputs and the last state."""
    query, key = (each.repeat_interleave(value.shape[1] // each.shape[1], 1) for each in (query, key))
    state = value.new_zeros(*key.shape[1:], value.shape[2]) if state is None else state
    outputs = []
    for token, written in enumerate(value):
        state = state * log_decay[token].exp()[:, None, None]
        if beta is not None:
            written = beta[token][:, None] * (written - torch.einsum("hk,hkv->hv", key[token], state))
        state = state + key[token][:, :, None] * written[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query[token], state))
    return torch.stack(outputs), state


def _kernel(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens):
    assert len(q) == 1 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3]
    assert cu_seqlens.dtype == torch.int64 and cu_seqlens.diff().min() > 0 and cu_seqlens[-1] == q.shape[1]
    assert initial_state is None or len(initial_state) == len(cu_seqlens) - 1
    dtype, (q, k, v, g, beta) = v.dtype, (each[0].float() for each in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    runs = [
        step_by_step(
            *(each[start:stop] for each in (q * q.shape[-1] ** -0.5, k, v, g, beta)),
            None if initial_state is None else initial_state[number],
        )
        for number, (start, stop) in enumerate(pairwise(cu_seqlens.tolist()))
    ]
    outputs, states = zip(*runs, strict=True)
    return torch.cat(outputs)[None].to(dtype), torch.stack(states) if output_final_state else None


@contextmanager
def fla_on_cpu(kernel=_kernel):
    """Makes the CPU pass for a GPU on which the package is installed."""
    name = "fla.ops.gated_delta_rule"
    sys.modules[name] = SimpleNamespace(chunk_gated_delta_rule=kernel)
    try:
        with patch.multiple(
            "looptrain.kernels.recurrence.fla", suits_fla=lambda *_: True, has_fla=lambda: True
        ):
            yield
    finally:
        del sys.modules[name]
