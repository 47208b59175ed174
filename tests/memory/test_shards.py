"""Frozen weights that are divided between two ranks, against the same runs on one process."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import looptrain
from looptrain.config.load import with_settings
from looptrain.runs.history import read_lines
from tests import faults
from tests.memory.same import QLORA, assert_same_run
from tests.runs import LORA, launch_jobs, summary
from tests.tiny import make_tokenizer

FSDP = {"train.sharding": "fsdp"}
EVERYTHING = FSDP | {"train.offload": True, "train.offload_weights": True}
TILING = {"train.tiling": True}
ANSWERS = {"eval.samples": 3, "eval.max_new_tokens": 4}


def samples(config):
    lines = read_lines(Path(config.train.output_dir, "samples.jsonl"))
    return [each["answer"] for line in lines for each in line["samples"]]


def assert_as_alone(deep_run, tmp_path, cases):
    """Each case is a method, an architecture, its settings, and those that only the two ranks have."""
    pairs = {
        name: [
            deep_run(method, tmp_path / f"{name} {side}", common, extra, architecture=architecture)
            for side, extra in enumerate([on_two, {}])
        ]
        for name, (method, architecture, common, on_two, *_) in cases.items()
    }
    outcome = launch_jobs(2, [(pairs[name][0], *case[4:]) for name, case in cases.items()], tmp_path)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
    for on_two, alone in pairs.values():
        looptrain.train(alone)
        assert_same_run(on_two, alone)
        assert not summary(on_two.train.output_dir)["fallbacks"]
        assert not on_two.eval.samples or samples(on_two) == samples(alone)
    return {name: summary(pair[0].train.output_dir)["choices"] for name, pair in pairs.items()}


@pytest.mark.oldest
def test_qlora_on_two_ranks(deep_run, tmp_path):
    cases = {
        "sft": ("sft", "llama", QLORA | ANSWERS, FSDP, "weighing_codes", str(tmp_path / "shares.json")),
        "dpo": ("dpo", "llama", QLORA, EVERYTHING),
        "grpo": ("grpo", "llama", QLORA, EVERYTHING),
    }
    assert_as_alone(deep_run, tmp_path, cases)
    shares = json.loads((tmp_path / "shares.json").read_text())
    assert shares["quantized"] == 0.5 and 0.5 <= shares["held"] < 0.52


@pytest.mark.slow
def test_other_models_and_layouts(deep_run, tiny_model, tmp_path):
    stored = AutoModelForCausalLM.from_pretrained(
        tiny_model(num_hidden_layers=3),
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
    )
    stored.save_pretrained(tmp_path / "stored")
    make_tokenizer().save_pretrained(tmp_path / "stored")
    teacher = {"method.name": "distill", "method.teacher": str(tiny_model("qwen3", num_hidden_layers=3))}
    cases = {
        "transposed": ("sft", "gpt2", QLORA | {"model.double_quant": False}, FSDP),
        "dora": ("sft", "qwen2", QLORA | {"lora.dora": True, "model.quantization": "fp4"}, FSDP),
        "modules": ("sft", "llama", LORA | {"lora.targets": ["q_proj"], "lora.train_modules": ["mlp"]}, FSDP),
        "experts": ("sft", "qwen3_moe", QLORA, EVERYTHING),
        "plain experts": ("sft", "mixtral", LORA, FSDP),
        "outside": ("sft", "llama", QLORA | {"model.name": str(tiny_model("gemma4_text"))}, FSDP),
        "stored": ("sft", "llama", LORA | {"model.name": str(tmp_path / "stored")}, FSDP),
        "teacher": ("sft", "llama", teacher | {"method.teacher_quantization": "nf4"}, FSDP | TILING),
        "never gathered": ("grpo", "llama", QLORA, FSDP, "without_room_to_gather"),
        "ddp": ("sft", "llama", QLORA | ANSWERS, EVERYTHING | {"train.sharding": "none"}),
    }
    assert_as_alone(deep_run, tmp_path, cases)


def test_auto_shards_only_a_model_that_does_not_fit(deep_run, tiny_model, tmp_path):
    model = {"model.name": str(tiny_model(num_hidden_layers=5))}
    cases = {
        "fits": ("sft", "llama", model, {}),
        "large": ("sft", "llama", model, {}, "with_memory", 4_600_000),
    }
    choices = assert_as_alone(deep_run, tmp_path, cases)
    assert [choices[name]["processes"]["reason"].partition(";")[0] for name in cases] == ["DDP", "FSDP"]


def test_a_run_moves_from_two_ranks_to_one_and_back_and_exports(deep_run, tmp_path):
    common = QLORA | {"train.max_steps": 6, "export.formats": ["merged"]}
    moved, unmoved = (deep_run("sft", tmp_path / name, common) for name in ("moved", "unmoved"))
    sharded = with_settings(moved, FSDP)
    assert "Stopped" in launch_jobs(2, [(sharded, "signalled", 2)], tmp_path).stderr
    with faults.signalled(4):
        assert looptrain.train(moved).status == "stopped"
    outcome = launch_jobs(2, [sharded], tmp_path)
    assert outcome.returncode == 0 and "Resuming" in outcome.stderr, outcome.stderr[-6000:]
    looptrain.train(unmoved)
    assert_same_run(moved, unmoved)
    first, second = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name / "merged") for name in ("moved", "unmoved")
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=1e-3, rtol=0)
