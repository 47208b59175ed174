"""Whole runs against a naive loop in fp32, each with the path that its steps took."""

import signal
import subprocess
from contextlib import contextmanager
from itertools import product
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from transformers import BitsAndBytesConfig

import looptrain
from looptrain import loop
from looptrain.config.schema import LoraConfig
from looptrain.kernels.attention import tree_attention as attention
from looptrain.kernels.recurrence.fla import has_fla
from looptrain.model.lora import add_adapter
from looptrain.model.quantization import keep_trainable_layout
from looptrain.training.tuning import timing as tuning
from tests import faults
from tests.gpu.card import DTYPES, REAL_ONLY, T4, grid
from tests.launch.jobs import wait_until
from tests.reference import mean_loss, naive_training, wake_adapter
from tests.runs import ROOT, assert_compiled_once, curve, planned, write_config
from tests.tiny import make_model, save_model

TOLERANCE = {"fp32": 2e-3, "fp16": 0.01, "bf16": 0.03}  # of the gradient's norm; a tenth of it for the loss


def train_watched(config):
    """The result, and the kernel, device and dtype of each attention call after start-up."""
    train, plan, inputs, kernels, states = loop.train, attention.plan, attention._inputs, set(), set()

    def noting_kernel(tree, kernel, *rest):
        kernels.add(kernel)
        return plan(tree, kernel, *rest)

    def noting_states(call, query, *rest):
        states.add((query.device.type, query.dtype))
        return inputs(call, query, *rest)

    with patch.object(
        loop, "train", patch.multiple(attention, plan=noting_kernel, _inputs=noting_states)(train)
    ):
        result = looptrain.train(config)
    assert result.summary["fallbacks"] == {} and result.summary["skipped_steps"] == 0
    return result, {(kernel, *each) for kernel in kernels for each in states}


def assert_follows_naive_loop(card, result, config, steps=None):
    options = {}
    if config.model.quantization == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    with card.on_the_host():
        model = card.stock_model(config.model.name, **options)
        keep_trainable_layout(model)
        if config.lora:
            model = PeftModel.from_pretrained(
                model, config.lora.adapter, is_trainable=True, torch_device=model.device.type
            )
        losses, norms = zip(*naive_training(model, planned(config)[0][:steps], 1e-3), strict=True)
    tolerance = TOLERANCE[result.summary["choices"]["precision"]["value"]]
    assert curve(result.output_dir)[:steps] == pytest.approx(losses, rel=tolerance / 10)
    assert curve(result.output_dir, "train/grad_norm")[:steps] == pytest.approx(norms, rel=tolerance)


@pytest.mark.parametrize(
    "method",
    grid(["lora", "full", "lora checkpointed"], h100=["lora checkpointed"], t4=["full"]),
)
def test_the_cards_own_precision_and_kernel(gpu_run, card, method):
    config = gpu_run({"train.gradient_checkpointing": "checkpointed" in method}, lora="lora" in method)
    result, calls = train_watched(config)
    assert calls == {(card.kernel(), "cuda", card.dtype)}
    assert_follows_naive_loop(card, result, config)


@pytest.mark.oldest
@pytest.mark.parametrize("precision", grid(["fp16", "fp32"], h100=["fp32"]))
def test_the_other_precisions(gpu_run, card, precision):
    if precision == card.precision:
        pytest.skip("it is this card's own precision")
    config = gpu_run({"train.precision": precision})
    result, calls = train_watched(config)
    assert calls == {(card.kernel(DTYPES[precision]), "cuda", DTYPES[precision])}
    assert_follows_naive_loop(card, result, config)


@T4
def test_nf4_with_a_paged_8_bit_optimizer(gpu_run, card):
    config = gpu_run({"model.quantization": "nf4", "train.optimizer": "paged_adamw_8bit"})
    result, calls = train_watched(config)
    assert calls == {(card.kernel(), "cuda", card.dtype)}
    assert "fused MLP" in result.summary["choices"]["fast_paths"]["value"]
    assert_follows_naive_loop(card, result, config, steps=2)


@pytest.mark.parametrize("method", grid(["lora", "nf4 checkpointed", "full"], h100=["nf4 checkpointed"]))
def test_compilation(gpu_run, card, compiler, tmp_path, method):
    changes = {"train.max_steps": 3 if card.simulated else 12, "train.compile": True}
    if "nf4" in method:
        changes |= {"model.quantization": "nf4", "train.gradient_checkpointing": True}
    config = gpu_run(changes, lora=method != "full")
    with faults.counting_compilations(tmp_path / "counts"):
        result, calls = train_watched(config)
    assert calls == {(card.kernel(), "cuda", card.dtype)}
    assert_compiled_once(tmp_path / "counts")
    assert_follows_naive_loop(card, result, config, steps=4)


