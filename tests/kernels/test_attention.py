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
from looptrain.kernels.attention.block_kernels import KernelOptions
from looptrain.kernels.attention.dropout import keep_mask
from looptrain.kernels.attention.flash import FlashPlan
from looptrain.kernels.attention.tree_attention import tree_attention
from looptrain.kernels.tree_scope import as_tensor
from tests.flash import flash_on_cpu, plain_attention
from tests.reference import example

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
    attention._cached_plan.cache_clear()
    sizes = {"BLOCK_QUERIES": {"cpu": size}, "_KEPT_MASK_BYTES": kept_mask_bytes}
    with patch.multiple(blocks, **sizes):
        yield
    attention._cached_plan.cache_clear()


@seeded(max_examples=60)
@given(
    rows=ROWS, window=st.sampled_from([0, 1, 3]), size=st.integers(1, 12), kept=st.sampled_from([0, 2**20])
)
@with_known_shapes(window=0, size=4, kept=100)
def test_every_kernel_follows_the_tree(rows, window, size, kept):
    tree = build_tree([example(row) for row in rows])
    with blocks_of(size, kept), flash_on_cpu():
        for kernel in "sdpa", "fused_cpu", "matmul", "flash":
            assert_follows_tree(kernel, tree, window)
        assert_follows_tree("matmul", tree, window, softcap=1.5)
        for kernel in "fused_cpu", "matmul", "flash":
            assert_follows_tree(kernel, tree, window, sinks=torch.tensor([-2.0, 0, 1, 3], requires_grad=True))


@pytest.mark.parametrize(
    ("kernel", "sinks"), [("sdpa", False), ("fused_cpu", False), ("matmul", False), ("flash", True)]
)
def test_the_operator_is_what_it_tells_the_compiler(kernel, sinks):
    tree = build_tree([example(row) for row in SHAPES[4]])
    by_head = [torch.randn(heads, len(tree.tokens), 8, requires_grad=True) for heads in (4, 2, 2)]
    arguments = *(each.transpose(0, 1) for each in by_head), as_tensor(tree), None, kernel, 3, 0.4, 0.0, 0.0
    arguments += (torch.randn(4, requires_grad=True) if sinks else None,)
    with flash_on_cpu():
        assert set(torch.library.opcheck(tree_attention, arguments).values()) == {"SUCCESS"}


def test_the_flash_calls_have_the_shapes_that_pytorch_expects():
    tree, settings = build_tree([example(row) for row in SHAPES[4]]), KernelOptions(0.4, 0, 0, 0)
    states = [torch.empty(len(tree.tokens), heads, 8, device="meta") for heads in (4, 2, 2)]
    flash = FlashPlan(tree, 0, torch.device("meta"))
    output, sums = flash.forward(*states, settings)
    assert len(flash.calls) > 1 and (output.shape, sums.shape) == (states[0].shape, (4, len(tree.tokens)))
    gradients = flash.backward(output, output, sums, *states, settings)
    assert [each.shape for each in gradients] == [each.shape for each in states]


def test_a_long_prefix_is_not_copied_for_every_row_at_once():
    tree = build_tree([example([3] * 4000 + [row] * 20) for row in range(4, 132)])
    calls = FlashPlan(tree, 0, CPU).calls
    assert sum(len(call.keys) for call in calls) == 128 * 4019
    assert max(len(call.keys) for call in calls) <= 2 * len(tree.tokens) == 2 * (4000 + 128 * 19)
    assert [
        call.keys for call in FlashPlan(build_tree([example(row) for row in SHAPES[3]], False), 0, CPU).calls
    ] == [None]


def test_attention_dropout_has_the_gradient_of_its_own_mask():
    tree = build_tree([example(row) for row in SHAPES[2]])
    dropping = partial(attend, tree=tree, kernel="matmul", dropout=0.3)
    states = [torch.randn(len(tree.tokens), 2, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    with blocks_of(2):
        assert not torch.allclose(dropping(*states), dropping(*states, dropout=0.0))
        assert torch.autograd.gradcheck(dropping, states, atol=1e-5)


def test_a_dropout_mask_drops_its_share_and_keeps_the_mean():
    mask = keep_mask(torch.empty(1000, 1001), 0.1, seed=7)
    assert (mask == 0).float().mean().item() == pytest.approx(0.1, abs=2e-3)
    assert mask.mean().item() == pytest.approx(1, abs=2e-3)
    assert not torch.equal(mask, keep_mask(mask, 0.1, seed=8))


@pytest.mark.parametrize("kernel", ["fused_cpu", "matmul"])
def test_the_masks_of_a_long_row_with_a_window_are_bounded(kernel):
    """All of them would take 140 MB."""
    tree = build_tree([example([3] * 16001)])
    plan = blocks.BlockPlan(tree, 2048, CPU, torch.float32, kernel)
    plan.forward(*[torch.zeros(16000, 1, 1)] * 3, KernelOptions(1, 0, 0, 0))
    assert 2**25 < sum(block.mask.nbytes for block in plan.blocks if block.mask is not None) <= 2**26
