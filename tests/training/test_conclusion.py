"""What a run says of itself at its end."""

import json
import shlex
import signal

import pytest

import looptrain
from looptrain.cli import main
from tests import faults
from tests.runs import LORA, curve, summary, write_config
from tests.tiny import sums, write_jsonl


def test_a_run_that_got_worse_ends_with_a_warning_and_exit_code_0(tiny_run, tmp_path, capsys):
    config = tiny_run({"train.learning_rate": 3.0, "data.eval_size": 3})
    assert main(["--config", str(write_config(config, tmp_path / "x.toml"))]) == 0
    output, (before, after) = capsys.readouterr().err, curve(tmp_path / "run", "eval/loss")
    assert after > 5 * before and summary(tmp_path / "run")["verdict"] == "worse"
    assert output.splitlines()[-1].startswith("warning: The model got worse: the held-out loss rose from")
    assert "Finished" not in output and "Next:" not in output and "learning_rate = 3e-01" in output
    assert "Verdict: worse" in (tmp_path / "run/report.html").read_text().partition('id="results"')[0]


def test_without_held_out_rows_the_training_loss_tells(tiny_run):
    result = looptrain.train(tiny_run({"train.learning_rate": 3.0, "data.eval_size": 0}))
    assert result.summary["verdict"] is None and "the training loss rose" in result.summary["warnings"][0]


@pytest.mark.parametrize(
    ("scoring", "score"),
    [({"eval.scores": ["exact_match"]}, "exact_match"), ({"eval.samples": 3}, "accuracy")],
)
def test_a_classifier_that_names_one_class_is_not_called_better(tiny_run, tmp_path, capsys, scoring, score):
    def rows(numbers):
        return [{"prompt": f"Item {n}?", "completion": "no" if n % 8 == 0 else "yes"} for n in numbers]

    files = {
        "data.path": str(write_jsonl(tmp_path / "train.jsonl", rows(range(64)))),
        "data.eval_path": str(write_jsonl(tmp_path / "test.jsonl", rows(range(100, 116)))),
    }
    changes = scoring | {"eval.max_new_tokens": 5, "train.learning_rate": 5e-3}
    result = looptrain.train(tiny_run(files, changes, {"train.global_batch_size": 16, "train.epochs": 4}))
    last, comparison = result.summary["last_eval"], result.summary["comparison"]
    assert last[f"eval/{score}"] == last["eval/commonest_share"] == 0.875
    assert last["eval/macro_f1"] == pytest.approx(7 / 15)
    assert comparison["tuned"]["classes"]["confusion"] == [[14, 0, 0], [2, 0, 0]]
    assert comparison["verdict"] == "mixed"
    output = capsys.readouterr().err
    assert output.count("warning: The model predicts the same class for every row: 87.5%") == 1
    assert "Next:" not in output and result.summary["warnings"] == comparison["warnings"]


@pytest.fixture
def overfitting(tiny_run, tmp_path):
    files = {
        "data.path": str(write_jsonl(tmp_path / "train.jsonl", sums(4))),
        "data.eval_path": str(write_jsonl(tmp_path / "test.jsonl", sums(90)[70:])),
    }
    changes = {"train.epochs": 48, "train.learning_rate": 1e-2, "train.schedule": "constant", "eval.every": 8}
    return lambda more: tiny_run(files, changes, more)


def test_the_result_of_an_overfitted_run_is_its_best_step_also_after_a_stop(overfitting, tmp_path, capsys):
    config = overfitting({})
    with faults.signalled(45):
        assert looptrain.train(config).status == "stopped"
    result = looptrain.train(config)
    stored, best = result.summary, result.summary["best_eval"]
    assert 0 < stored["final_step"] == best["step"] < stored["step"] == 48
    assert stored["comparison"]["tuned"]["loss"] == pytest.approx(best["eval/loss"])
    assert stored["verdict"] == "better" and not stored["warnings"]
    assert f"of step {best['step']} of 48" in (result.final / "README.md").read_text()
    assert "train the result further" not in capsys.readouterr().err
    model = looptrain.load(result.output_dir)
    found = model.evaluate(scores=[], forgetting=False)
    assert found["tuned"]["loss"] == pytest.approx(best["eval/loss"], rel=1e-5)
    assert "also chose this checkpoint" in found["notes"][-1]
    assert model.export("merged", tmp_path / "merged").is_dir()  # which checks it against the predictions
    last = looptrain.load(stored["comparison"]["notes"][0].split("looptrain chat ")[1])
    found = last.evaluate(scores=[], forgetting=False)
    assert found["tuned"]["loss"] == pytest.approx(stored["last_eval"]["eval/loss"], rel=1e-5)
    assert len(list((result.output_dir / "held-out").iterdir())) <= 4


def test_with_patience_the_verdict_is_on_the_best_step_and_says_so(overfitting):
    stored = looptrain.train(overfitting({"eval.patience": 1})).summary
    assert stored["comparison"]["tuned"]["loss"] == pytest.approx(stored["best_eval"]["eval/loss"])
    assert not stored["warnings"] and "also chose this checkpoint" in stored["comparison"]["notes"][-1]


def test_a_run_that_skipped_most_steps_says_so(tiny_run):
    def spoil(number, batch, loss):
        return faults.replace(loss, total=loss.total * float("nan")) if number > 1 else None

    with faults.hooked(on_loss=spoil):
        assert "4 of the 5 steps were skipped" in looptrain.train(tiny_run(LORA)).summary["warnings"][0]


