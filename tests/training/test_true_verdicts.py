"""Real tiny runs of the kinds whose results could look better than they are."""

import random
import re

import pytest

import looptrain
from looptrain.cli import main
from tests import faults
from tests.runs import launch_jobs, settings, summary
from tests.tiny import sums, write_jsonl

FSDP = {"train.sharding": "fsdp"}
QUICK = {"train.global_batch_size": 16, "data.eval_size": 16}


def greeting(number):
    return {"prompt": f"Greet guest {number}.", "completion": f"Hello, {number}."}


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    """A model that has learnt the form of its answers, and pairs that prefer them."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = [greeting(number) for number in range(100, 196)]
    changes = QUICK | {"train.learning_rate": 5e-3, "train.epochs": 8}
    looptrain.train(settings(tiny_model(), write_jsonl(folder / "a.jsonl", rows), folder / "sft", changes))
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "Go away"} for row in rows]
    return {"model.name": str(folder / "sft"), "data.path": str(write_jsonl(folder / "b.jsonl", pairs))}


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_an_update_too_small_to_change_an_answer_is_no_change(tiny_run, tuned, method):
    stored = looptrain.train(
        tiny_run(tuned, QUICK, {"method.name": method, "train.learning_rate": 1e-8, "train.max_steps": 2})
    )
    assert (stored.summary["verdict"], stored.summary["last_eval"]["eval/ranked_rightly"]) == (
        "no change",
        0.5,
    )


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_healthy_preference_tuning_is_better(tiny_run, tuned, method):
    result = looptrain.train(tiny_run(tuned, QUICK, {"method.name": method, "train.learning_rate": 2e-4}))
    assert result.summary["verdict"] == "better" and not result.summary["warnings"]


@pytest.mark.parametrize("method", ["dpo", "kto", "simpo"])
def test_a_model_that_collapsed_is_worse_after_a_stop_and_in_eval(tiny_run, tuned, method):
    config = tiny_run(tuned, QUICK, {"method.name": method, "train.learning_rate": 0.1})
    if method == "simpo":  # it has no reference, so only the stored first evaluation can show the drop
        with faults.signalled(2):
            assert looptrain.train(config).status == "stopped"
    result = looptrain.train(config)
    ours, later = (
        result.summary["comparison"],
        looptrain.load(result.output_dir).evaluate(scores=[], forgetting=False),
    )
    assert ours["verdict"] == later.verdict == "worse" and "The model collapsed" in ours["warnings"][0]
    assert ours["chosen_drop"] == pytest.approx(later["chosen_drop"], rel=1e-3)


def test_random_labels_are_not_better_however_many_the_classes(tiny_run, tmp_path):
    draw = random.Random(0)
    rows = [{"prompt": f"Mail {n}", "completion": f"box_{draw.randrange(120)}"} for n in range(400)]
    data = {
        "data.path": str(write_jsonl(tmp_path / "a.jsonl", rows)),
        "eval.samples": 1,
        "eval.max_new_tokens": 9,
    }
    result = looptrain.train(tiny_run(data, QUICK, {"train.learning_rate": 1e-2, "train.max_steps": 25}))
    assert result.summary["verdict"] == "mixed" and "the majority class" in result.summary["warnings"][-1]
    unscored = looptrain.load(result.output_dir).evaluate(scores=[], forgetting=False)
    assert unscored.verdict == "too few rows to tell" and "may be guessing" in unscored["headline"]


def test_rows_with_a_trained_prompt_give_no_verdict_and_other_rows_do(tiny_run, tmp_path):
    reworded = [row | {"completion": row["completion"] + "?"} for row in sums(23)]
    result = looptrain.train(tiny_run({"data.eval_path": str(write_jsonl(tmp_path / "a.jsonl", reworded))}))
    assert result.summary["verdict"] == "too few rows to tell"
    assert "Every row also appears in training" in result.summary["comparison"]["headline"]
    later = looptrain.load(result.output_dir).evaluate(sums(40), scores=[], forgetting=False)
    assert (later.verdict, later["rows"], later["overlapping"]) == ("better", 17, 23)


@pytest.mark.slow
def test_two_processes_keep_the_best_step_of_an_overfitted_run(tiny_run, tmp_path):
    changes = {
        "data.path": str(write_jsonl(tmp_path / "train.jsonl", sums(4))),
        "data.eval_path": str(write_jsonl(tmp_path / "test.jsonl", sums(90)[70:])),
    }
    changes |= {
        "train.epochs": 48,
        "train.learning_rate": 1e-2,
        "train.schedule": "constant",
        "eval.every": 8,
    }
    configs = [tiny_run(changes, name="ddp"), tiny_run(changes, FSDP, name="fsdp")]
    launched = launch_jobs(2, configs, tmp_path)
    assert launched.returncode == 0, launched.stderr
    for config in configs:
        stored = summary(config.train.output_dir)
        assert stored["final_step"] == stored["best_eval"]["step"] < stored["step"]
        found = looptrain.load(config.train.output_dir).evaluate(scores=[], forgetting=False)
        assert found["tuned"]["loss"] == pytest.approx(stored["comparison"]["tuned"]["loss"], rel=1e-4)


OWN_METHODS = """
import looptrain

class NoMetric(looptrain.Method):
    def loss(self, policy, batch):
        return looptrain.Loss.per_token(batch, -policy.log_probs(batch) - 20)

class Misses(looptrain.Method):
    metric = looptrain.Metric("misses", "miss rate", higher_is_better=False, is_share=True)

    def loss(self, policy, batch):
        log_probs = policy.log_probs(batch)
        return looptrain.Loss.per_token(batch, -log_probs, {self.metric.name: (log_probs < -4).float()})

class Clash(Misses):
    metric = looptrain.Metric("exact_match")
"""


@pytest.mark.parametrize(
    ("name", "row"), [("NoMetric", r"loss +16 +-14\."), ("Misses", r"miss rate +16 +100.0%")]
)
def test_a_users_method_gets_a_verdict_that_is_shown_without_its_code(tiny_run, tmp_path, capsys, name, row):
    (file := tmp_path / "mine.py").write_text(OWN_METHODS)
    rows = [greeting(number) | {"w": 1 + number % 3 / 2} for number in range(100, 196)]
    data = {"data.path": str(write_jsonl(tmp_path / "a.jsonl", rows)), "data.columns.weight": "w"}
    result = looptrain.train(
        tiny_run(QUICK, data, {"method.name": f"{file}:{name}", "train.learning_rate": 5e-3})
    )
    later = looptrain.load(result.output_dir).evaluate(forgetting=False)
    assert result.summary["verdict"] == later.verdict == "better" and not result.summary["warnings"]
    assert re.search(row, capsys.readouterr().err) and re.search(row, repr(later))
    file.unlink()
    assert main(["report", str(result.output_dir)]) == 0
    page = result.report.read_text()
    assert "Verdict: better" in page and ("<h3>Miss rate</h3>" in page) == (name == "Misses")


def test_a_metric_may_not_take_a_scores_name(tiny_run, tmp_path):
    (file := tmp_path / "mine.py").write_text(OWN_METHODS)
    with pytest.raises(looptrain.InputError, match="method.name: its metric exact_match"):
        looptrain.train(tiny_run({"method.name": f"{file}:Clash", "eval.scores": ["exact_match"]}))
