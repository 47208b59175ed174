import json

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.cli import main
from tests.reference import summed_loss
from tests.runs import LORA, curve, planned
from tests.tiny import save_model, sums, write_jsonl

SHORT = {"eval.max_new_tokens": 4}


@pytest.mark.parametrize("method", [LORA, {}], ids=["lora", "full"])
def test_base_and_tuned_are_the_runs_first_and_last_evaluation(tiny_run, method, capsys):
    config = tiny_run(method, SHORT)
    folder = looptrain.train(config).output_dir
    assert main(["eval", str(folder), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert [figures["base"]["loss"], figures["tuned"]["loss"]] == pytest.approx(
        curve(folder, "eval/loss"), rel=1e-5
    )
    scores = figures["tuned"]["scores"]
    assert scores["loss"]["interval"][0] < figures["tuned"]["loss"] < scores["loss"]["interval"][1]
    assert (scores["exact_match"]["count"], scores["valid_json"]["count"]) == (5, 0)

    # The loss is a ratio of two sums over rows, so its standard error comes from the delta method.
    base, held_out = AutoModelForCausalLM.from_pretrained(config.model.name), planned(config)[1]
    losses = np.array([summed_loss(base, [each], backward=False) for each in held_out])
    targets = np.array([each.targets for each in held_out])
    mean = losses.sum() / targets.sum()
    gradient = np.array([1, -mean]) / targets.mean()
    error = np.sqrt(gradient @ np.cov(losses, targets) @ gradient / len(held_out))
    assert figures["base"]["scores"]["loss"]["interval"] == pytest.approx(
        [mean - 1.96 * error, mean + 1.96 * error], rel=1e-4
    )


def test_other_rows_and_changed_training_data(tiny_run, tmp_path, capsys):
    data, other = write_jsonl(tmp_path / "a.jsonl", sums(23)), write_jsonl(tmp_path / "b.jsonl", sums(30))
    folder = str(looptrain.train(tiny_run(LORA, SHORT, {"data.path": str(data)})).output_dir)
    assert main(["eval", folder, "--data", str(other), "--scores", "stops"]) == 0
    output = capsys.readouterr()
    assert "were also trained on" in output.err
    assert [line.split()[:2] for line in output.out.splitlines() if "stops" in line] == [["stops", "30"]]

    write_jsonl(data, sums(24))
    assert main(["eval", folder]) == 2
    assert "has changed since it was trained" in capsys.readouterr().err
    data.unlink()
    assert main(["eval", folder, "--data", str(other), "--scores"]) == 0


def test_a_run_with_relative_paths_opens_from_another_folder(tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "base")
    write_jsonl(tmp_path / "a.jsonl", sums(23))
    looptrain.train(tiny_run(LORA, {"model.name": "base", "data.path": "a.jsonl"}))
    monkeypatch.chdir(tmp_path / "run")
    assert main(["eval", ".", "--json", "--scores"]) == 0
    assert json.loads(capsys.readouterr().out)["tuned"]["loss"] == pytest.approx(
        curve(".", "eval/loss")[-1], rel=1e-5
    )
    assert len({file.stat().st_mode for file in (tmp_path / "run/final").iterdir()}) == 1
