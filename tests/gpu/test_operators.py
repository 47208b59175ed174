"""CUDA's own operators against plain arithmetic. On a real card this checks what the simulator assumes."""

import pytest
import torch
import torch.nn.functional as F

from tests.reference import relative_error

pytestmark = [pytest.mark.cards("h100", "t4"), pytest.mark.oldest]
aten = torch.ops.aten
WIDTH, SCALE = 16, 0.3


def int32(values):
    return torch.as_tensor(values).to("cuda", torch.int32)


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def assert_close(found, expected):
    errors = [relative_error(a.float(), b.float()) for a, b in zip(found, expected, strict=True)]
    assert all(error < 3e-3 for error in errors), errors


def plain(query, key, value, lengths, spans, kind=0, window=None):
    """The output, and the log-sum-exp as [heads, tokens]. `kind` is the efficient kernel's type of mask."""
    outputs, sums = [], []
    for queries, (first, count) in zip(query.float().split(lengths), spans, strict=True):
        keys, values = (
            each[first : first + count].float().repeat_interleave(query.shape[1] // key.shape[1], 1)
            for each in (key, value)
        )
        own = torch.arange(len(queries))[:, None] + (count - len(queries)) * (kind == 2)
        behind = (own - torch.arange(count)).cuda()
        hidden = ((behind < 0) | (behind >= (window or count))) & (kind > 0)
        scores = (torch.einsum("qhd,khd->hqk", queries, keys) * SCALE).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        sums.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(sums, 1)


@pytest.mark.parametrize(
    ("kernel", "kind", "window", "extra"),
    [("flash", 0, None, 7), ("flash", 2, None, 7), ("flash", 2, 9, 7), ("efficient", 2, 9, 0)]
    + [("efficient", kind, None, 7) for kind in range(3)],
)
def test_packed_sequences_forward_and_backward(request, kernel, kind, window, extra):
    """Each sequence has `extra` keys more than queries. The states are slices of one projection."""
    if kernel == "flash":
        request.getfixturevalue("ampere")
    lengths, heads = [1, 150, 33, 2], (4, 2, 2) if kernel == "flash" else (2, 2, 2)
    starts_q, starts_k = (torch.tensor([0, *(n + more for n in lengths)]).cumsum(0) for more in (0, extra))
    query, key, value = random(int(starts_k[-1]), sum(heads), WIDTH).requires_grad_().split(heads, 1)
    states, grad = (query[: sum(lengths)], key, value), random(sum(lengths), heads[0], WIDTH)
    spans = list(zip(starts_k[:-1].tolist(), starts_k.diff().tolist(), strict=True))
    expected = plain(*states, lengths, spans, kind, window)
    sequences = int32(starts_q), int32(starts_k), 150, 150 + extra
    with torch.no_grad():
        if kernel == "flash":
            options = {"scale": SCALE, "window_size_left": window and window - 1}
            output, sums, *state, _ = aten._flash_attention_forward(
                *states, *sequences, 0.0, kind == 2, False, **options
            )
            grads = aten._flash_attention_backward(
                grad, *states, output, sums, *sequences, 0.0, kind == 2, *state, **options
            )
        else:
            given, options = [*(each[None] for each in states), None], {"scale": SCALE, "window_size": window}
            output, padded, *state, _, _ = aten._efficient_attention_forward(
                *given, *sequences, 0.0, kind, True, **options
            )
            grads = aten._efficient_attention_backward(
                grad[None], *given, output, *sequences, padded, 0.0, *state, kind, False, **options
            )
            assert padded.shape == (4, 2, 160)
            output, *grads = (each[0] for each in (output, *grads[:3]))
            sums = torch.cat([each[:, :length] for each, length in zip(padded, lengths, strict=True)], 1)
    assert_close([output, sums, *grads], [*expected, *torch.autograd.grad(expected[0], states, grad.float())])


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_a_replay_follows_new_offsets_and_lengths(request, kernel):
    """One query for each row, on keys that lie in any order among NaN."""
    if kernel == "flash":
        request.getfixturevalue("ampere")
    rows, room, graph = 40, 12, torch.cuda.CUDAGraph()
    query, cache = random(rows, 4 if kernel == "flash" else 2, WIDTH), random(2, rows * room, 2, WIDTH)
    starts_q, starts_k, used = int32(range(rows + 1)), int32([0] * (rows + 1)), int32([1] * rows)

    def attend():
        if kernel == "flash":
            return aten._flash_attention_forward(
                query, *cache, starts_q, starts_k, 1, room, 0.0, False, False, scale=SCALE, seqused_k=used
            )[:2]
        output, sums, *_ = aten._efficient_attention_forward(
            query[None],
            *cache[:, None],
            None,
            starts_q,
            starts_k,
            1,
            room,
            0.0,
            0,
            True,
            scale=SCALE,
            seqlen_k=used,
        )
        return output[0], sums[..., 0].T

    attend()
    with torch.cuda.graph(graph):
        found = attend()
    for _ in range(2):
        firsts, lengths = torch.randperm(rows) * room, torch.randint(1, room + 1, [rows])
        spans = list(zip(firsts.tolist(), lengths.tolist(), strict=True))
        cache.fill_(torch.nan)
        for first, length in spans:
            cache[:, first : first + length].normal_()
        starts_k[:-1], used[:] = int32(firsts), int32(lengths)
        graph.replay()
        assert_close(found, plain(query, *cache, [1] * rows, spans))


def test_flash_attention_over_no_keys(ampere):
    query, key, starts = random(4, 2, WIDTH), random(4, 2, WIDTH), int32([0, 2, 4])
    output, sums, *_ = aten._flash_attention_forward(
        query, key, key, starts, starts, 2, 2, 0.0, False, False, seqused_k=int32([0, 2])
    )
    assert (output[:2] == 0).all() and sums[:, :2].isposinf().all() and sums[:, 2:].isfinite().all()


def test_the_fused_norm():
    x, weight, grad = random(2, 5, 32).requires_grad_(), random(32).requires_grad_(), random(2, 5, 32)
    wide = x.float() * (x.float().square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight
    found, expected = (
        [each, *torch.autograd.grad(each, (x, weight), grad)]
        for each in (F.rms_norm(x, [32], weight, 0.1), wide.half())
    )
    assert_close(found, expected)


def test_products_into_fp32():
    first, second, added = random(2, 8, 16), random(2, 16, 8), random(2, 8, 8).float()
    exact = first.double() @ second.double()
    pairs = [
        (torch.mm(first[0], second[0], out_dtype=torch.float32), exact[0]),
        (torch.bmm(first, second, out_dtype=torch.float32), exact),
        (
            torch.addmm(added[0], first[0], second[0], out_dtype=torch.float32, alpha=2),
            (added + 2 * exact)[0],
        ),
        (torch.baddbmm(added, first, second, out_dtype=torch.float32, beta=3), 3 * added + exact),
    ]
    assert all(found.dtype == torch.float32 and (found - right).abs().max() < 1e-4 for found, right in pairs)
