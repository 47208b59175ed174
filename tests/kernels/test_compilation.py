"""Compiled runs against eager ones, by the real compiler, over 12 steps of differing lengths."""

from functools import cache, partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.kernels import compilation
from looptrain.model.probes import compilation_fault
from tests import faults
from tests.model.test_fast_paths import build
from tests.reference import branching_examples, mean_loss
from tests.runs import LORA, assert_compiled_once, curve, launch_jobs, planned, settings, summary

TWELVE_STEPS = {"train.max_steps": 12, "eval.every": 5, "eval.samples": 1, "eval.max_new_tokens": 3}
COMPILED = {"train.compile": True}
CHECKPOINTED = {"train.gradient_checkpointing": True}


@pytest.fixture
def tracing_only(monkeypatch):
    """The compiler traces the code, and builds no C++."""
    monkeypatch.setattr(compilation, "_OPTIONS", None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(compilation, "_compile", cache(compilation._compile.__wrapped__))
    torch.compiler.reset()


def assert_as_eager(folder, eager, counts_file):
    assert summary(folder)["choices"]["compile"]["value"] is True and summary(folder)["fallbacks"] == {}
    assert len(set(curve(folder, "train/computed_tokens"))) > 8
    for key in "train/loss", "train/grad_norm", "eval/loss":
        assert curve(folder, key) == pytest.approx(curve(eager, key), abs=1e-3)
    assert_compiled_once(counts_file)


def assert_compiles_in_one_process(tiny_run, tmp_path, changes):
    eager = looptrain.train(tiny_run(TWELVE_STEPS, changes, name="eager")).output_dir
    with faults.counting_compilations(tmp_path / "counts"):
        looptrain.train(config := tiny_run(TWELVE_STEPS, changes, COMPILED))
    assert_as_eager(tmp_path / "run", eager, tmp_path / "counts")
    return config


@pytest.mark.slow
def test_one_process_and_its_adapter_in_stock_peft(tiny_run, tmp_path):
    """The settings are those of the DDP run below, which then finds its kernels in the compiler's cache."""
    config = assert_compiles_in_one_process(tiny_run, tmp_path, LORA | CHECKPOINTED)
    base = AutoModelForCausalLM.from_pretrained(config.model.name)
    loss = mean_loss(PeftModel.from_pretrained(base, tmp_path / "run/final"), planned(config)[1])
    assert loss == pytest.approx(curve(tmp_path / "run", "eval/loss")[-1], rel=1e-5)


@pytest.mark.oldest
@pytest.mark.usefixtures("tracing_only")
def test_4_bits_with_checkpointing_are_traced_once(tiny_run, tmp_path):
    changes = {"model.quantization": "nf4", "train.micro_batch_tokens": 100}
    assert_compiles_in_one_process(tiny_run, tmp_path, LORA | CHECKPOINTED | changes)


@pytest.mark.usefixtures("tracing_only")
@pytest.mark.parametrize(("architecture", "lora"), [("qwen3_5_text", {}), ("gpt_oss", {"targets": "auto"})])
def test_a_hybrid_and_a_mixture_with_attention_sinks_are_traced(architecture, lora):
    policy = build(architecture, lora)
    policy.use_paths(policy.possible_paths())
    assert compilation_fault(policy, branching_examples()[0], "tree", 512) is None


@pytest.mark.slow
def test_ddp_and_fsdp(tiny_model, sums_file, tmp_path):
    """Gemma 3 has two kinds of layer, of which one has a sliding window."""
    kinds = {
        "ddp": (tiny_model(), LORA | CHECKPOINTED),
        "fsdp": (tiny_model("gemma3_text"), {"train.sharding": "fsdp"}),
    }

    def config(name, folder, *changes):
        return settings(kinds[name][0], sums_file, tmp_path / folder, TWELVE_STEPS, kinds[name][1], *changes)

    jobs = [
        (config(name, name, COMPILED), "counting_compilations", f"{tmp_path / name}.json") for name in kinds
    ]
    outcome = launch_jobs(2, jobs, tmp_path)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
    for name in kinds:
        eager = looptrain.train(config(name, f"eager {name}")).output_dir
        assert_as_eager(tmp_path / name, eager, tmp_path / f"{name}.json")


@pytest.mark.slow
def test_with_dropout_a_checkpointed_layer_draws_the_same_mask(tiny_run):
    dropping = LORA | COMPILED | {"lora.dropout": 0.3, "lora.targets": ["v_proj"], "train.max_steps": 3}
    kept, checkpointed = (
        looptrain.train(tiny_run(dropping, more, name=name))
        for name, more in (("a", {}), ("b", CHECKPOINTED))
    )
    assert kept.summary["fallbacks"] == checkpointed.summary["fallbacks"] == {}
    norms = curve(checkpointed.output_dir, "train/grad_norm")
    assert norms == pytest.approx(curve(kept.output_dir, "train/grad_norm"), rel=1e-5)


def test_with_no_compiler_it_says_so_and_runs_eagerly(tiny_run, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = looptrain.train(tiny_run(COMPILED))
    assert result.status == "finished" and result.summary["choices"]["compile"]["value"] is False
    assert "no-such-compiler was not found" in result.summary["fallbacks"]["compilation"]
    assert "warning: compilation is off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("factor", "cause"),
    [(lambda: 0.5, "the losses differed"), (lambda: 1 / 0, "it raised ZeroDivisionError")],
)
def test_a_compiler_that_fails_leaves_the_run_as_an_eager_one(tiny_run, monkeypatch, factor, cause):
    def faulty(function):
        return lambda *given, **options: factor() * function(*given, **options)

    monkeypatch.setattr(compilation, "_compile", faulty)
    result, eager = looptrain.train(tiny_run(COMPILED)), looptrain.train(tiny_run(name="eager"))
    assert result.summary["fallbacks"]["compilation"].startswith(cause)
    assert curve(result.output_dir) == curve(eager.output_dir)
