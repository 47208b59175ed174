"""Planted faults in calls to the attention kernels. They need only `cpu_kernels`, and no card.

tests/gpu/test_operators.py checks the kernels' numbers, in a way that a real card must pass too.
"""

import pytest
import torch

from tests.simulated_gpu import cpu_kernels

aten = torch.ops.aten


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def states(tokens=6, heads=2, width=8, dtype=torch.float16):
    return torch.randn(tokens, heads, width).to(dtype)


def flash(query=None, key=None, starts=None, starts_k=None, most=6, **options):
    query, starts = states() if query is None else query, int32(0, 6) if starts is None else starts
    key, starts_k = query if key is None else key, starts if starts_k is None else starts_k
    return aten._flash_attention_forward(
        query, key, key, starts, starts_k, most, 6, 0.0, False, False, **options
    )


def efficient(query=None, key=None, starts=None, starts_k=None, most=6, kind=2, **options):
    query, starts = states() if query is None else query, int32(0, 6) if starts is None else starts
    key, starts_k = query if key is None else key, starts if starts_k is None else starts_k
    return aten._efficient_attention_forward(
        query[None], key[None], key[None], None, starts, starts_k, most, 6, 0.0, kind, True, **options
    )


def efficient_backward(queries, change=lambda sums: sums, **options):
    query, key, starts = states(queries), states(), (int32(0, queries), int32(0, 6))
    output, sums, seed, offset, *_ = efficient(query, key, *starts, **options)
    given = output, query[None], key[None], key[None], None, output, *starts, queries, 6, change(sums)
    return aten._efficient_attention_backward(*given, 0.0, seed, offset, 2, False, **options)


FAULTS = {
    "flash on a T4": ("t4", flash, "capability 8"),
    "flash in fp32": ("h100", lambda: flash(states(dtype=torch.float32)), "fp16 or bf16"),
    "a narrow head": ("h100", lambda: flash(states(width=12)), "multiple of 8"),
    "a strided last dimension": ("h100", lambda: flash(states(width=16)[..., ::2]), "contiguous last"),
    "a misaligned head": ("h100", lambda: flash(states(width=16)[..., 4:12]), "aligned"),
    "int64 offsets": ("h100", lambda: flash(starts=torch.tensor([0, 6])), "int32"),
    "too small a max_q": ("h100", lambda: flash(most=5), "longer than"),
    "keys past the end": ("h100", lambda: flash(starts_k=int32(3, 6), seqused_k=int32(4)), "outside"),
    "a decoding row without a query": (
        "h100",
        lambda: flash(states(1, 4), states(), int32(0, 0, 1), int32(0, 3, 6), most=1),
        "exactly one query",
    ),
    "efficient in bf16 on a T4": ("t4", lambda: efficient(states(dtype=torch.bfloat16)), "bf16"),
    "grouped heads": ("t4", lambda: efficient(states(heads=4), states()), "equal numbers of heads"),
    "a misaligned width": ("h100", lambda: efficient(states(width=6, dtype=torch.float32)), "aligned"),
    "int64 lengths": ("t4", lambda: efficient(seqlen_k=torch.tensor([3])), "int32"),
    "a window without a mask": ("t4", lambda: efficient(kind=0, window_size=2), "causal"),
    "a window's gradient with more keys": ("t4", lambda: efficient_backward(3, window_size=2), "wrong grad"),
    "an unpadded log-sum-exp": ("t4", lambda: efficient_backward(6, lambda sums: sums[..., :6]), "32"),
    "NaN as padding": (
        "t4",
        lambda: efficient_backward(6, lambda sums: sums.masked_fill(sums.isinf(), torch.nan)),
        "padding",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_call_outside_the_contract_is_refused(fault):
    name, call, words = FAULTS[fault]
    with cpu_kernels(name), pytest.raises(RuntimeError, match=words):
        call()


def test_what_a_kernel_does_not_write_is_nan():
    with cpu_kernels():
        output, sums, *_ = flash(starts=int32(0, 4))
        assert output[:4].isfinite().all() and output[4:].isnan().all() and sums[:, 4:].isnan().all()
        output, sums, *_ = efficient(starts=int32(0, 4, 6), starts_k=int32(0, 6, 6), most=40)
    assert output[0, :4].isfinite().all() and output[0, 4:].isnan().all() and sums.shape == (2, 2, 64)
    assert (
        sums[0, :, :4].isfinite().all() and sums[0, :, 4:32].isposinf().all() and sums[..., 32:].isnan().all()
    )


def test_the_kernels_are_counted_and_taken_back():
    with cpu_kernels() as counts:
        before = counts.flash_calls, counts.efficient_calls
        flash()
        efficient_backward(6, window_size=2)
    assert (counts.flash_calls, counts.efficient_calls) == (before[0] + 1, before[1] + 1)
    for call in flash, efficient:
        with pytest.raises(NotImplementedError):
            call()
