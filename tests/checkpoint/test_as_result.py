"""A checkpoint wherever a command takes a run."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import looptrain
from looptrain.cli import main
from looptrain.runs.checkpoints.as_result import open_result
from tests import faults
from tests.runs import LORA, ROOT, curve, final_weights, same_weights

# More tokens than the embeddings have spare rows.
TOKEN = {"model.added_tokens": [f"<new{number}>" for number in range(15)]}


@pytest.mark.parametrize(
    "changes",
    [LORA | TOKEN, LORA | {"model.quantization": "nf4"}, TOKEN, {"model.name": "gpt2"}],
    ids=["lora", "nf4", "full", "tied"],
)
def test_the_last_checkpoint_is_written_as_final_was(tiny_run, tiny_model, changes):
    model = {"model.name": str(tiny_model(changes.get("model.name", "llama")))}
    result = looptrain.train(tiny_run(changes, model))
    opened = open_result(result.output_dir / "checkpoints/step-5")
    assert {path.name for path in opened.final.iterdir()} == {path.name for path in result.final.iterdir()}
    torch.testing.assert_close(
        final_weights(opened.final.parent), final_weights(result.output_dir), rtol=0, atol=0
    )
    if result.summary["learning"]["settings"].get("lora.rank"):
        targets = json.loads((opened.final / "adapter_config.json").read_text())["target_modules"]
        assert targets == sorted(targets)  # or a killed `predict` would take it for another model
    for name in "generation_config.json", "prompting.json", "tokenizer.json":
        assert (opened.final / name).read_text() == (result.final / name).read_text()
    scratch = opened.final.parent
    del opened
    assert not scratch.exists()


def test_every_command_takes_a_checkpoint_of_an_unfinished_run(tiny_run, sums_file, tmp_path, capsys):
    config = tiny_run(LORA, {"eval.every": 2, "checkpoint.dir": str(tmp_path / "elsewhere")})
    with faults.signalled(4):
        run = looptrain.train(config).output_dir
    checkpoint = str(tmp_path / "elsewhere/step-2")
    metrics = looptrain.load(checkpoint).evaluate(scores=[], forgetting=False)
    assert metrics["tuned"]["loss"] == pytest.approx(curve(run, "eval/loss")[1], rel=1e-5)
    assert main(["chat", checkpoint, "--prompt", "Hi", "--max-new-tokens", "2"]) == 0
    out = ["--out", str(tmp_path / "out.csv"), "--max-new-tokens", "2"]
    assert main(["predict", checkpoint, "--data", str(sums_file), *out]) == 0
    assert main(["report", checkpoint]) == main(["export", checkpoint, "--format", "merged"]) == 0
    assert load_file(run / "merged-step-2/model.safetensors") and not (run / "final").exists()

    (tmp_path / "elsewhere/step-2/shard-0.safetensors").write_bytes(b"")
    assert main(["chat", checkpoint, "--prompt", "Hi"]) == main(["eval", checkpoint + "0"]) == 2
    assert capsys.readouterr().err.count("is not a complete checkpoint") == 2


def test_users_share_one_copy_and_a_killed_ones_is_removed(tiny_run):
    checkpoint = looptrain.train(tiny_run(LORA)).output_dir / "checkpoints/step-5"
    first = open_result(checkpoint)
    written, left = first.final.stat().st_ino, first.scratch.path.with_name("of-a-killed-process")
    shutil.copytree(first.scratch.path, left)
    second = open_result(checkpoint)
    del first
    assert second.final.stat().st_ino == written and not left.exists()


def test_a_continued_adapter_need_not_be_there_any_more(tiny_run):
    first = looptrain.train(tiny_run(LORA, name="first"))
    second = looptrain.train(tiny_run({"lora.adapter": str(first.final)}))
    assert (
        f"the base is what this run started from: {first.final}" in second.summary["comparison"]["notes"][0]
    )
    shutil.rmtree(first.output_dir)
    opened = open_result(second.output_dir / "checkpoints/step-5")
    assert same_weights(opened.final.parent, second.output_dir)


def test_a_checkpoint_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy"))
    metrics = looptrain.load("run/checkpoints/step-3").evaluate(scores=[], forgetting=False)
    losses = [metrics[side]["loss"] for side in ("base", "tuned")]
    assert losses == pytest.approx(curve("run", "eval/loss"), rel=1e-4)
