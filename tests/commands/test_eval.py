import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.cli import main
from looptrain.inference import predictor
from looptrain.rollouts.sampler import Sampler
from looptrain.runs.stored import StoredRun
from tests.reference import summed_loss
from tests.runs import LORA, curve, planned, settings, summary
from tests.tiny import make_tokenizer, save_model, sums, write_jsonl

SHORT = {"eval.max_new_tokens": 4}


@pytest.fixture(scope="module")
def lora_run(tiny_model, sums_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "run"
    return looptrain.train(settings(tiny_model(), sums_file, folder, LORA, SHORT)).output_dir


def test_base_and_tuned_are_the_runs_first_and_last_evaluation(tiny_run, capsys):
    config = tiny_run(SHORT)
    folder = looptrain.train(config).output_dir
    assert main(["eval", str(folder), "--json", "--no-forgetting"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found["base"]["loss"], found["tuned"]["loss"]] == pytest.approx(
        curve(folder, "eval/loss"), rel=1e-5
    )
    scores = found["tuned"]["scores"]
    assert scores["loss"]["interval"][0] < found["tuned"]["loss"] < scores["loss"]["interval"][1]
    assert (scores["exact_match"]["count"], scores["valid_json"]["count"]) == (5, 0)

    # The loss is a ratio of two sums over rows, so its standard error comes from the delta method.
    base, held_out = AutoModelForCausalLM.from_pretrained(config.model.name), planned(config)[1]
    losses = np.array([summed_loss(base, [each], backward=False) for each in held_out])
    targets = np.array([each.targets for each in held_out])
    mean = losses.sum() / targets.sum()
    gradient = np.array([1, -mean]) / targets.mean()
    error = np.sqrt(gradient @ np.cov(losses, targets) @ gradient / len(held_out))
    assert found["base"]["scores"]["loss"]["interval"] == pytest.approx(
        [mean - 2.7764 * error, mean + 2.7764 * error],  # Student's quantile for 5 rows
        rel=1e-4,
    )


def test_other_rows_and_changed_training_data(tiny_run, tmp_path, capsys):
    data, other = write_jsonl(tmp_path / "a.jsonl", sums(23)), write_jsonl(tmp_path / "b.jsonl", sums(30))
    folder = str(looptrain.train(tiny_run(LORA, SHORT, {"data.path": str(data)})).output_dir)
    assert main(["eval", folder, "--data", str(other), "--scores", "stops", "--no-forgetting"]) == 0
    output = capsys.readouterr()
    assert "18 of the 30 rows also appear in training, and are left out." in output.out
    assert [line.split()[:2] for line in output.out.splitlines() if "stops" in line] == [["stops", "12"]]

    write_jsonl(data, sums(24))
    assert main(["eval", folder]) == 2
    assert "has changed since it was trained" in capsys.readouterr().err
    data.unlink()
    assert main(["eval", folder, "--data", str(other), "--scores", "--no-forgetting"]) == 0
    assert "18 of the 30 rows also appear in training" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["model.name", "train.init_from"])
def test_rows_that_an_earlier_stage_trained_on_give_no_verdict(tiny_run, key):
    first = looptrain.train(tiny_run(LORA, SHORT, {"data.eval_size": 0}, name="first")).output_dir
    start = first if key == "model.name" else next(first.glob("checkpoints/step-*"))
    second = looptrain.train(tiny_run(LORA, SHORT, {key: str(start)}, name="second")).output_dir
    found = looptrain.load(second).evaluate(scores=[], forgetting=False)
    assert found["overlapping"] == 5 and found.verdict == "too few rows to tell"


def test_a_reference_that_max_length_cut_is_never_scored(tiny_run, tmp_path):
    rows = [{"prompt": f"Count to {n}.", "completion": "1 2 3 " * (1 + n % 2 * 20)} for n in range(30)]
    settings = {"data.path": str(write_jsonl(tmp_path / "a.jsonl", rows)), "data.max_length": 80}
    model = looptrain.load(
        looptrain.train(tiny_run(LORA, SHORT, settings, {"data.eval_size": 10})).output_dir
    )
    results = model.evaluate(scores=["exact_match"], forgetting=False).row_results
    assert {(each["reference"] == "1 2 3 ", "answer" in each) for each in results} == {
        (True, True),
        (False, False),
    }


def test_predict_allows_for_the_longest_trained_answer(lora_run, monkeypatch):
    monkeypatch.setattr(predictor.Decoding, "max_new_tokens", 8)  # in place of 512
    folder = StoredRun(lora_run)
    longest = max(len(row["completion"]) for row in sums(23))  # a byte is a token
    assert longest < predictor.decoding_for(folder, None, predictor.GREEDY, 0).max_new_tokens < 2 * longest
    assert predictor.decoding_for(folder, 3, predictor.GREEDY, 0).max_new_tokens == 3


def test_eval_lets_an_answer_run_far_past_a_short_reference(tiny_run, monkeypatch):
    model, limits = looptrain.load(looptrain.train(tiny_run({"train.max_steps": 1})).output_dir), []
    monkeypatch.setattr(Sampler, "answer", lambda _, prompts, limit, **__: limits.append(limit) or [[5]])
    model.evaluate(limit=1, scores=["stops"], forgetting=False)
    assert limits == [512, 512]


def test_a_files_rows_are_all_accounted_for_and_never_overwritten(lora_run, sums_file, tmp_path, capsys):
    folder = lora_run
    model, rows, quick = looptrain.load(folder), sums(23), {"scores": [], "forgetting": False}
    held_out = [rows[each["row"] - 1] for each in model.evaluate(**quick).row_results]
    [lost] = model.evaluate([*held_out, {"prompt": "Why?", "completion": ""}], **quick)["warnings"]
    assert lost.startswith("Not measured (") and lost.endswith("1 row (row 6).")
    assert model.evaluate(rows, **quick)["overlapping"] == 18
    file = write_jsonl(tmp_path / "test.jsonl", held_out)
    for out in file, sums_file:
        assert main(["eval", str(folder), "--data", str(file), "--out", str(out)]) == 2
    assert capsys.readouterr().err.count("would overwrite an input") == 2


def test_a_run_with_relative_paths_opens_from_another_folder(tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "base")
    write_jsonl(tmp_path / "a.jsonl", sums(23))
    looptrain.train(tiny_run(LORA, {"model.name": "base", "data.path": "a.jsonl"}))
    monkeypatch.chdir(tmp_path / "run")
    assert main(["eval", ".", "--json", "--scores", "--no-forgetting"]) == 0
    assert json.loads(capsys.readouterr().out)["tuned"]["loss"] == pytest.approx(
        curve(".", "eval/loss")[-1], rel=1e-5
    )
    assert len({file.stat().st_mode for file in (tmp_path / "run/final").iterdir()}) == 1


@pytest.fixture(scope="module")
def two_runs(tiny_model, tmp_path_factory):
    """On the same 21 held-out rows, and the second trained faster."""
    folder = tmp_path_factory.mktemp("runs")
    data = write_jsonl(folder / "rows.jsonl", sums(60))
    changes = [LORA | SHORT | {"data.eval_size": 21, "train.learning_rate": rate} for rate in (4e-5, 5e-3)]
    configs = [
        settings(tiny_model(), data, folder / name, own) for name, own in zip("ab", changes, strict=True)
    ]
    return [str(looptrain.train(config).output_dir) for config in configs]


def evaluated(capsys, *arguments, forgetting=False):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json", *([] if forgetting else ["--no-forgetting"])]) == 0
    return json.loads(capsys.readouterr().out)


def test_when_every_row_improves_the_verdict_is_better_though_the_intervals_overlap(
    two_runs, tmp_path, capsys
):
    found = evaluated(capsys, two_runs[0], "--out", tmp_path / "rows.jsonl")
    change, base, tuned = found["difference"]["loss"], found["base"], found["tuned"]
    assert tuned["scores"]["loss"]["interval"][1] > base["scores"]["loss"]["interval"][0]
    assert (found["verdict"], change["improved"], change["count"]) == ("better", 21, 21)
    assert change["value"] == pytest.approx(tuned["loss"] - base["loss"]) and change["interval"][1] < 0
    assert [base["loss"], tuned["loss"]] == pytest.approx(curve(two_runs[0], "eval/loss"), rel=1e-5)
    assert summary(two_runs[0])["comparison"]["difference"]["loss"]["interval"] == pytest.approx(
        change["interval"], rel=1e-3
    )
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert len(rows) == 21 and all(row["loss"] < row["base_loss"] and row["cut"] for row in rows)
    assert found["worst"][0] == max(rows, key=lambda row: row["loss"])
    assert f"What is {rows[0]['row'] - 1} plus" in rows[0]["prompt"]


def test_two_runs_are_compared_and_a_run_never_beats_itself(two_runs, capsys):
    slow, fast = two_runs
    found = evaluated(capsys, slow, fast, "--scores")
    gap = curve(fast, "eval/loss")[-1] - curve(slow, "eval/loss")[-1]
    assert (found["verdict"], found["runs"]) == ("better", two_runs)
    assert found["difference"]["loss"]["value"] == pytest.approx(gap, rel=1e-3)
    assert evaluated(capsys, fast, slow, "--scores")["verdict"] == "worse"
    assert evaluated(capsys, slow, slow)["verdict"] == "no change"
    few = evaluated(capsys, slow, fast, "--limit", 3)
    assert (few["verdict"], few["rows"], few["difference"]["stops"]["count"]) == (
        "too few rows to tell",
        3,
        3,
    )


def test_runs_with_other_splits_are_compared_only_on_rows_that_neither_trained(two_runs, tiny_run, capsys):
    data = {"data.path": str(Path(two_runs[0]).parent / "rows.jsonl"), "train.seed": 1, "data.eval_size": 21}
    configs = [tiny_run(LORA, data, {"train.seed": 42}), tiny_run(LORA, data)]
    common = set.intersection(*({each.row for each in planned(config)[1]} for config in configs))
    found = evaluated(capsys, two_runs[0], looptrain.train(configs[1]).output_dir, "--scores")
    assert 0 < found["rows"] == len(common) < 21 and "in common" in found["notes"][0]


def test_forgetting_is_the_change_in_loss_and_the_divergence_on_general_text(two_runs, tmp_path, capsys):
    texts = ["The sea is calm tonight, and the tide is full.", "Nothing will come of nothing: speak again."]
    file = write_jsonl(tmp_path / "general.jsonl", [{"text": text} for text in texts])
    found = evaluated(capsys, two_runs[1], "--scores", "--general", file, forgetting=True)["forgetting"]
    model = AutoPeftModelForCausalLM.from_pretrained(Path(two_runs[1], "final"))
    changes, divergences = [], []
    for text in texts:
        ids = torch.tensor([make_tokenizer().encode(text + "<|im_end|>")])
        half = ids.shape[1] // 2
        with torch.no_grad():
            tuned = model(ids).logits[0, half - 1 : -1].log_softmax(-1)
            with model.disable_adapter():
                base = model(ids).logits[0, half - 1 : -1].log_softmax(-1)
        changes.append((base - tuned).gather(1, ids[0, half:, None]))
        divergences.append((base.exp() * (base - tuned)).sum(-1))
    assert found["loss"]["value"] == pytest.approx(float(torch.cat(changes).mean()), rel=1e-3)
    assert found["divergence"]["value"] == pytest.approx(float(torch.cat(divergences).mean()), rel=0.02)
    assert evaluated(capsys, two_runs[1], "--scores", forgetting=True)["forgetting"]["loss"]["count"] == 24


def test_a_teacher_that_has_changed_measures_nothing(tiny_run, tiny_model, tmp_path, capsys):
    teacher = shutil.copytree(tiny_model(), tmp_path / "teacher")
    method = {"method.name": "distill", "method.teacher": str(teacher)}
    folder = looptrain.train(tiny_run(LORA, SHORT, method)).output_dir
    shutil.copytree(tiny_model("qwen3"), teacher, dirs_exist_ok=True)
    assert main(["eval", str(folder)]) == 2 and "have changed" in capsys.readouterr().err
