"""Random trees: the layout, the collator and each attention kernel against one example at a time."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import example as always
from hypothesis import given, settings
from hypothesis import strategies as st

from looptrain.batching.tree import build_tree
from looptrain.kernels.attention import blocks
from looptrain.kernels.attention import tree_attention as attention
from looptrain.kernels.attention.blocks import KernelOptions, _dropout_mask
from looptrain.kernels.attention.decoding import Cached, Lengths, attend_to_cache
from looptrain.kernels.attention.tree_attention import tree_attention
from looptrain.kernels.attention.varlen import varlen_calls
from looptrain.kernels.tree_scope import as_tensor
from tests.reference import example, plain_attention, relative_error
from tests.simulated_gpu import cpu_kernels

CPU = torch.device("cpu")
seeded = partial(settings, derandomize=True, deadline=None, database=None)
# Over three tokens, rows often share a prefix, repeat, or begin one another.
ROWS = st.lists(st.lists(st.sampled_from([3, 4, 70000]), min_size=2, max_size=14), min_size=1, max_size=9)
SHAPES = [
    [[3, 4, 5]],
    [[3, 4, 5]] * 3,
    [[3, 4], [3, 4, 5, 6], [3, 4, 5]],
    [[3, 4, 5], [6, 7, 8], [9, 3]],
    [[3] * depth + [4, 5, 6] for depth in range(1, 12)],
]


def with_known_shapes(**others):
    def decorate(test):
        for rows in SHAPES:
            test = always(rows=rows, **others)(test)
        return test

    return decorate


def assert_follows_tree(
    kernel, tree, window, softcap=0.0, device=CPU, dtype=torch.float32, tolerance=1e-5, sinks=None
):
    torch.manual_seed(0)
    states = [
        torch.randn(len(tree.tokens), heads, 8, device=device).to(dtype).requires_grad_()
        for heads in (4, 2, 2)
    ]
    expected = torch.zeros(4, len(tree.tokens), 8, device=device)
    for path in tree.paths:
        alone = [each[path].float().transpose(0, 1) for each in states]
        expected[:, path] = plain_attention(*alone, 0.4, window - 1 if window else None, softcap, sinks)
    found = attend(*states, tree, kernel, window, softcap=softcap, sinks=sinks).transpose(0, 1).float()
    direction = torch.randn_like(expected)
    states += [] if sinks is None else [sinks]
    close = partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance)
    close(found, expected)
    close(torch.autograd.grad(found, states, direction), torch.autograd.grad(expected, states, direction))


def attend(query, key, value, tree, kernel, window=0, dropout=0.0, softcap=0.0, sinks=None):
    seed = torch.tensor(7) if dropout else None
    return tree_attention(
        query, key, value, as_tensor(tree), seed, kernel, window, 0.4, dropout, softcap, sinks
    )[0]


@contextmanager
def blocks_of(size, kept_mask_bytes=2**20):
    attention.plan.cache_clear()
    sizes = {"BLOCK_QUERIES": {"cpu": size}, "_KEPT_MASK_BYTES": kept_mask_bytes}
    with patch.multiple(blocks, **sizes):
        yield
    attention.plan.cache_clear()


@pytest.mark.oldest
@seeded(max_examples=20)
@given(
    rows=ROWS, window=st.sampled_from([0, 1, 3]), size=st.integers(1, 12), kept=st.sampled_from([0, 2**20])
)
@with_known_shapes(window=0, size=4, kept=100)
def test_every_kernel_follows_the_tree(rows, window, size, kept):
    tree = build_tree([example(row) for row in rows])
    with blocks_of(size, kept), cpu_kernels():
        for kernel in "sdpa", "fused_cpu", "matmul", "efficient":
            assert_follows_tree(kernel, tree, window)
        assert_follows_tree("matmul", tree, window, softcap=1.5)
        # In bf16, forward keeps its probabilities for backward.
        assert_follows_tree("matmul", tree, window, dtype=torch.bfloat16, tolerance=0.06)
        sinks = torch.tensor([-2.0, 0, 1, 3], requires_grad=True)
        for kernel in "fused_cpu", "matmul", "efficient":
            assert_follows_tree(kernel, tree, window, sinks=sinks)
        for with_sinks in None, sinks:  # this kernel takes only 16 bits
            assert_follows_tree("flash", tree, window, dtype=torch.float16, tolerance=0.01, sinks=with_sinks)


@pytest.mark.parametrize(
    ("kernel", "sinks"), [("sdpa", False), ("fused_cpu", False), ("matmul", False), ("efficient", True)]
)
def test_the_operator_is_what_it_tells_the_compiler(kernel, sinks):
    tree = build_tree([example(row) for row in SHAPES[4]])
    by_head = [torch.randn(heads, len(tree.tokens), 8, requires_grad=True) for heads in (4, 2, 2)]
    arguments = *(each.transpose(0, 1) for each in by_head), as_tensor(tree), None, kernel, 3, 0.4, 0.0, 0.0
    arguments += (torch.randn(4, requires_grad=True) if sinks else None,)
    with cpu_kernels():
        assert set(torch.library.opcheck(tree_attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_the_calls_have_the_shapes_that_pytorch_expects(kernel):
    tree, options = build_tree([example(row) for row in SHAPES[4]]), KernelOptions(0.4)
    for call in varlen_calls(tree, tree.chains(), 0, torch.device("meta"), kernel):
        sizes = (call.queries, 4), (call.queries + 5, 2), (call.queries + 5, 2)
        states = [torch.empty(*size, 8, device="meta") for size in sizes]
        output, sums = call.forward(states, options)
        assert (output.shape, sums.shape) == (states[0].shape, (4, call.queries))
        if kernel == "flash":  # PyTorch's check of the other's backward pass has lost an argument
            gradients = call.backward(output, output, sums, states, options)
            assert [each.shape for each in gradients] == [each.shape for each in states]


def test_a_long_prefix_is_not_copied_for_every_row_at_once():
    tree = build_tree([example([3] * 4000 + [row] * 20) for row in range(4, 132)])
    calls = varlen_calls(tree, tree.chains(), 0, CPU, "flash")
    keys = [len(torch.as_tensor(tree.tokens)[call.keys]) for call in calls]
    assert sum(keys) == 128 * 4019
    assert max(keys) <= 2 * len(tree.tokens) == 2 * (4000 + 128 * 19)
    unshared = build_tree([example(row) for row in SHAPES[3]], False)
    assert [call.keys for call in varlen_calls(unshared, unshared.chains(), 0, CPU, "flash")] == [slice(0, 5)]


def test_short_rows_are_not_padded_to_a_long_one_in_the_efficient_kernels_scratch_memory():
    tree = build_tree([example([3] * 4000), *(example([row] * 11) for row in range(4, 404))])
    calls = varlen_calls(tree, tree.chains(), 0, CPU, "efficient")
    assert len(calls) == 2
    assert max((len(each.bounds[0]) - 1) * each.bounds[3] for each in calls) <= 2 * len(tree.tokens)


@pytest.mark.parametrize("window", [0, 3])
@pytest.mark.parametrize("kernel", ["sdpa", "fused_cpu", "matmul", "efficient"])
def test_cached_nodes_give_keys_and_need_no_queries(kernel, window):
    tree = build_tree([example(range(first, first + length)) for first, length in ((3, 9), (20, 4), (40, 7))])
    query, key, value = (torch.randn(len(tree.tokens), heads, 8) for heads in (4, 2, 2))
    is_cached = tree.positions < 2
    with blocks_of(4), cpu_kernels():
        expected = attend(query, key, value, tree, kernel, window)[~is_cached]
        settings = as_tensor(tree, cached=is_cached), None, kernel, window, 0.4, 0.0, 0.0, None
        torch.testing.assert_close(tree_attention(query[~is_cached], key, value, *settings)[0], expected)


def test_attention_dropout_has_the_gradient_of_its_own_mask():
    tree = build_tree([example(row) for row in SHAPES[2]])
    dropping = partial(attend, tree=tree, kernel="matmul", dropout=0.3)
    states = [torch.randn(len(tree.tokens), 2, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    with blocks_of(2):
        assert not torch.allclose(dropping(*states), dropping(*states, dropout=0.0))
        assert torch.autograd.gradcheck(dropping, states, atol=1e-5)


def test_a_dropout_mask_drops_its_share_and_keeps_the_mean():
    mask = _dropout_mask(torch.empty(1000, 1001), 0.1, seed=7)
    assert (mask == 0).float().mean().item() == pytest.approx(0.1, abs=2e-3)
    assert mask.mean().item() == pytest.approx(1, abs=2e-3)
    assert not torch.equal(mask, _dropout_mask(mask, 0.1, seed=8))


@pytest.mark.parametrize("kernel", ["sdpa", "fused_cpu", "matmul"])
def test_the_masks_of_a_long_row_with_a_window_are_bounded(kernel):
    """All of them would take 140 MB."""
    tree = build_tree([example([3] * 16001)])
    plan = blocks.blocks_for(tree, tree.chains(), 2048, CPU, kernel)
    assert 2**25 < sum(block.mask.nbytes for block in plan if block.mask is not None) <= 2**26


def with_large_key_biases(tokens):
    """As Qwen2 has them. Scores then reach hundreds, and differ by a few."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(tokens, heads, 64) for heads in (4, 2, 2))
    return [each.bfloat16() for each in (query, key + 300 * (torch.arange(64) % 16 == 0), value)]


def test_scores_are_not_rounded_to_bf16_in_training():
    tree, states = build_tree([example(range(3, 204))]), with_large_key_biases(200)
    states[2].requires_grad_()
    found = attend(*states, tree, "matmul").transpose(0, 1).float()
    right = plain_attention(*(each.float().transpose(0, 1) for each in states), 0.4)
    gradients = (torch.autograd.grad(each, states[2], right)[0].float() for each in (found, right))
    assert relative_error(found, right) < 0.005 and relative_error(*gradients) < 0.01


@pytest.mark.parametrize("kernel", ["matmul", "flash", "efficient"])
def test_scores_are_not_rounded_to_bf16_in_decoding(kernel):
    query, key, value = (each.transpose(0, 1) for each in with_large_key_biases(200))
    shared, own = (
        Cached(
            *(each[None, :, part].contiguous() for each in (key, value)), Lengths(torch.tensor([100]), 100)
        )
        for part in (slice(100), slice(100, None))
    )
    with cpu_kernels():
        found = attend_to_cache(query[None, :, -1], own, shared, kernel, 0.4, 0.0, None)
    right = plain_attention(query[:, -1:].float(), key.float(), value.float(), 0.4)
    assert relative_error(found[0].float(), right[:, 0]) < 0.005
