"""The tree's kernels against plain attention, one row at a time."""

import pytest
import torch

from looptrain.batching.tree import build_tree
from looptrain.kernels.attention.tree_attention import tree_attention
from looptrain.kernels.tree_scope import as_tensor
from tests.gpu.card import T4, WITHOUT_FLASH
from tests.reference import example, plain_attention, relative_error

TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 0.02}


def assert_follows_tree(kernel, card, dtype, width, window):
    """Forks within a tile and past a block, a fork within a fork, a row of one token, and a stranger."""
    trunk = [3] * (200 if card.simulated else 1100)
    rows = [trunk + [4] * 130, trunk + [4] * 64 + [5] * 7, trunk + [6, 6], trunk[:77] + [7] * 200, [8, 8]]
    tree = build_tree([example(row) for row in rows])
    torch.manual_seed(0)
    states = [
        torch.randn(len(tree.tokens), heads, width, device="cuda", dtype=dtype, requires_grad=True)
        for heads in (4, 2, 2)
    ]
    expected = torch.zeros(4, len(tree.tokens), width, device="cuda")
    for path in tree.paths:
        alone = [each[path].float().transpose(0, 1) for each in states]
        expected[:, path] = plain_attention(*alone, width**-0.5, window - 1 if window else None)
    output, *_ = tree_attention(*states, as_tensor(tree), None, kernel, window, width**-0.5, 0.0, 0.0, None)
    found, direction = output.transpose(0, 1).float(), torch.randn_like(expected)
    ours, right = ([each, *torch.autograd.grad(each, states, direction)] for each in (found, expected))
    errors = [
        relative_error(first.float(), second.float()) for first, second in zip(ours, right, strict=True)
    ]
    assert all(error < TOLERANCE[dtype] for error in errors), errors


@pytest.mark.parametrize(("width", "window"), [(64, 0), (80, 3), (128, 0), (128, 150), (256, 150)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_the_flash_kernel(card, ampere, dtype, width, window):
    assert_follows_tree("flash", card, dtype, width, window)


@T4
@pytest.mark.parametrize("window", [0, 150])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("kernel", [WITHOUT_FLASH, "matmul"])
def test_the_kernels_for_older_gpus_and_soft_caps(card, kernel, dtype, window):
    assert_follows_tree(kernel, card, dtype, 64, window)
