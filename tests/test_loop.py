"""The update, on one process."""

import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.runs.history import read_lines
from looptrain.storage.files import read_json
from tests import faults, forks
from tests.reference import mean_loss, naive_training
from tests.runs import LORA, curve, final_weights, history, planned, same_weights, summary, write_config
from tests.tiny import sums, write_jsonl

CONSTANT = {"train.schedule": "constant", "train.warmup": 0}


def stock(config):
    return AutoModelForCausalLM.from_pretrained(config.model.name)


@pytest.mark.parametrize(
    ("packing", "passes", "checkpointing"),
    [("tree", 1, False), ("tree", 4, True), ("flat", 4, True), ("padded", 1, False), ("padded", 4, True)],
)
def test_losses_and_norms_equal_a_naive_loop(tiny_run, packing, passes, checkpointing):
    layout = {"train.gradient_accumulation_steps": passes, "train.gradient_checkpointing": checkpointing}
    config = tiny_run(CONSTANT, layout, {"train.packing": packing})
    result = looptrain.train(config)
    steps, held_out = planned(config)
    model = stock(config)
    first_eval = mean_loss(model, held_out)
    losses, norms = zip(*naive_training(model, steps, 1e-3), strict=True)
    assert [len(step) for step in steps] == [4, 4, 4, 4, 2]
    assert curve(result.output_dir) == pytest.approx(losses, rel=1e-4)
    assert curve(result.output_dir, "train/grad_norm") == pytest.approx(norms, rel=1e-4)
    assert curve(result.output_dir, "eval/loss") == pytest.approx(
        [first_eval, mean_loss(model, held_out)], rel=1e-4
    )
    assert curve(result.output_dir, "train/passes") == [passes] * 4 + [min(passes, 2)]


def test_a_steps_line_counts_what_was_trained(tiny_run):
    config = tiny_run(
        {"train.max_steps": 1, "eval.samples": 2, "eval.max_new_tokens": 4, "eval.scores": ["stops"]}
    )
    before, step, after = looptrain.train(config).metrics
    (examples,), held_out = planned(config)
    prefixes = {
        tuple(each.input_ids[:end])
        for each in examples
        for end in range(1, each.is_target.nonzero()[0][-1] + 1)
    }
    assert (before["step"], step["step"], after["step"], step["epoch"]) == (0, 1, 1, 0.2)
    assert step["train/tokens"] == sum(map(len, examples))
    assert step["train/computed_tokens"] == len(prefixes)
    assert step["train/targets"] == sum(each.targets for each in examples)
    assert step["train/perplexity"] == pytest.approx(math.exp(step["train/loss"]))
    assert 0 < step["memory/current_gb"] <= step["memory/peak_gb"]
    model = AutoModelForCausalLM.from_pretrained(f"{config.train.output_dir}/final")
    guesses = [
        model(torch.tensor(each.input_ids)[None]).logits[0, :-1].argmax(-1).numpy() for each in held_out
    ]
    hits = sum((guess == each.labels[1:]).sum() for guess, each in zip(guesses, held_out, strict=True))
    assert after["eval/token_accuracy"] == pytest.approx(hits / sum(each.targets for each in held_out))
    assert after["eval/stops"] is not None


def test_a_short_last_step_has_the_same_scale(tiny_run, tmp_path):
    rows = write_jsonl(tmp_path / "equal.jsonl", sums(1) * 5)
    result = looptrain.train(
        tiny_run({"data.path": str(rows), "data.eval_size": 0, "train.learning_rate": 0})
    )
    for key in "train/loss", "train/grad_norm":
        first, second = curve(result.output_dir, key)
        assert first == pytest.approx(second, rel=1e-5)


