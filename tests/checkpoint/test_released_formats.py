"""A run folder of each released format must resume. These fixtures are never made again: add new ones."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.cli import main
from looptrain.compat import missing_library
from looptrain.config.schema import LoraConfig, ModelConfig
from looptrain.model import assemble
from looptrain.model.base import find_base
from looptrain.model.load import load_model
from looptrain.model.lora import add_adapter
from looptrain.runs.checkpoints.shards import read_shards, write_shard
from looptrain.runs.migrations import FORMAT_VERSION
from tests import faults
from tests.reference import branching_examples, summed_loss
from tests.runs import LORA, ROOT, curve, final_weights


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.oldest
def test_a_stored_run_resumes(version, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/fixtures/format-{version}", tmp_path / "stored"))
    result = looptrain.train(looptrain.load_config("run/config.toml"))
    assert "Resuming from run/checkpoints/step-3" in capsys.readouterr().err
    for key, expected in json.loads((tmp_path / "stored/expected.json").read_text()).items():
        assert curve(result.output_dir, key) == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def second_release(tmp_path, monkeypatch):
    """Its runs split rows that share prompts, read Windows-1252, cut a row and took SimPO's old defaults."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/release-25fa945", tmp_path / "stored"))
    shutil.copytree(ROOT / "tests/fixtures/format-1/model", "model")
    return json.loads((tmp_path / "stored/expected.json").read_text())


@pytest.mark.parametrize(
    "config", ["{}.toml", "{}-stopped/config.toml"], ids=["users config", "stored config"]
)
@pytest.mark.parametrize("method", ["sft", "dpo", "simpo"])
def test_a_stopped_run_of_the_second_release_resumes_twice(second_release, method, config):
    config = config.format(method)
    with faults.signalled(4):
        assert looptrain.train(looptrain.load_config(config)).summary["step"] == 3
    result = looptrain.train(looptrain.load_config(config))
    for key, expected in second_release[method].items():
        assert curve(result.output_dir, key) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_finished_run_of_the_second_release_evaluates_and_exports(second_release, method, capsys):
    run = f"{method}-finished"
    assert main(["--config", f"{method}.toml", "--train.output_dir", run]) == 0
    assert "already finished" in capsys.readouterr().err
    assert main(["eval", run, "--json", "--no-forgetting"]) == 0
    measured = json.loads(capsys.readouterr().out)
    assert measured["verdict"] != "better", "its held-out prompts were trained on"
    assert main(["export", run, "--format", "merged"]) == 0
    assert main(["report", run]) == 0


def test_a_new_file_is_read_by_todays_rules_for_an_old_run(second_release, tmp_path):
    answers = ["Łódź czeka przy molo, a żagiel już schnie.", "Żeglarz wiąże węzeł i płynie na północ."]
    table = "question,answer\n" + "".join(f'Gdzie {n}?,"{answers[n % 2]}"\n' for n in range(6))
    (tmp_path / "new.csv").write_text(table, encoding="cp1250")
    model = looptrain.load("sft-finished")
    found = model.evaluate(tmp_path / "new.csv", scores=["exact_match"], max_new_tokens=2, forgetting=False)
    assert {row["reference"] for row in found.row_results} == set(answers)


def test_a_released_default_sends_no_text_to_trackers(second_release):
    stored = "sft-stopped/config.toml"
    assert not looptrain.load_config(stored).log.data_text
    assert looptrain.load_config(stored, {"log.data_text": True}).log.data_text


def test_a_run_that_left_no_weights_starts_over_by_todays_rules(second_release):
    shutil.rmtree("dpo-stopped/checkpoints")
    result = looptrain.train(looptrain.load_config("dpo.toml"))
    assert json.loads((result.output_dir / "preflight.json").read_text())["eval_overlap"] == 0


@pytest.mark.parametrize("is_adapter", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3"])
def test_a_multimodal_checkpoint_of_the_first_release_loads(tiny_model, tmp_path, architecture, is_adapter):
    """That release used Transformers' causal class, which renames Qwen3.5 and keeps Gemma's tower."""
    settings = ModelConfig(name=str(tiny_model(architecture)))
    old = AutoModelForCausalLM.from_pretrained(settings.name)
    new = load_model(find_base(settings), settings, "eager", torch.float32, torch.device("cpu"))
    if is_adapter:
        old = peft.get_peft_model(old, peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj"]))
        new = add_adapter(new, LoraConfig(rank=4, targets=["q_proj"]), [])
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in (old, new)]

    def step(model, optimizer):
        loss = summed_loss(model, branching_examples())
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step(old, optimizers[0])
    _, scalars = write_shard(tmp_path / "shard", old, optimizers[:1])
    read_shards([tmp_path / "shard"], new, optimizers[1:], scalars)
    for _ in range(2):
        assert step(new, optimizers[1]) == pytest.approx(step(old, optimizers[0]), rel=1e-4)


@pytest.mark.skipif(
    bool(missing_library("", "peft", "0.22")), reason="older versions do not reach these experts"
)
def test_experts_that_all_linear_reached_in_the_first_release_stay_adapted(tiny_run, tiny_model, monkeypatch):
    as_stored = LORA | {"lora.targets": "all-linear", "model.name": str(tiny_model("qwen3_next"))}
    config = tiny_run(as_stored, {"checkpoint.every": 2})
    with monkeypatch.context() as released:
        released.setattr(
            assemble, "add_adapter", lambda *given: add_adapter(*given[:3], as_first_release=True)
        )
        whole = looptrain.train(config)
    weights = final_weights(whole.output_dir)
    start = {"train.init_from": str(whole.output_dir / "checkpoints/step-4"), "train.max_steps": 1}
    further = looptrain.train(tiny_run(as_stored, start, name="further"))
    assert final_weights(further.output_dir).keys() == weights.keys()
    shutil.rmtree(whole.final)
    shutil.rmtree(whole.output_dir / "checkpoints/step-5")
    resumed = final_weights(looptrain.train(config).output_dir)
    assert any(".experts." in name for name in weights) and resumed.keys() == weights.keys()
    assert all(torch.equal(resumed[name], weights[name]) for name in weights)
