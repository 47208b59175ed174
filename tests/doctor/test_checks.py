"""Each check of `doctor` fails when the thing that it checks is broken on purpose."""

import dataclasses
import re
from importlib import metadata

import numpy as np
import pytest
import torch

from looptrain.batching import collators
from looptrain.compat import PEFT_FOR_EXPERTS, missing_library
from looptrain.doctor import examine, tiny
from looptrain.doctor.check import Check, Failed, run_check
from looptrain.kernels import compilation, four_bit, fused, fused_experts, fused_lora
from looptrain.kernels import decoder_layers as layers
from looptrain.kernels import loss as chunked
from looptrain.kernels.attention import blocks
from looptrain.kernels.attention import tree_attention as attention
from looptrain.runs.checkpoints.load import Checkpoint
from looptrain.runtime.device import Hardware
from looptrain.runtime.frozen_shards import FrozenShards
from looptrain.training.tuning.memory_budget import MemoryBudget

needs_peft = pytest.mark.skipif(
    bool(missing_library("", "peft", PEFT_FOR_EXPERTS)), reason="needs a newer PEFT"
)


@pytest.fixture
def check(monkeypatch):
    """`check(name)` makes that one check, as `doctor` would on this CPU."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(examine, "detect", Hardware)
    plan = attention.plan

    def only(wanted):
        def run(name, *rest):
            return run_check(name, *rest) if name in (wanted, "device") else Check(name, "skipped", "")

        monkeypatch.setattr(examine, "run_check", run)
        plan.cache_clear()
        (found,) = [each for each in examine.examine(None) if each.name == wanted]
        plan.cache_clear()
        return found

    return only


def assert_failed(found, words):
    assert found.status == "failed", found
    assert re.search(words, found.detail), found


def changing(monkeypatch, owner, name, change):
    """Pass each result of `owner.name` through `change`."""
    function = getattr(owner, name)
    is_static = isinstance(vars(owner).get(name), staticmethod)

    def changed(*arguments, **options):
        return change(function(*arguments, **options))

    monkeypatch.setattr(owner, name, staticmethod(changed) if is_static else changed)


def first_negated(gradients):
    return None if gradients[0] is None else -gradients[0], *gradients[1:]


def test_a_library_below_its_floor(check, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: "4.57.0" if name == "transformers" else version(name)
    )
    assert_failed(check("versions"), r'transformers 4\.57\.0.*pip install "transformers>=5\.17\.0"')


def test_a_gpu_that_cannot_be_used(check, monkeypatch):
    monkeypatch.setattr(examine, "detect", lambda: Hardware(gpu_fault="the driver is too old. Install X"))
    assert_failed(check("driver"), "too old. Install X")
    assert check("fp32").status == "passed"  # the rest is still checked, on the CPU


def test_a_flash_attn_for_another_torch(check, monkeypatch):
    monkeypatch.setattr(examine, "detect", lambda: Hardware(flash_attention_fault="undefined symbol"))
    assert_failed(check("flash-attn package"), "undefined symbol.*build for this PyTorch")


def test_a_device_that_does_not_work_ends_the_examination(monkeypatch):
    monkeypatch.setattr(examine, "free_bytes", lambda _: 1 / 0)
    *_, last = examine.examine(None)
    assert last.name == "device"
    assert_failed(last, "ZeroDivisionError")


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_a_precision_with_wrong_products(check, monkeypatch, name):
    changing(monkeypatch, torch.nn.functional, "linear", lambda y: y * 1.3 if y.dtype.itemsize == 2 else y)
    assert_failed(check(name), "from fp32 on the CPU.*another train.precision")


def test_fp32_that_is_not_repeatable(check, monkeypatch):
    generator = torch.Generator().manual_seed(0)

    def noisy(output):
        return output * (1 + 0.01 * torch.randn(output.shape, generator=generator))

    changing(monkeypatch, torch.nn.functional, "linear", noisy)
    assert_failed(check("fp32"), "from fp32 on the CPU")


def test_a_tree_that_leaks(check, monkeypatch):
    def leaking(tree):
        return dataclasses.replace(tree, subtree_ends=np.full_like(tree.tokens, len(tree.tokens)))

    changing(monkeypatch, collators, "build_tree", leaking)
    assert_failed(check("tree attention"), "on llama, the losses differed")


def test_a_tree_that_is_wrong_only_past_its_first_block(check, monkeypatch):
    inputs = attention._inputs

    def wrong_later(block, query, key, value):
        return inputs(block, query, key.roll(1, 0) if block.query_places[0, 0] > 400 else key, value)

    monkeypatch.setattr(attention, "_inputs", wrong_later)
    assert_failed(check("tree attention"), r"on rows of \d+ tokens")


def test_a_long_window_that_is_one_token_too_wide(check, monkeypatch):
    plan = attention.plan
    monkeypatch.setattr(
        attention,
        "plan",
        lambda tree, kernel, window, like: plan(tree, kernel, window + (window > 500), like),
    )
    assert_failed(check("tree attention"), r"on rows of 1\d\d\d tokens")


def test_a_soft_cap_that_is_left_out(check, monkeypatch):
    scores = blocks.Block._scores
    monkeypatch.setattr(
        blocks.Block, "_scores", lambda *given: scores(*given[:3], given[3]._replace(softcap=0.0))
    )
    assert_failed(check("tree attention"), "on gemma2")


def test_a_loss_with_a_wrong_gradient(check, monkeypatch):
    changing(monkeypatch, chunked._ChunkedLoss, "backward", first_negated)
    assert_failed(check("chunked loss"), "the gradient by")


def test_a_loss_that_is_wrong_only_over_several_chunks(check, monkeypatch):
    backward = chunked._PlainHead.backward

    def forgetting(head, grad_logits):
        for total in head.gradients:
            total.zero_()
        return backward(head, grad_logits)

    monkeypatch.setattr(chunked._PlainHead, "backward", forgetting)
    assert_failed(check("chunked loss"), "the gradient by")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (fused.Normalize, "fused norm"),
        (fused._Rotate, "fused rotary"),
        (fused._Gate, "fused gate"),
        (fused_lora._Lora, "fused LoRA"),
        (fused_lora._LoraMlp, "fused MLP"),
    ],
)
def test_a_fused_layer_with_a_wrong_gradient(check, monkeypatch, function, name):
    changing(monkeypatch, function, "backward", first_negated)
    assert_failed(check("fused layers"), f"^{name}: ")


def test_checkpointing_that_draws_another_mask(check, monkeypatch):
    checkpoint = layers.checkpoint
    monkeypatch.setattr(
        layers,
        "checkpoint",
        lambda *given, **options: checkpoint(*given, **options, preserve_rng_state=False),
    )
    assert_failed(check("gradient checkpointing"), "with dropout, .* changed the gradient")


def test_4_bit_weights_that_unpack_wrongly_in_backward(check, monkeypatch):
    changing(monkeypatch, fused_lora, "dequantized", lambda weight: weight.flip(0))
    assert_failed(check("4-bit"), "the gradient by.*bitsandbytes")


@pytest.mark.parametrize(("name", "layer"), [("4-bit", "Linear4bit"), ("8-bit", "Linear8bitLt")])
def test_quantized_layers_that_compute_something_else(check, monkeypatch, name, layer):
    changing(monkeypatch, getattr(pytest.importorskip("bitsandbytes").nn, layer), "forward", torch.neg)
    assert_failed(check(name), "bitsandbytes")


@pytest.mark.parametrize(("name", "layer"), [("4-bit", "Linear4bit"), ("8-bit", "Linear8bitLt")])
def test_quantized_layers_that_are_slightly_off(check, monkeypatch, name, layer):
    assert check(name).status == "passed"
    monkeypatch.setattr("looptrain.doctor.paths.possible_fusions", lambda _: [])  # those would differ first
    changing(
        monkeypatch, getattr(pytest.importorskip("bitsandbytes").nn, layer), "forward", lambda y: y * 1.06
    )
    assert_failed(check(name), "from fp32 on the CPU")


def test_4_bit_weights_that_are_packed_wrongly(check, monkeypatch):
    functional = pytest.importorskip("bitsandbytes").functional
    quantize = functional.quantize_4bit
    monkeypatch.setattr(functional, "quantize_4bit", lambda values, **named: quantize(1.2 * values, **named))
    assert_failed(check("4-bit"), "a quantized weight is 2.*from the original")


@needs_peft
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_the_mixtures_routes_are_sparse_and_far_from_a_tie(tmp_path, quantization):
    folder, seen = tiny.saved_model(tmp_path, "qwen3_moe"), []
    policy = tiny.policy(folder, torch.device("cpu"), torch.float32, quantization)
    for layer in policy.layers.modules:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    with torch.no_grad():
        policy.model(input_ids=torch.arange(256).view(16, 16))
    best = torch.cat(seen).topk(3)
    assert set(best.indices[:, :2].flatten().tolist()) == {each for each in range(16) if each % 3}
    assert (best.values[:, 2] < 0.8 * best.values[:, 1]).all()


@needs_peft
def test_grouped_products_that_skip_an_expert_without_tokens(check, monkeypatch):
    assert check("experts").status == "passed"
    grouped = fused_experts._grouped

    def skipping(rows, weight, is_transposed, ends):
        filled = ends[ends.diff(prepend=ends.new_zeros(1)) > 0]
        return grouped(
            rows, weight, is_transposed, torch.cat([filled, ends[-1].repeat(len(ends) - len(filled))])
        )

    monkeypatch.setattr(fused_experts, "_grouped", skipping)
    assert_failed(check("experts"), "with quantization none, the losses differed")


@needs_peft
def test_4_bit_experts_with_a_wrong_gradient(check, monkeypatch):
    changing(monkeypatch, fused_experts._FourBitProduct, "backward", first_negated)
    assert_failed(check("experts"), "with quantization nf4, .*the gradient by")


@needs_peft
def test_decoding_that_unpacks_the_wrong_experts(check, monkeypatch):
    changing(monkeypatch, four_bit.FourBitTensor, "unpacked_rows", lambda rows: rows.roll(1, 0))
    assert_failed(check("sampler"), "on qwen3_moe in nf4, its logits differed")


def test_an_8_bit_optimizer_that_does_nothing(check, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("bitsandbytes").optim.AdamW, "step", lambda _: None)
    monkeypatch.setattr(pytest.importorskip("bitsandbytes").optim.AdamW8bit, "step", lambda _: None)
    assert_failed(check("8-bit optimizer"), "differed from AdamW's by 100")


def test_a_compiler_that_gives_wrong_results(check, monkeypatch):
    def wrong(function):
        return lambda *given, **options: 0.5 * function(*given, **options)

    monkeypatch.setattr(compilation, "_compile", wrong)
    assert_failed(check("compilation"), "differed.*train.compile = false")


def test_a_compiled_layer_that_serves_one_length_only(check, monkeypatch):
    def fixed(function, *_, **__):
        return torch.compile(function, backend="eager", dynamic=False)

    monkeypatch.setattr(layers, "compiled", fixed)
    monkeypatch.setattr(chunked, "compiled", lambda function, *_, **__: function)
    assert_failed(check("compilation"), "recompile")


def test_no_compiler_is_a_skip_with_its_reason(check, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    found = check("compilation")
    assert found.status == "skipped" and "no-such-compiler was not found" in found.detail


def test_a_resume_that_forgets_the_optimizer(check, monkeypatch):
    load = Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda self, model, _: load(self, model))
    assert_failed(check("save and resume"), "differs from a plain run")


def test_offloaded_weights_that_arrive_too_late(check, monkeypatch):
    fetch = FrozenShards._fetch

    def stale_in_backward(self, index):
        if torch.is_grad_enabled() or self._layer_in[index % 2] is None:
            fetch(self, index)

    monkeypatch.setattr(FrozenShards, "_fetch", stale_in_backward)
    assert_failed(check("offloading"), "differ.*train.offload")


def test_an_allocators_refusal_that_is_not_recognized(check, monkeypatch):
    for module in "runtime.memory", "training.tuning.advice":
        monkeypatch.setattr(f"looptrain.{module}.is_out_of_memory", lambda _: False)
    assert_failed(check("out of memory"), "allocate.*micro_batch_tokens")


def test_a_retry_that_keeps_the_size_of_its_passes(check, monkeypatch):
    monkeypatch.setattr(MemoryBudget, "shrink", lambda *_: None)
    assert_failed(check("out of memory"), "not repeated in smaller micro-batches")


def test_a_failure_is_one_line_without_the_users_name(monkeypatch):
    def fail():
        raise Failed("cannot open\n  /home/ada/lib/x.so")

    monkeypatch.setenv("HOME", "/home/ada")
    assert run_check("x", fail, "Install it.").detail == "cannot open ~/lib/x.so. Install it."


def test_a_fast_path_that_falls_back_in_a_whole_run(check, monkeypatch):
    monkeypatch.setattr("looptrain.model.policy.chunked_loss", lambda *_: 1 / 0)
    assert_failed(check("save and resume"), "chunked loss is off, as it raised ZeroDivisionError")