def test_small_updates_add_up_under_bf16(tiny_run, tmp_path):
    rows = write_jsonl(tmp_path / "one.jsonl", sums(1))
    changes = {"data.path": str(rows), "data.eval_size": 0, "train.precision": "bf16"}
    result = looptrain.train(
        tiny_run(CONSTANT, changes, {"train.max_steps": 40, "train.learning_rate": 1e-5})
    )
    moved = (final_weights(result.output_dir)["model.norm.weight"] - 1).abs()  # it starts at 1.0
    assert moved.median().item() == pytest.approx(4e-4, rel=0.15)


@contextmanager
def noting_loss_scales(nan_in_step=None):
    """Yields a list that gets the step's number and the loss scale of each backward pass."""
    scales = []

    def note(number, batch, loss):
        total = loss.total * (math.nan if number == nan_in_step else 1)
        total.register_hook(lambda grad: scales.append((number, round(grad.item() * sum(loss.counts)))))
        return replace(loss, total=total)

    with faults.hooked(on_loss=note):
        yield scales


def test_fp16_trains_fp32_weights_and_repeats_a_step_that_overflows(tiny_run, monkeypatch):
    head = LORA | {"lora.train_modules": ["lm_head"], "train.max_steps": 2}
    exact = looptrain.train(tiny_run(head, name="fp32"))
    monkeypatch.setattr("looptrain.runs.checkpoints.state.FIRST_LOSS_SCALE", 2.0**22)
    with noting_loss_scales() as scales:
        half = looptrain.train(tiny_run(head, {"train.precision": "fp16"}))
    first = [scale for number, scale in scales if number == 1]
    assert len(first) > 1 and first == pytest.approx([2 ** (22 - halvings) for halvings in range(len(first))])
    assert scales[len(first)] == (2, pytest.approx(first[-1])) and half.summary["skipped_steps"] == 0
    assert {weight.dtype for weight in final_weights(half.output_dir).values()} == {torch.float32}
    norms = curve(half.output_dir, "train/grad_norm")
    assert norms == pytest.approx(curve(exact.output_dir, "train/grad_norm"), rel=0.01)


def test_fp16_keeps_its_loss_scale_where_halving_it_did_not_help(tiny_run):
    with noting_loss_scales(nan_in_step=2) as scales:
        result = looptrain.train(tiny_run(LORA, {"train.precision": "fp16", "train.max_steps": 3}))
    assert result.summary["skipped_steps"] == 1
    assert scales[0] == (1, 2**14) and scales[-2:] == [(2, 1), (3, 2**14)]


def test_a_run_that_stays_non_finite_fails(tiny_run):
    config = tiny_run({"train.epochs": 3})
    with (
        faults.hooked(on_loss=lambda _, __, loss: replace(loss, total=loss.total * math.nan)),
        pytest.raises(looptrain.LooptrainError, match="not finite in 10 steps in a row.*Try a lower"),
    ):
        looptrain.train(config)
    assert summary(config.train.output_dir)["status"] == "failed"


def test_the_seed_decides_the_adapter(tiny_run, tmp_path):
    """The second run has its own process, and so another random state and other hashes of strings."""

    def config(name, seed):
        return tiny_run(LORA, {"lora.dropout": 0.1, "train.seed": seed, "train.max_steps": 2}, name=name)

    looptrain.train(config("a", 5))
    forks.run(["looptrain", "--config", write_config(config("b", 5), tmp_path / "x.toml")], check=True)
    looptrain.train(config("c", 6))
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert not same_weights(tmp_path / "a", tmp_path / "c")


def test_an_evaluation_leaves_the_nf4_gradient_alone(tiny_run, tmp_path):
    rows = write_jsonl(tmp_path / "one.jsonl", sums(1))
    changes = {
        "data.path": str(rows),
        "data.eval_path": str(rows),
        "model.quantization": "nf4",
        "train.precision": "bf16",
    }
    still = LORA | changes | {"lora.targets": ["q_proj"], "train.learning_rate": 0, "train.max_steps": 2}
    evaluated = looptrain.train(
        tiny_run(still, {"eval.every": 1, "eval.samples": 1, "eval.max_new_tokens": 2})
    )
    del still["data.eval_path"]
    never = looptrain.train(tiny_run(still, {"data.eval_size": 0}, name="never"))
    assert curve(evaluated.output_dir, "train/grad_norm") == curve(never.output_dir, "train/grad_norm")


