"""Classification: probabilities against a naive loop, and the report against scikit-learn."""

import csv
import json
import random

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.batching.layout import Layout
from looptrain.cli import main
from looptrain.config.schema import TrainConfig
from looptrain.data.example import without_targets
from looptrain.data.prepare import prepare_data
from looptrain.evaluation.classes import describe_classes
from looptrain.evaluation.task import find_task
from looptrain.inference.prompter import conversation
from looptrain.model.log_probs import class_probabilities
from looptrain.model.probes import frozen_policy
from looptrain.runtime.processes import distributed_job
from looptrain.scoring.scores import Answer
from tests import forks
from tests.runs import LORA, curve, launcher, settings, summary
from tests.tiny import make_model, make_tokenizer, write_jsonl

LABELS = ["card", "card lost", "card lost abroad", "refund"]  # each of the first two begins the next
ROWS = [{"prompt": f"{'abcd'[at % 4] * 3} ticket {at}", "completion": LABELS[at % 4]} for at in range(64)]


def naive(model, prompt, labels):
    sums = []
    for label in labels:
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([prompt + label])).logits[0, len(prompt) - 1 : -1]
        sums.append(logits.log_softmax(-1)[range(len(label)), label].double().sum())
    return torch.stack(sums)


def naive_for_text(model, text):
    tokenizer = make_tokenizer()
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    labels = [[*tokenizer.encode(label), tokenizer.eos_token_id] for label in LABELS]
    return dict(zip(LABELS, naive(model, prompt["input_ids"], labels).softmax(0).tolist(), strict=True))


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    changes = {"eval.samples": 2, "data.eval_size": 16, "train.learning_rate": 1e-2, "train.epochs": 3}
    rows = write_jsonl(folder / "rows.jsonl", ROWS)
    return looptrain.train(settings(tiny_model(), rows, folder / "run", LORA, changes)).output_dir


