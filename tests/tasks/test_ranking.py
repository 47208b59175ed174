"""`eval` on a file's own columns, on plain models, and on several runs."""

import json
import math

import pytest
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.cli import main
from looptrain.rollouts.sampler import Sampler
from looptrain.runtime import processes
from looptrain.runtime.device import Hardware
from tests.methods.cases import rows_for
from tests.reference import mean_loss
from tests.runs import LORA, curve, planned, settings
from tests.tiny import write_jsonl

QUICK = ["--no-forgetting", "--max-new-tokens", "3"]
QUIZ = [{"task": f"Twice {at}?", "worked": f"So #### {2 * at}", "level": "easy"} for at in range(6)]
COLUMNS = ["--columns", "prompt=task,completion=worked"]


@pytest.fixture(scope="module")
def sweep(tiny_model, sums_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    runs = [
        {"train.learning_rate": rate, "data.eval_size": 12, "train.epochs": 4} for rate in (1e-3, 1e-2, 1e-4)
    ]
    return [
        str(looptrain.train(settings(tiny_model(), sums_file, folder / str(at), LORA, each)).output_dir)
        for at, each in enumerate(runs)
    ]


@pytest.fixture
def quiz(tmp_path):
    return str(write_jsonl(tmp_path / "quiz.jsonl", QUIZ))


def evaluated(capsys, *words):
    assert main(["eval", *map(str, words), *QUICK, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def naive_loss(model, file, tmp_path, changes):
    config = settings(model, file, tmp_path / "none", {"data.eval_path": file, **changes})
    return mean_loss(AutoModelForCausalLM.from_pretrained(model), planned(config)[1])


def test_runs_and_a_plain_model_are_ranked_and_paired_with_the_best(sweep, tiny_model, tmp_path, capsys):
    found = evaluated(capsys, sweep[0], tiny_model(), *sweep[1:], "--out", tmp_path / "rows.jsonl")
    losses = {run: curve(run, "eval/loss")[-1] for run in sweep} | {
        str(tiny_model()): curve(sweep[0], "eval/loss")[0]
    }
    best, *others = found["ranking"]
    assert [each["name"] for each in found["ranking"]] == sorted(losses, key=losses.get)
    assert found["ranked_by"] == "loss" and found["rows"] == 12 and best["standing"] == "best"
    for each in others:
        assert each["difference"]["loss"]["value"] == pytest.approx(
            losses[each["name"]] - losses[best["name"]], abs=1e-4
        )
        assert each["standing"] == "worse"
    assert len((tmp_path / "rows.jsonl").read_text().split("\n")) == 4 * 12 + 1


@pytest.mark.parametrize("last, standing", [(2, "too close to tell"), (70, "not judged")])
def test_the_table_is_ranked_by_the_first_score_and_admits_what_it_cannot_tell(
    sweep, capsys, monkeypatch, last, standing
):
    monkeypatch.setattr(Sampler, "answer", lambda _, prompts, *__, **___: [[70, last]] * len(prompts))
    assert main(["eval", sweep[0], *QUICK, *sweep[1:], "--scores", "exact_match"]) == 0
    heading, *rows = capsys.readouterr().out.splitlines()[:4]
    assert "exact match, from the best" in heading and all(row.endswith(standing) for row in rows[1:])


def test_preference_runs_are_ranked_against_their_common_start(tiny_model, tmp_path, capsys):
    rows, runs = write_jsonl(tmp_path / "pairs.jsonl", rows_for("dpo")), []
    for rate in 1e-3, 3e-3, 1e-2:
        changes = {"method.name": "dpo", "train.learning_rate": rate, "train.max_steps": 2}
        runs.append(
            looptrain.train(settings(tiny_model(), rows, tmp_path / str(rate), LORA, changes)).output_dir
        )
    losses = {each["name"]: each["loss"] for each in evaluated(capsys, *runs)["ranking"]}
    expected = {str(run): curve(run, "eval/loss")[-1] for run in runs} | {"the base model": math.log(2)}
    assert losses == pytest.approx(expected, abs=1e-4)


def test_a_plain_model_alone(tiny_model, quiz, tmp_path, capsys, monkeypatch):
    # A plain model takes the device's own precision, and the reference is in fp32.
    monkeypatch.setattr(processes, "detect", lambda: Hardware(cpu_bf16=False))
    templates = {"prompt": "Solve: {task}", "completion": "{worked}"}
    flags = [word for key, text in templates.items() for word in (f"--{key}", text)]
    [found] = evaluated(capsys, tiny_model(), "--data", quiz, *flags, "--scores", "final_number")["ranking"]
    expected = naive_loss(
        tiny_model(), quiz, tmp_path, {f"data.{key}": text for key, text in templates.items()}
    )
    assert (
        found["loss"] == pytest.approx(expected, rel=1e-4) and found["scores"]["final_number"]["count"] == 6
    )
    assert main(["eval", str(tiny_model())]) == 2 and "--data" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_any_run_is_scored_on_a_files_own_columns(method, tiny_model, quiz, tmp_path, capsys):
    changes = {
        "sft": {"data.prompt": "Sort: {text}", "data.completion": "{label}"},
        "grpo": {"method.max_new_tokens": 3, "method.group_size": 2},
    }.get(method, {})
    if method == "grpo":
        changes["method.rewards"] = [lambda completion_ids: [ids[0] for ids in completion_ids]]
    rows = (
        [{"text": str(at), "label": "ab"[at % 2]} for at in range(20)]
        if method == "sft"
        else rows_for(method)
    )
    changes |= {"method.name": method, "train.max_steps": 1}
    config = settings(tiny_model(), write_jsonl(tmp_path / "r.jsonl", rows), tmp_path / "run", LORA, changes)
    run = looptrain.train(config).output_dir
    found = evaluated(capsys, run, "--data", quiz, *COLUMNS, "--scores", "final_number")
    expected = naive_loss(
        tiny_model(), quiz, tmp_path, {"data.columns": {"prompt": "task", "completion": "worked"}}
    )
    assert found["base"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert found["tuned"]["scores"]["final_number"]["count"] == 6 and "classes" not in found["tuned"]

    usual = write_jsonl(
        tmp_path / "usual.jsonl", [{"question": r["task"], "answer": r["worked"]} for r in QUIZ]
    )
    if method == "sft":  # its prompts had a form, which must not be lost by a guess
        assert main(["eval", str(run), "--data", str(usual), *QUICK]) == 2
        assert "--columns" in capsys.readouterr().err
    else:
        assert evaluated(capsys, run, "--data", usual, "--scores", "final_number")["base"] == found["base"]
    if method == "dpo":  # a damaged file of pairs is not read in another way
        damaged = write_jsonl(tmp_path / "damaged.jsonl", [*rows, {"prompt": "a", "chosen": "b"}])
        assert main(["eval", str(run), "--data", str(damaged), *QUICK]) == 2
        assert "line 18" in capsys.readouterr().err


def test_an_export_in_gguf_is_a_plain_model(sweep, tmp_path, capsys):
    pytest.importorskip("gguf")
    folder = looptrain.load(sweep[1]).export("gguf", tmp_path / "gguf", gguf_type="F16")
    capsys.readouterr()
    found = evaluated(capsys, folder / "model.gguf", sweep[1])
    assert found["base"]["loss"] == pytest.approx(found["tuned"]["loss"], abs=0.02)
