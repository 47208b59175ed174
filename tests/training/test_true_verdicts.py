"""Real tiny runs of the kinds whose figures flatter."""

import random

import pytest

import looptrain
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
    stored = looptrain.train(tiny_run(tuned, QUICK, {"method.name": method, "train.learning_rate": 1e-8}))
    assert (stored.summary["verdict"], stored.summary["last_eval"]["eval/ranked_rightly"]) == (
        "no change",
        0.5,
    )


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_healthy_preference_tuning_is_better(tiny_run, tuned, method):
    result = looptrain.train(tiny_run(tuned, QUICK, {"method.name": method, "train.learning_rate": 2e-4}))
    assert result.summary["verdict"] == "better" and not result.summary["warnings"]


@pytest.mark.parametrize("method", ["dpo", "ipo", "kto", "simpo", "orpo"])
def test_a_model_that_collapsed_is_worse_also_in_eval(tiny_run, tuned, method):
    result = looptrain.train(tiny_run(tuned, QUICK, {"method.name": method, "train.learning_rate": 0.1}))
    ours, later = (
        result.summary["comparison"],
        looptrain.load(result.output_dir).evaluate(scores=[], forgetting=False),
    )
    assert ours["verdict"] == later.verdict == "worse" and "The model collapsed" in ours["warnings"][0]
    assert ours["chosen_drop"] == pytest.approx(later["chosen_drop"], rel=1e-3)


@pytest.mark.parametrize(("classes", "count"), [(30, 200), (120, 600)])
def test_random_labels_are_not_better_however_many_the_classes(tiny_run, tmp_path, classes, count):
    draw = random.Random(0)
    rows = [{"prompt": f"Mail {n}", "completion": f"box_{draw.randrange(classes)}"} for n in range(count)]
    data = {"data.path": str(write_jsonl(tmp_path / "a.jsonl", rows)), "eval.samples": 1}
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


def test_eval_lets_an_answer_run_far_past_a_short_reference(tiny_run):
    result = looptrain.train(tiny_run({"train.learning_rate": 1e-8, "train.max_steps": 1}))
    [row] = (
        looptrain.load(result.output_dir).evaluate(limit=1, scores=["stops"], forgetting=False).row_results
    )
    assert len(row["reference"]) < 25 and len(row["base_answer"]) > 100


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
        figures = looptrain.load(config.train.output_dir).evaluate(scores=[], forgetting=False)
        assert figures["tuned"]["loss"] == pytest.approx(stored["comparison"]["tuned"]["loss"], rel=1e-4)


def test_a_collapse_is_found_after_a_stop(tiny_run, tuned):
    config = tiny_run(tuned, QUICK, {"method.name": "simpo", "train.learning_rate": 0.1})
    with faults.signalled(2):
        assert looptrain.train(config).status == "stopped"
    assert "The model collapsed" in looptrain.train(config).summary["comparison"]["warnings"][0]