def test_the_verdict_and_forgetting_survive_a_stop_and_equal_evals(tiny_run):
    config = tiny_run({"eval.forgetting": True, "eval.scores": ["f1"], "eval.max_new_tokens": 4})
    with faults.signalled(3):
        assert looptrain.train(config).status == "stopped"
    result = looptrain.train(config)
    ours, later = result.summary["comparison"], looptrain.load(result.output_dir).evaluate()
    assert (
        ours["verdict"] == later.verdict == "better" and ours["difference"]["f1"] == later["difference"]["f1"]
    )
    for name in "loss", "divergence":
        assert (
            0
            < ours["forgetting"][name]["value"]
            == pytest.approx(later["forgetting"][name]["value"], rel=1e-3)
        )


def test_the_users_general_text_survives_a_stop_before_the_first_evaluation(tiny_run, tmp_path):
    config = tiny_run({"eval.forgetting": str(write_jsonl(tmp_path / "general.jsonl", sums(3, seed=5)))})
    with faults.hooked(on_held_out=lambda _: signal.raise_signal(signal.SIGTERM)):
        assert looptrain.train(config).summary["step"] == 0
    assert looptrain.train(config).summary["comparison"]["forgetting"]["loss"]["count"] == 3


def test_the_printed_command_gives_a_finished_run_more_epochs(tiny_run, tmp_path, capsys):
    file = str(write_config(tiny_run(LORA), tmp_path / "x.toml"))
    assert main(["--config", file]) == 0
    assert capsys.readouterr().err.endswith("--train.epochs 1\n")
    assert main(["--config", file, "--train.epochs", "3", "--train.seed", "1"]) == 2
    assert "train.seed was 42 and is 1" in capsys.readouterr().err
    assert main(["--config", file, "--train.epochs", "3"]) == 2
    assert main(shlex.split(capsys.readouterr().err.splitlines()[-1])[4:]) == 0
    first, more = curve(tmp_path / "run", "eval/loss"), curve(tmp_path / "run-more", "eval/loss")
    assert len(more) == 3 and more[-1] < more[0] == first[-1]


def test_a_score_of_the_users_gets_the_rows_columns(tiny_run, tmp_path, capsys):
    rows = [{"question": f"Count {n}.", "answer": f"It is {n}.", "weight": n} for n in range(23)]
    code = "def mine(answer, reference, weight, **others):\n    assert reference == f'It is {weight}.'\n"
    (file := tmp_path / "scores.py").write_text(code + "    return weight\n")
    data = {"data.path": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "eval.max_new_tokens": 2}
    config = tiny_run(LORA, data, {"eval.scores": [f"{file}:mine"]})
    with faults.signalled(3):
        looptrain.train(config)
    file.write_text(code + "    return 2 * weight\n")
    result = looptrain.train(config)
    held_out = [
        row for _, row, *_ in json.loads((result.output_dir / "held-out/step-0.json").read_text())["losses"]
    ]
    mean = sum(held_out) / 5 - 1
    assert curve(result.output_dir, "eval/mine") == pytest.approx([mean, 2 * mean])
    assert "the code of the score mine has changed" in capsys.readouterr().err
    assert result.summary["comparison"]["difference"]["mine"]["value"] == 0  # both sides by the new code


def test_a_score_that_fails_at_the_end_does_not_cost_the_verdict(tiny_run, tmp_path, capsys):
    (file := tmp_path / "scores.py").write_text("def mine(answer, reference):\n    return 1\n")
    ruinous = {"train.learning_rate": 3.0, "eval.max_new_tokens": 2}
    config = tiny_run(ruinous, {"eval.scores": [f"{file}:mine"]})
    with faults.signalled(3):
        looptrain.train(config)
    # It scores the last step's five answers, and then fails on the stored ones of step 0.
    file.write_text("left = [1] * 5\ndef mine(answer, reference):\n    return left.pop()\n")
    assert looptrain.train(config).summary["verdict"] == "worse"
    assert "compared with step 0 without eval.scores" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("body", "message"), [("1 / 0", "raised ZeroDivisionError.*line 2"), ("float('nan')", "returned nan")]
)
def test_a_score_that_fails_names_itself_and_the_row(tiny_run, tmp_path, body, message):
    (file := tmp_path / "scores.py").write_text(f"def mine(answer, reference):\n    return {body}\n")
    with pytest.raises(looptrain.InputError, match=rf"on sums, row \d+, .*scores.py:mine {message}"):
        looptrain.train(tiny_run({"eval.scores": [f"{file}:mine"], "eval.max_new_tokens": 2}))


def test_tool_scores_reach_a_call_in_the_middle_of_a_chat(tiny_run, tmp_path):
    def row(number):
        call = {"type": "function", "function": {"name": "add", "arguments": {"a": number}}}
        calling = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "1"},
        ]
        turns = [{"role": "user", "content": f"Add {number}"}, *calling * (number % 2)]
        return {"messages": [*turns, {"role": "assistant", "content": "Done."}]}

    files = {
        "data.path": str(write_jsonl(tmp_path / "train.jsonl", map(row, range(4)))),
        "data.eval_path": str(write_jsonl(tmp_path / "test.jsonl", map(row, range(10, 16)))),
    }
    scores = {"eval.scores": ["tool_call", "tool_name", "tool_invented"], "eval.max_new_tokens": 2}
    changes = looptrain.train(tiny_run(files, scores)).summary["comparison"]["difference"]
    assert [changes[name]["count"] for name in scores["eval.scores"]] == [3, 3, 6]
