"""Every method against a naive loop, in every layout, and across a kill."""

import copy
import math
from pathlib import Path

import pytest
from peft import PeftModel
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.methods.context import Context
from tests import faults
from tests.methods import naive
from tests.methods.cases import CASES, sampled
from tests.runs import (
    LORA,
    ROOT,
    curve,
    history,
    launch_jobs,
    planned,
    same_weights,
)

WITH_A_NAIVE_LOOP = [case for case in CASES if case != "distill on policy"]
# IPO and SimPO keep no more between steps than DPO does.
KILLED = ["dpo", "orpo", "kto", "distill on policy", "grpo with kl"]
THREE = {"train.gradient_accumulation_steps": 3, "train.gradient_checkpointing": True}
# Each family on two ranks in both ways, and in one and three micro-batches.
ON_TWO = {
    "dpo": [{}, THREE | {"train.sharding": "fsdp"}],
    "orpo": [THREE],
    "kto": [{"train.sharding": "fsdp"}],
    "distill": [THREE],
    "distill on policy": [{"train.sharding": "fsdp"}],
    "grpo": [{}],
    "grpo with kl": [THREE | {"train.sharding": "fsdp"}],
}


def loaded(config):
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    return PeftModel.from_pretrained(model, config.lora.adapter, is_trainable=True) if config.lora else model


def naive_losses(config, model):
    """Yield each step's loss under the model as it is by then."""
    method, start = config.method, copy.deepcopy(model)
    if method.name == "grpo":
        options = method.group_size, method.beta, method.temperature, method.weighting
        yield from (naive.grpo_loss(model, start, *step, *options) for step in sampled(config))
        return
    for examples in planned(config)[0]:
        if method.name == "distill":
            teacher = AutoModelForCausalLM.from_pretrained(method.teacher, attn_implementation="eager")
            yield naive.distill_loss(model, teacher, examples, method.divergence, method.temperature)
        elif method.name == "kto":
            yield naive.kto_loss(model, start, examples)
        else:
            yield naive.pair_loss(method.name, model, start, examples)


def assert_follows_the_naive_loop(config):
    model = loaded(config)
    naive.assert_same_training(config.train.output_dir, model, naive_losses(config, model))


# Each case once, as a full fine-tune in one micro-batch or an adapter in three. Two ranks take the others.
@pytest.mark.parametrize(
    ("case", "adapter"),
    [
        pytest.param(case, at % 2 == 1, marks=[pytest.mark.oldest] if case in ("dpo", "grpo") else [])
        for at, case in enumerate(WITH_A_NAIVE_LOOP)
    ],
)
@pytest.mark.probed
def test_one_rank(method_run, tmp_path, case, adapter):
    config = method_run(case, tmp_path / "run", THREE if adapter else {}, adapter=adapter)
    looptrain.train(config)
    assert curve(tmp_path / "run", "train/passes")[0] == (3 if adapter else 1)
    assert_follows_the_naive_loop(config)
    if case == "dpo":
        assert curve(tmp_path / "run")[0] == pytest.approx(math.log(2), abs=1e-6)


def test_two_ranks(method_run, tmp_path):
    configs = [
        (case, method_run(case, tmp_path / f"{case} {at}", layout, adapter=at == 0))
        for case, layouts in ON_TWO.items()
        for at, layout in enumerate(layouts)
    ]
    failing = {
        "train.sharding": "fsdp",
        "method.rewards": [f"{ROOT}/tests/methods/rewards.py:fails_at_step_2"],
    }
    last = method_run("grpo", tmp_path / "failing", failing), "refused", str(tmp_path / "refusal")
    outcome = launch_jobs(2, [*(config for _, config in configs), last], tmp_path)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
    assert "raised ZeroDivisionError" in (tmp_path / "refusal").read_text()
    assert (tmp_path / "failing/checkpoints/step-1/shard-1.safetensors").exists()
    for at, (case, config) in enumerate(configs):
        if case in WITH_A_NAIVE_LOOP:
            assert_follows_the_naive_loop(config)
        if config.method.sampled_tokens:
            alone = looptrain.train(method_run(case, tmp_path / f"alone {at}", adapter=bool(config.lora)))
            for key in (
                "train/tokens",
                "train/loss",
                "train/grad_norm",
                "train/reward",
                "eval/loss",
                "eval/reward",
            ):
                assert curve(config.train.output_dir, key) == pytest.approx(
                    curve(alone.output_dir, key), rel=1e-4, abs=1e-6
                )
            if case.startswith("grpo"):
                journals = (Path(f"{each}.journal") for each in (config.train.output_dir, alone.output_dir))
                assert len({journal.read_text() for journal in journals}) == 1


