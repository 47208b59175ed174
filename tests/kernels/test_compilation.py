"""Compiled runs against eager ones, by the real compiler, over 12 steps of differing lengths."""

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.kernels import compilation
from tests import faults
from tests.reference import mean_loss
from tests.runs import LORA, assert_compiled_once, curve, launch_jobs, planned, settings, summary

TWELVE_STEPS = {"train.max_steps": 12, "eval.every": 5, "eval.samples": 1, "eval.max_new_tokens": 3}
COMPILED = {"train.compile": True}
RECOMPUTED = {"train.gradient_checkpointing": True}


def assert_as_eager(folder, eager, counts_file):
    assert summary(folder)["choices"]["compile"]["value"] is True and summary(folder)["fallbacks"] == {}
    assert len(set(curve(folder, "train/computed_tokens"))) > 8
    for key in "train/loss", "train/grad_norm", "eval/loss":
        assert curve(folder, key) == pytest.approx(curve(eager, key), abs=1e-3)
    assert_compiled_once(counts_file)


@pytest.mark.parametrize(
    "method",
    [LORA, LORA | RECOMPUTED | {"model.quantization": "nf4", "train.micro_batch_tokens": 100}],
    ids=["lora", "nf4 recomputed"],
)
def test_one_process(tiny_run, tmp_path, method):
    eager = looptrain.train(tiny_run(TWELVE_STEPS, method, name="eager")).output_dir
    with faults.counting_compilations(tmp_path / "counts"):
        looptrain.train(tiny_run(TWELVE_STEPS, method, COMPILED))
    assert_as_eager(tmp_path / "run", eager, tmp_path / "counts")


def test_an_adapter_trained_under_compile_loads_in_stock_peft(tiny_run):
    config = tiny_run(LORA, COMPILED)
    result = looptrain.train(config)
    reloaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(config.model.name), result.final
    )
    assert result.summary["choices"]["compile"]["value"] is True
    assert mean_loss(reloaded, planned(config)[1]) == pytest.approx(result.metrics[-1]["eval/loss"], rel=1e-5)


@pytest.mark.slow
def test_ddp_and_fsdp(tiny_model, sums_file, tmp_path):
    """Gemma 3 has two kinds of layer, of which one has a sliding window."""
    kinds = {
        "ddp": (tiny_model(), LORA | RECOMPUTED),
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


def test_with_dropout_a_recomputed_layer_draws_the_same_mask(tiny_run):
    dropping = LORA | COMPILED | {"lora.dropout": 0.3, "lora.targets": ["v_proj"], "train.max_steps": 3}
    kept, recomputed = (
        looptrain.train(tiny_run(dropping, more, name=name)) for name, more in (("a", {}), ("b", RECOMPUTED))
    )
    assert kept.summary["fallbacks"] == recomputed.summary["fallbacks"] == {}
    norms = curve(recomputed.output_dir, "train/grad_norm")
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
