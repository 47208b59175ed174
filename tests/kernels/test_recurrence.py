"""Random trees: the convolution and each scan against one example at a time, one token at a time."""

from functools import partial, wraps
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_5 import modeling_qwen3_5

import looptrain
from looptrain.batching.collators import collate
from looptrain.batching.tree import build_tree
from looptrain.kernels.recurrence import chunks, fla, scan
from looptrain.kernels.recurrence.convolution import tree_convolution
from looptrain.kernels.tree_scope import as_tensor
from looptrain.model.policy import FLA
from looptrain.model.probes import choose_paths
from tests.fla import fla_on_cpu, step_by_step
from tests.kernels.test_attention import CPU, ROWS, seeded, with_known_shapes
from tests.model.test_fast_paths import assert_equals_stock, build, fast
from tests.reference import branching_examples, example, relative_error, take_gradient


def assert_follows_tree(on_tree, on_row, tree, states, shared=(), tolerance=1e-9):
    """`states` have a row for each node. `shared` are weights."""
    inputs = [each.requires_grad_() for each in (*states, *shared)]
    found = on_tree(*inputs, as_tensor(tree))
    expected = torch.zeros_like(found)
    for path in tree.paths:
        expected[path] = on_row(*(each[path] for each in states), *shared)
    direction = torch.randn_like(expected)
    close = partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance)
    close(found, expected)
    close(*(torch.autograd.grad(each, inputs, direction) for each in (found, expected)))


def tree_scan(*inputs):
    return scan.tree_scan(*inputs)[0]


def scan_states(tree, dtype=torch.float64):
    torch.manual_seed(0)
    draw = partial(torch.randn, len(tree.tokens), dtype=dtype)
    return [draw(2, 3), F.normalize(draw(2, 3), dim=-1), draw(4, 5), -draw(4).abs() / 4, draw(4).sigmoid()]


@seeded(max_examples=20)
@given(rows=ROWS, size=st.integers(1, 12))
@with_known_shapes(size=4)
def test_both_scans_follow_the_tree(rows, size):
    tree = build_tree([example(row) for row in rows])
    with patch.object(chunks, "CHUNK_NODES", size):
        assert_follows_tree(tree_scan, lambda *row: step_by_step(*row)[0], tree, scan_states(tree))
        assert_follows_tree(
            lambda *given: tree_scan(*given[:4], None, given[4]),
            lambda *row: step_by_step(*row)[0],
            tree,
            scan_states(tree)[:4],
        )


@seeded(max_examples=12)
@given(rows=ROWS)
@with_known_shapes()
def test_flash_linear_attention_gets_runs_that_follow_the_tree(rows):
    tree = build_tree([example(row) for row in rows])
    with fla_on_cpu():
        assert_follows_tree(
            lambda *given: fla.fla_delta_rule(*given[:5], False, given[5]),
            lambda query, *others: step_by_step(query * 3**-0.5, *others)[0],
            tree,
            scan_states(tree, torch.float32),
            tolerance=1e-4,
        )


@seeded(max_examples=20)
@given(rows=ROWS, taps=st.integers(1, 5), dilation=st.integers(1, 2))
@with_known_shapes(taps=4, dilation=1)
def test_a_convolution_reads_ancestors(rows, taps, dilation):
    tree = build_tree([example(row) for row in rows])
    torch.manual_seed(0)
    states, weight, bias = (torch.randn(shape).double() for shape in ((len(tree.tokens), 3), (3, taps), (3,)))

    def on_row(row, weight, bias):
        padded = F.pad(row.T, ((taps - 1) * dilation, 0))
        return F.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=3).T

    on_tree = lambda *given: tree_convolution(*given[:3], dilation, given[3])  # noqa: E731
    assert_follows_tree(on_tree, on_row, tree, [states], [weight, bias])


def test_a_steep_decay_gives_no_nan():
    tree = build_tree([example([3] * 80 + [last] * 9) for last in (4, 5)])
    states = scan_states(tree, torch.float32)
    states[3] = states[3] * 400
    assert_follows_tree(tree_scan, lambda *row: step_by_step(*row)[0], tree, states, tolerance=2e-3)


def test_short_branches_share_a_chunk():
    tree = build_tree([example([3] * 70 + [row] * 21) for row in range(4, 34)])
    levels = chunks.Chunks(tree, 64, CPU).levels
    assert [level.count for level in levels] == [1, 1, 10]  # three branches of 20 in each


def test_a_checkpointed_layer_keeps_its_own_tree_and_the_model_gets_its_functions_back():
    policy, own = build("qwen3_5_text", {}), modeling_qwen3_5.causal_conv1d_fn
    expected = fast(policy, branching_examples(), "tree")[1]
    policy.layers.checkpointed = 2
    first = policy.cross_entropy(collate(branching_examples(), "tree"))
    policy.cross_entropy(collate([example(range(10, 30))], "tree"))
    assert modeling_qwen3_5.causal_conv1d_fn is own
    first.total.backward()
    assert relative_error(take_gradient(policy), expected) < 1e-6


def test_flash_linear_attention_is_used_once_it_has_passed_the_probe():
    policy = build("qwen3_5_text", {})
    with fla_on_cpu():
        assert_equals_stock(policy, branching_examples(), "tree")
    assert FLA in policy.paths


def test_a_broken_flash_linear_attention_is_turned_off_and_the_tree_stays():
    with fla_on_cpu(lambda q, k, v, **_: (v, None)):
        probed = choose_paths(build("qwen3_5_text", {}), branching_examples()[0], "auto", 512)
    assert probed.packing.value == "tree" and list(probed.fallbacks) == [FLA]


@pytest.mark.parametrize(("architecture", "would_help"), [("qwen3_5_text", True), ("lfm2", False)])
def test_a_run_says_where_flash_linear_attention_would_help(
    tiny_run, tiny_model, monkeypatch, capsys, architecture, would_help
):
    monkeypatch.setattr(fla, "suits_fla", lambda *_: True)
    monkeypatch.setattr(fla, "has_fla", lambda: False)
    looptrain.train(tiny_run({"model.name": str(tiny_model(architecture)), "train.max_steps": 1}))
    assert ("looptrain[fla]" in capsys.readouterr().err) == would_help


@pytest.mark.oldest
def test_a_kernel_that_transformers_took_by_itself_is_not_the_reference(tiny_run, tiny_model, monkeypatch):
    """With the package installed, Transformers wraps its own function so that the kernel is called."""
    for name in "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule":
        monkeypatch.setattr(
            modeling_qwen3_5, name, wraps(getattr(modeling_qwen3_5, name))(lambda *_, **__: 1 / 0)
        )
    changes = {"model.name": str(tiny_model("qwen3_5_text")), "train.max_steps": 1, "eval.samples": 1}
    result = looptrain.train(tiny_run(changes, {"export.formats": ["merged"], "eval.max_new_tokens": 2}))
    assert result.summary["fallbacks"] == {} and (result.output_dir / "predictions.safetensors").exists()