@pytest.mark.parametrize(
    ("architecture", "mode"),
    grid(
        product(["qwen3_5_text", "qwen3_moe", "gpt_oss"], ["eager", "compiled"]),
        h100=[("qwen3_5_text", "eager"), ("qwen3_moe", "eager")],
        t4=[("gpt_oss", "eager")],
    ),
)
def test_a_hybrid_and_mixtures_of_experts(gpu_run, card, request, tmp_path, architecture, mode):
    """Tracing is the same on every device, so tests/kernels/test_compilation.py stands in for a real GPU."""
    if compiled := mode == "compiled":
        request.getfixturevalue("compiler")
    is_mixture = architecture != "qwen3_5_text"
    # Every token takes every expert, so that rounding cannot change a token's route.
    shape = {"max_position_embeddings": 2048, "initializer_range": 0.04}
    shape |= (
        {"num_experts_per_tok": 4} if is_mixture else {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    )
    lora = LoraConfig(rank=8, alpha=8, targets=["all-linear", "experts"] if is_mixture else "all-linear")
    wake_adapter(add_adapter(make_model(architecture, **shape), lora, [])).save_pretrained(
        tmp_path / "adapter"
    )
    base = {"model.name": str(save_model(tmp_path / "base", architecture, **shape))}
    config = gpu_run(base, {"lora.adapter": str(tmp_path / "adapter"), "train.compile": compiled})
    result, calls = train_watched(config)
    assert calls == {(card.kernel(), "cuda", card.dtype)}
    paths = result.summary["choices"]["fast_paths"]["value"]
    assert ("fused experts" in paths) == is_mixture
    assert ("flash-linear-attention" in paths) == (not is_mixture and has_fla())
    assert_follows_naive_loop(card, result, config, steps=2)


def test_sizes_of_pass_are_timed(gpu_run, card, monkeypatch):
    monkeypatch.setattr(tuning, "_LIKELY_GAIN", 1000)  # so that a few steps count as a long run
    monkeypatch.setitem(tuning.SIZE_FACTORS, "cuda", (card.scale / 256, card.scale / 128, 2))
    config = gpu_run()
    result, _ = train_watched(config)
    assert result.summary["choices"]["micro_batch_tokens"]["reason"].startswith("timed for a step at")
    assert_follows_naive_loop(card, result, config)


@contextmanager
def short_of_memory_from_step_2():
    """The allocator is capped below what step 1 took."""
    take_step = loop.take_step

    def capping(run):
        torch.cuda.reset_peak_memory_stats()
        step = take_step(run)
        if step.number == 1:
            held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()
            cap = torch.cuda.memory_reserved() + 0.6 * (peak - held)
            torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
        return step

    try:
        with patch.object(loop, "take_step", capping):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_step_that_really_runs_out_of_memory_is_repeated(gpu_run, card, capsys):
    config = gpu_run({"train.global_batch_size": 16, "train.max_steps": 2, "data.eval_size": 0})
    with short_of_memory_from_step_2():
        result, _ = train_watched(config)
    assert "out of memory: the step is repeated" in capsys.readouterr().err
    first, second = curve(result.output_dir, "train/passes")
    assert first < second
    assert_follows_naive_loop(card, result, config)


@REAL_ONLY  # a kill is the same on every device, and the next test resumes on the card
def test_a_kill_and_a_resume(gpu_run, card, tmp_path, capsys):
    saving = {"train.max_steps": 40, "checkpoint.every": 2}
    command = [
        *card.python,
        "-m",
        "looptrain",
        "--config",
        write_config(gpu_run(saving), tmp_path / "x.toml"),
    ]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            wait_until(lambda: len(curve(tmp_path / "run")) >= 5, process)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL and not (tmp_path / "run/final").exists()
    resumed, _ = train_watched(gpu_run(saving))
    assert "Resuming from" in capsys.readouterr().err
    unbroken = looptrain.train(gpu_run(saving, name="unbroken"))
    assert curve(resumed.output_dir) == pytest.approx(curve(unbroken.output_dir), rel=3e-3)


@pytest.mark.parametrize(
    "optimizer", grid(["adamw", "paged_adamw", "adafactor"], h100=["adamw"], t4=["paged_adamw"])
)
def test_a_run_moves_between_the_cpu_and_the_gpu(tiny_run, card, optimizer):
    changes = {"train.optimizer": optimizer, "train.max_steps": 5, "train.tf32": False}
    with card.on_the_host():
        unmoved = looptrain.train(tiny_run(changes, name="unmoved"))
        with faults.signalled(1):
            looptrain.train(tiny_run(changes))
    with faults.signalled(3):
        looptrain.train(tiny_run(changes, {"train.device": "cuda"}))
    with card.on_the_host():
        moved = looptrain.train(tiny_run(changes))
    assert curve(moved.output_dir) == pytest.approx(curve(unmoved.output_dir), rel=1e-3)


def test_answers_and_a_merged_export(gpu_run, card):
    config = gpu_run(
        {"train.max_steps": 4}, {"export.formats": ["merged"], "eval.samples": 2, "eval.max_new_tokens": 4}
    )
    result, _ = train_watched(config)
    with card.on_the_host():
        merged = mean_loss(card.stock_model(result.output_dir / "merged"), planned(config)[1])
    before, *_, after = curve(result.output_dir, "eval/loss")
    assert abs(merged - after) < (before - after) / 5