@pytest.mark.oldest
@pytest.mark.parametrize(
    "architecture, packing, count",
    [("llama", "tree", 1100), ("llama", "padded", 30), ("gemma2", "tree", 30), ("qwen3_next", "tree", 30)],
)
def test_probabilities_equal_a_naive_loops(architecture, packing, count):
    draw, model = random.Random(0), make_model(architecture).eval()
    model.set_attn_implementation("eager")  # in older Transformers, SDPA ignores Gemma's soft cap
    labels = sorted({(*draw.choices(range(3, 9), k=draw.randint(1, 6)), 2) for _ in range(9 * count)})
    labels = [list(each) for each in draw.sample(labels, count)]
    prompts = [[5] * 20 + draw.choices(range(3, 200), k=length) for length in (1, 9)]
    checked = range(0, count, count // 30)
    expected = [naive(model, prompt, [labels[at] for at in checked]) for prompt in prompts]
    examples = [without_targets(prompt, ()) for prompt in prompts]
    with distributed_job(TrainConfig(device="cpu", precision="fp32")) as processes:
        policy = frozen_policy(model, torch.float32, None, examples[0].with_answer(labels[0]), 64, bool)
        assert policy.packing == "tree"
        found, totals = class_probabilities(policy, examples, labels, Layout(packing, 200), processes)
    assert found.sum(1) == pytest.approx(1)
    assert np.log(found * totals[:, None])[:, checked] == pytest.approx(np.stack(expected), abs=1e-4)


def test_predict_gives_a_class_and_its_probabilities(run, tiny_model, tmp_path):
    texts = ["aaa new", "ccc other", "", "what"]
    rows = write_jsonl(tmp_path / "in.jsonl", [{"prompt": text} for text in texts])
    models = {(): AutoPeftModelForCausalLM.from_pretrained(run / "final")}
    models["--base",] = AutoModelForCausalLM.from_pretrained(tiny_model())
    for flags, model in models.items():
        assert (
            main(["predict", str(run), "--data", str(rows), "--out", str(tmp_path / "o.jsonl"), *flags]) == 0
        )
        for text, line in zip(texts, (tmp_path / "o.jsonl").read_text().splitlines(), strict=True):
            row = json.loads(line)
            if not text:
                assert row == {"prompt": "", "prediction": None, "probability": None, "probabilities": None}
                continue
            expected = naive_for_text(model, text)
            assert row["probabilities"] == pytest.approx(expected, abs=1e-4)
            assert row["prediction"] == max(expected, key=expected.get)
            assert row["probability"] == row["probabilities"][row["prediction"]]


def test_free_answers_are_one_flag_away_and_the_need_for_them_is_named(run, tmp_path, capsys):
    rows, out = write_jsonl(tmp_path / "in.jsonl", ROWS[:2]), tmp_path / "out.csv"
    command = ["predict", str(run), "--data", str(rows), "--out", str(out), "--base"]
    assert main(command) == 0
    assert "of the probability: 2. " in capsys.readouterr().err
    assert main([*command, "--generate", "--max-new-tokens", "3"]) == 0
    first = next(csv.DictReader(out.open(encoding="utf-8-sig")))
    assert first["prediction"] not in LABELS and "probability" not in first


def test_python_gives_texts_or_details(run):
    model = looptrain.load(run)
    details = model.predict("bbb x", details=True)
    assert model.predict(["bbb x"]) == [details["prediction"]] and set(details["probabilities"]) == {*LABELS}
    assert "probability" not in model.predict("bbb x", 3, generate=True, details=True)


def test_the_base_is_scored_on_the_same_classes(run, tiny_model, tmp_path, capsys):
    out = tmp_path / "rows.jsonl"
    assert main(["eval", str(run), "--json", "--no-forgetting", "--out", str(out)]) == 0
    found, base = json.loads(capsys.readouterr().out), AutoModelForCausalLM.from_pretrained(tiny_model())
    for row in map(json.loads, out.read_text().splitlines()):
        expected = naive_for_text(base, ROWS[row["row"] - 1]["prompt"])
        assert row["base_answer"] == max(expected, key=expected.get)
        assert row["base_probability"] == pytest.approx(max(expected.values()), abs=1e-4)
    accuracies = [found[side]["scores"]["accuracy"]["value"] for side in ("base", "tuned")]
    assert accuracies == [curve(run, "eval/accuracy")[at] for at in (0, -1)] and accuracies[0] > 0
    assert found["tuned"]["classes"]["by_class"] == summary(run)["comparison"]["tuned"]["classes"]["by_class"]
    page = (run / "report.html").read_text()
    assert all(
        word in page for word in ("precision", "recall", "coverage", "calibration", "card lost abroad")
    )


@pytest.mark.slow
def test_two_ranks_give_the_same_probabilities(run, tmp_path):
    rows = write_jsonl(tmp_path / "in.jsonl", ROWS[:5])
    forks.run(
        [*launcher(2), "-m", "looptrain", "predict", run, "--data", rows, "--out", tmp_path / "o.jsonl"],
        check=True,
    )
    found = [json.loads(line)["probabilities"] for line in (tmp_path / "o.jsonl").read_text().splitlines()]
    for one, other in zip(found, looptrain.load(run).predict(ROWS[:5], details=True), strict=True):
        assert one == pytest.approx(other["probabilities"], abs=1e-4)


def test_the_report_equals_the_libraries():
    metrics = pytest.importorskip("sklearn.metrics")
    calibration = pytest.importorskip("torchmetrics.functional.classification").binary_calibration_error
    draw = random.Random(1)
    wanted, sure = draw.choices("abcd", k=300), np.array([draw.uniform(0.3, 1) for _ in range(300)])
    named = [one if draw.random() < p**2 else draw.choice("abc") for one, p in zip(wanted, sure, strict=True)]
    found = describe_classes(
        [Answer(*each[:2], True, probability=each[2]) for each in zip(named, wanted, sure, strict=True)]
    )
    names, right = [each["name"] for each in found["by_class"]], np.equal(named, wanted)
    precision, recall, _, counts = metrics.precision_recall_fscore_support(wanted, named, labels=names)
    for key, expected in {"precision": precision, "recall": recall, "count": counts}.items():
        assert [each[key] for each in found["by_class"]] == pytest.approx(expected)
    assert found["calibration_error"] == pytest.approx(
        calibration(torch.tensor(sure), torch.tensor(right).long(), n_bins=10).item(), abs=1e-6
    )
    for band in found["thresholds"]:
        kept = sure >= band["lowest"]
        assert band["coverage"] == kept.mean() and band["accuracy"] == (
            right[kept].mean() if kept.any() else None
        )


@pytest.mark.parametrize(
    "answers, setting, expected",
    [
        (["Yes"] * 20 + ["yes."] + ["No"] * 19, "auto", ["Yes", "No"]),
        (["a", "b"] * 20 + ["rare"], "auto", ["a", "b", "rare"]),
        (["a", "b"] * 20, False, []),
        (["a", "b"] * 15 + list("cdefghijkl"), "auto", []),  # a new row may well have another
        (["a", "b"] * 20 + ["A whole sentence that no one would call a class."], "auto", []),
        ([f"<think>{at}</think>{'ab'[at % 2]}" for at in range(40)], "auto", []),
        (['{"n": 1}', '{"n": 2}'] * 20, "auto", []),
        (["one two three four five six seven", "b"] * 20, True, ["one two three four five six seven", "b"]),
    ],
)
def test_answers_are_classes_only_where_the_list_is_whole(answers, setting, expected, tiny_model, tmp_path):
    rows = [{"prompt": f"row {at}", "completion": answer} for at, answer in enumerate(answers)]
    changes = {"eval.classes": setting, "data.eval_size": 0}
    config = settings(tiny_model(), write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run", changes)
    assert list(find_task(config, prepare_data(config, config.model.name, 512)).labels) == expected


def test_chats_that_only_end_alike_are_no_classes(tiny_model, tmp_path):
    turns = [
        [
            f"Order {at}?",
            "It has left our store, and is on its way to you.",
            "Thanks",
            ["Bye!", "Any time!"][at % 2],
        ]
        for at in range(40)
    ]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": conversation(each, None)} for each in turns])
    config = settings(tiny_model(), rows, tmp_path / "run")
    assert not find_task(config, prepare_data(config, config.model.name, 512)).labels


def test_a_files_own_columns_keep_the_classes_and_leave_trained_rows_out(run, tiny_model, tmp_path, capsys):
    flags = ["--data", str(write_jsonl(tmp_path / "all.jsonl", ROWS)), "--prompt", "{prompt}.", "--json"]
    assert main(["eval", str(tiny_model()), str(run), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["rows"], found["overlapping"]) == (16, 48) and "thresholds" in found["base"]["classes"]
