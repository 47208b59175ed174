"""The flash kernel's two operators on a CPU, by their contract. PyTorch checks the calls' signatures."""

from contextlib import contextmanager
from unittest.mock import patch

import torch


def plain_attention(query, key, value, scale, left=None, softcap=None, sinks=None):
    """[heads, tokens, width]. The last query lines up with the last key, and sees `left` keys before it."""
    scores = _scores(query, key, scale, left, softcap)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, query.shape[1], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[1]] @ value.repeat_interleave(len(query) // len(key), 0)


def _scores(query, key, scale, left, softcap=None):
    scores = query @ key.repeat_interleave(len(query) // len(key), 0).mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.arange(key.shape[1] - query.shape[1], key.shape[1])[:, None] - torch.arange(key.shape[1])
    hidden = (distance < 0) | (distance > (key.shape[1] if left is None else left))
    return scores.masked_fill(hidden.to(scores.device), -torch.inf)


def _attend(query, key, value, starts_q, starts_k, most_q, most_k, dropout, causal, **options):
    assert starts_q.dtype == starts_k.dtype == torch.int32
    assert (starts_q[0], starts_q[-1], starts_k[0], starts_k[-1]) == (0, len(query), 0, len(key))
    assert (most_q, most_k) == (starts_q.diff().max(), starts_k.diff().max())
    assert starts_q.diff().min() > 0 and options["window_size_right"] == 0 and dropout == 0
    assert all(states.is_contiguous() for states in (query, key, value))
    assert causal == (options["window_size_left"] == -1)  # as `varlen_attn` has it
    left = None if causal else options["window_size_left"]
    parts = [
        states.float().transpose(0, 1).split(starts.diff().tolist(), dim=1)
        for states, starts in ((query, starts_q), (key, starts_k), (value, starts_k))
    ]
    runs = list(zip(*parts, strict=True))
    output = torch.cat([plain_attention(*run, options["scale"], left) for run in runs], 1).transpose(0, 1)
    sums = torch.cat([_scores(*run[:2], options["scale"], left).logsumexp(-1) for run in runs], 1)
    return output.to(query.dtype).contiguous(), sums


@contextmanager
def flash_on_cpu():
    """Makes the CPU pass for a device with the kernel. Yields how many keys each forward call got."""
    calls = []

    def forward(query, key, *arguments, **options):
        calls.append(len(key))
        return *_attend(query, key, *arguments[:-1], **options), *[torch.empty(0)] * 3

    def backward(grad, query, key, value, output, sums, *arguments, **options):
        *sequences, rng_state, _ = arguments
        assert (rng_state.dtype, rng_state.shape) == (torch.uint64, (2,)) and sums.is_contiguous()
        # The real kernel takes the probabilities as exp(score - sums), and subtracts sum(grad * output) from
        # their gradient. That is the gradient of this number, whatever `output` and `sums` it is given.
        along = (grad.float() * output).sum(-1).T

        def objective(*states):
            own_output, own_sums = _attend(*states, *sequences, **options)
            return ((own_sums - sums).exp() * ((grad.float() * own_output).sum(-1).T - along)).sum()

        return torch.func.grad(objective, (0, 1, 2))(query, key, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    try:
        with patch("looptrain.kernels.attention.flash.has_flash_kernel", lambda *_: True):
            yield calls
    finally:
        library._destroy()