@pytest.mark.parametrize("case", KILLED)
def test_a_killed_run_ends_as_an_unbroken_one(method_run, tmp_path, capsys, case):
    """A full fine-tune is killed in its second epoch."""
    config = method_run(case, folder := tmp_path / "run", {"train.max_steps": 4, "checkpoint.every": 1})
    assert "SIGKILL" in launch_jobs(1, [(config, "signalled", 4, 0, "SIGKILL")], tmp_path).stderr
    if case == "kto":  # it is then computed again, from the starting weights
        (folder / "reference.safetensors").unlink()
    resumed = looptrain.train(config).output_dir.rename(tmp_path / "resumed")
    assert "Resuming from" in capsys.readouterr().err
    looptrain.train(config)
    assert history(resumed) == history(folder) and same_weights(resumed, folder)


def test_a_time_limit_ends_the_references_pass_and_each_start_gets_further(method_run, tmp_path):
    stored = []
    for _ in range(2):
        result = looptrain.train(method_run("dpo", tmp_path / "run", {"train.time_limit": "0.001s"}))
        assert result.status == "stopped" and not result.metrics
        stored.append(len(load_file(tmp_path / "run/reference.safetensors")["sums"]))
    assert stored == [2 * 6, 2 * 12]
    looptrain.train(config := method_run("dpo", tmp_path / "run"))
    assert_follows_the_naive_loop(config)


def test_the_reference_runs_once_and_another_starts_is_not_used(method_run, tmp_path, monkeypatch):
    measured, log_probs = [], Context.log_probs
    monkeypatch.setattr(
        Context,
        "log_probs",
        lambda self, policy, groups: measured.extend(groups) or log_probs(self, policy, groups),
    )
    first = method_run("dpo", tmp_path / "run", LORA, {"train.max_steps": 6})
    with faults.crash(1), pytest.raises(ZeroDivisionError):
        looptrain.train(first)
    assert len(measured) == 17
    second = method_run("dpo", tmp_path / "run", {"train.max_steps": 6}, adapter=True)
    with faults.signalled(4):
        looptrain.train(second)
    looptrain.train(second)
    assert len(measured) == 17 + 6 + 17  # one step's rows showed that the file was another model's
    assert curve(tmp_path / "run")[0] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(
    ("case", "model"),
    [
        ("dpo", "nf4"),
        ("distill", "nf4"),
        ("kto", "hybrid"),
        ("grpo", "hybrid"),
        ("dpo", "padded with dropout"),
        ("distill", "padded with dropout"),
        ("grpo", "padded with dropout"),
    ],
)
def test_other_models_out_of_memory(method_run, tiny_model, tmp_path, case, model):
    changes = {
        "nf4": LORA
        | {"model.quantization": "nf4"}
        | ({"method.teacher_quantization": "nf4"} if case == "distill" else {}),
        "hybrid": {"model.name": str(tiny_model("qwen3_5_text"))},
        "padded with dropout": {"model.name": str(tiny_model("bloom", hidden_dropout=0.3))},
    }[model]
    config = method_run(case, tmp_path / "run", changes, {"train.micro_batch_tokens": 600})
    with faults.out_of_memory(2, above=170):
        result = looptrain.train(config)
    assert result.summary["skipped_steps"] == 0 and result.summary["verdict"]
    if model != "nf4":
        assert_follows_the_naive_loop(config)
    elif case == "dpo":
        assert curve(result.output_dir)[0] == pytest.approx(math.log(2), abs=1e-5)