def test_evaluation_rows_that_are_trained_on_are_warned_of(tiny_run, sums_file, capsys):
    result = looptrain.train(tiny_run({"data.eval_path": str(sums_file), "train.max_steps": 1}))
    assert read_json(result.output_dir / "preflight.json")["eval_overlap"] == 23
    assert any("warning" in line and "23" in line for line in capsys.readouterr().err.splitlines())


def test_generating_does_not_change_the_training(tiny_run):
    common = LORA | {"lora.dropout": 0.2, "eval.every": 2}
    plain = looptrain.train(tiny_run(common, name="plain"))
    shown = looptrain.train(tiny_run(common, {"eval.samples": 3, "eval.max_new_tokens": 5}))
    assert history(shown.output_dir) == history(plain.output_dir)
    assert same_weights(shown.output_dir, plain.output_dir)


def test_patience_ends_the_run_with_the_best_weights(tiny_run):
    changes = {
        "train.epochs": 40,
        "train.learning_rate": 0.05,
        "eval.every": 1,
        "eval.patience": 2,
        "checkpoint.keep": 1,
    }
    config = tiny_run(LORA, CONSTANT, changes)
    result = looptrain.train(config)
    losses = curve(result.output_dir, "eval/loss")
    assert result.summary["final_step"] == losses.index(min(losses)) == result.summary["step"] - 2
    reloaded = PeftModel.from_pretrained(stock(config), result.final)
    assert mean_loss(reloaded, planned(config)[1]) == pytest.approx(min(losses), rel=1e-5)


@pytest.mark.parametrize("in_backward", [False, True])
def test_out_of_memory_repeats_the_step_with_the_same_update(tiny_run, in_backward, capsys):
    unbroken = looptrain.train(tiny_run(name="unbroken"))
    with faults.out_of_memory(step=2, above=70, in_backward=in_backward):
        result = looptrain.train(tiny_run())
    assert 1 <= capsys.readouterr().err.count("out of memory: the step is repeated") <= 2
    first, second, *_ = curve(result.output_dir, "train/passes")
    assert first == 1 < second
    for key in "train/loss", "train/grad_norm":
        assert curve(result.output_dir, key) == pytest.approx(curve(unbroken.output_dir, key), rel=1e-4)


def test_an_example_that_cannot_fit_names_what_would_help(tiny_run, capsys):
    with (
        faults.out_of_memory(step=2),
        pytest.raises(looptrain.InputError, match=r"lower data\.max_length; add a \[lora"),
    ):
        looptrain.train(tiny_run())
    assert "gradient checkpointing in 2 layers" in capsys.readouterr().err


def test_out_of_memory_in_an_evaluation_gives_the_same_metrics(tiny_run, capsys):
    answering = {"eval.samples": 5, "eval.max_new_tokens": 3, "train.max_steps": 1}
    free = looptrain.train(tiny_run(answering, name="free")).output_dir
    with faults.out_of_memory_in_evaluation(above=2):
        tight = looptrain.train(tiny_run(answering)).output_dir
    assert capsys.readouterr().err.count("batch of 5 rows to evaluate or answer is repeated") == 4
    assert curve(tight, "eval/loss") == pytest.approx(curve(free, "eval/loss"), rel=1e-5)
    first, second = ([line["samples"] for line in read_lines(run / "samples.jsonl")] for run in (free, tight))
    assert first == second and len(first[0]) == 5
    with (
        faults.out_of_memory_in_evaluation(above=0),
        pytest.raises(looptrain.LooptrainError, match=r"generating ran out of memory.*data\.max_length"),
    ):
        looptrain.train(tiny_run(answering, name="too tight"))
