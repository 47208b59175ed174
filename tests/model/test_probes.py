"""Each probe catches a path that was broken on purpose, and leaves no trace."""

import dataclasses
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from looptrain.batching import collators
from looptrain.config.schema import LoraConfig
from looptrain.errors import InputError
from looptrain.kernels import fused, fused_lora, loss
from looptrain.kernels.attention import tree_attention as attention
from looptrain.model import comparison
from looptrain.model.lora import add_adapter
from looptrain.model.policy import Policy
from looptrain.model.probes import choose_paths
from tests.reference import branching_examples
from tests.tiny import make_model


@pytest.fixture
def dtype():
    """The probes allow the most error in bf16, so a fault that they find there they find in any precision."""
    return torch.bfloat16


def fresh(dtype, architecture="llama", **changes):
    model = add_adapter(
        make_model(architecture, **changes).to(dtype),
        LoraConfig(rank=4, dropout=0.1, targets="all-linear"),
        [],
    )
    return Policy(model, dtype, torch.device("cpu")).train()


def probe(policy, wanted="auto"):
    probed = choose_paths(policy, branching_examples()[0], wanted, 512)
    return probed.packing, {name for name in probed.fallbacks if not name.endswith(" packing")}


def break_trees(monkeypatch, **changes):
    build = collators.build_tree

    def broken(examples, share):
        tree = build(examples, share)
        return dataclasses.replace(tree, **{name: change(tree) for name, change in changes.items()})

    monkeypatch.setattr(collators, "build_tree", broken)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leaking_tree_falls_back_to_flat(dtype, monkeypatch):
    break_trees(monkeypatch, subtree_ends=lambda tree: np.full_like(tree.tokens, len(tree.tokens)))
    packing, off = probe(fresh(dtype))
    assert (packing.value, off) == ("flat", set())
    assert "not tree" in packing.reason


def test_leaking_flat_rows_fall_back_to_padding(dtype, monkeypatch):
    break_trees(monkeypatch, positions=lambda tree: np.arange(len(tree.tokens)))
    packing, off = probe(fresh(dtype))
    assert (packing.value, off) == ("padded", set())
    assert "not flat" in packing.reason


def unknown_convolution(dtype):
    """A model with a recurrent layer that the tree does not reach."""
    policy = fresh(dtype, "lfm2")
    policy.tree_recurrence.following = lambda tree: nullcontext()
    return policy


def test_a_packing_that_was_asked_for_never_falls_back(dtype):
    with pytest.raises(InputError, match=r'train\.packing.*not tree.*"auto"'):
        probe(unknown_convolution(dtype), "tree")


def test_a_loss_that_forgets_the_scale_is_turned_off(dtype, monkeypatch):
    monkeypatch.setattr(Policy, "_measure_transform", lambda self: loss.LogitTransform(272))
    policy = fresh(dtype, "granite")
    packing, off = probe(policy)
    assert (packing.value, off, policy.transform) == ("tree", {"chunked loss"}, None)


def test_a_wrong_lora_gradient_is_caught_though_b_starts_at_zero(dtype, monkeypatch):
    backward = fused_lora._Lora.backward

    def broken(ctx, *grads):
        rows, dropped, layers, down, *rest = backward(ctx, *grads)
        return rows, dropped, layers, -down, *rest

    monkeypatch.setattr(fused_lora._Lora, "backward", staticmethod(broken))
    packing, off = probe(fresh(dtype))
    assert (packing.value, off) == ("tree", {"fused LoRA"})


def test_a_window_that_only_the_mask_knows_rules_the_tree_out(dtype):
    packing, _ = probe(fresh(dtype, sliding_window=100))  # Llama's layers do not pass it on
    assert packing.value == "flat"
    assert "sliding window" in packing.reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probes_leave_no_trace(dtype):
    policy = fresh(dtype)
    weights = {name: weight.clone() for name, weight in policy.state_dict().items()}
    random_state = torch.get_rng_state()
    probe(policy)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(weight, weights[name]) for name, weight in policy.state_dict().items())
    assert policy.training
    assert all(weight.grad is None for weight in policy.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_too_faint_to_tell_from_rounding_is_caught(dtype):
    policy = unknown_convolution(dtype)
    for name, weight in policy.named_parameters():
        if name.endswith("conv.conv.weight"):
            weight.data[..., :-1] *= 1e-4
    packing, _ = probe(policy)
    assert packing.value == "padded"
    assert "one example could see another" in packing.reason


@pytest.mark.parametrize(("function", "path"), [(fused.Normalize, "fused norm"), (fused._Gate, "fused gate")])
def test_a_fused_layer_with_a_wrong_gradient_is_turned_off(dtype, function, path, monkeypatch):
    backward = function.backward

    def broken(ctx, grad):
        first, *others = backward(ctx, grad)
        return -first, *others

    monkeypatch.setattr(function, "backward", staticmethod(broken))
    packing, off = probe(fresh(dtype))
    assert (packing.value, off) == ("tree", {path})


def test_a_window_that_is_one_token_off_is_caught_however_long(dtype, monkeypatch):
    plan = attention.plan
    monkeypatch.setattr(
        attention, "plan", lambda tree, kernel, window, like: plan(tree, kernel, window + 1, like)
    )
    packing, _ = probe(fresh(dtype, "mistral", sliding_window=300))
    assert packing.value == "flat"
    assert "on rows of 670 tokens" in packing.reason


def test_a_model_that_overflows_in_fp16_alone_is_told_so(dtype):
    def loud(dtype):
        policy = fresh(dtype)
        for name, weight in policy.named_parameters():
            if name.endswith("post_attention_layernorm.weight"):
                weight.data.fill_(2000)
        return policy

    assert probe(loud(dtype))[0].value == "tree"
    with pytest.raises(InputError, match=r'overflows in fp16.*train\.precision = "auto" or "fp32"'):
        probe(loud(torch.float16))


def test_a_rank_on_which_a_path_raises_joins_as_many_collectives_as_the_others(dtype, monkeypatch):
    def collectives(raises_here):
        policy, flags = fresh(dtype), []
        probe = comparison.Probe(policy, branching_examples()[0], 512, bool)
        probe._any_rank = lambda flag: flags.append(flag) or True  # some rank reports a fault at once
        if raises_here:
            monkeypatch.setattr(policy, "cross_entropy", lambda _: 1 / 0)
        return len(flags) if probe.fault("tree", []) else 0

    assert collectives(raises_here=False) == collectives(raises_here=True) == 1
