"""Real processes over gloo: DDP and FSDP give the update of one process, and resume one another."""

import json
import math
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import looptrain
from looptrain.runs.checkpoints.as_result import open_result
from looptrain.runs.history import read_lines
from tests import faults
from tests.reference import mean_loss, naive_training
from tests.runs import (
    LORA,
    curve,
    final_weights,
    history,
    launch_jobs,
    planned,
    same_weights,
    settings,
    summary,
)
from tests.tiny import make_model, make_tokenizer, sums, write_jsonl

CONSTANT = {"train.schedule": "constant", "train.warmup": 0}
FSDP = {"train.sharding": "fsdp"}
DROPOUT = LORA | {"lora.dropout": 0.2, "train.max_steps": 4}
ANSWERS = {"eval.samples": 3, "eval.max_new_tokens": 4, "eval.every": 3}
WEIGHED = "cosine", "fsdp", "lora fsdp"
MERGED = {"export.formats": ["merged"]}
# What tests/faults.py counts in a run, by its number of processes and its name.
COUNTERS = {(2, "4 passes"): "counting_syncs", (3, "fsdp"): "counting_gathers"}
COUNTERS |= {(2, name): "weighing" for name in WEIGHED}
AUTO = LORA | {"train.learning_rate": "auto", "train.max_steps": 8, "train.global_batch_size": 2}
AUTO |= {"eval.every": 8, "eval.forgetting": True, "eval.scores": ["token_f1"], "eval.max_new_tokens": 4}
MOVED = {"train.epochs": 2, "train.weight_decay": 0.1}


def lopsided_model(folder):
    """Token 10 has a loss of 4 and token 11 a loss of 1, wherever they stand."""
    model = make_model("phi")
    probabilities = torch.full((272,), (1 - math.exp(-4) - math.exp(-1)) / 270)
    probabilities[10], probabilities[11] = math.exp(-4), math.exp(-1)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = probabilities.log()
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    """A model with a tied head, stored in bf16."""
    folder = tmp_path_factory.mktemp("bf16")
    make_model(tie_word_embeddings=True).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def runs(tiny_model, half, sums_file, tmp_path_factory):
    """`runs(processes, name)` is the config of a finished run, which is made when it is first asked for."""
    root = tmp_path_factory.mktemp("processes")
    uneven = write_jsonl(root / "uneven.jsonl", [{"input_ids": [5, 10]}, {"input_ids": [6] + [11] * 9}])
    lopsided = {
        "model.name": str(lopsided_model(root / "phi")),
        "data.path": str(uneven),
        "data.eval_size": 0,
    }
    one_held_out = {
        "data.eval_path": str(write_jsonl(root / "one.jsonl", sums(1, seed=3))),
        "train.max_steps": 5,
    }
    kinds = {
        "1 pass": CONSTANT,
        "4 passes": CONSTANT | {"train.gradient_accumulation_steps": 4, "train.global_batch_size": 13},
        "fsdp": CONSTANT | FSDP | ANSWERS,
        "fsdp 4 passes": CONSTANT
        | FSDP
        | {"train.gradient_accumulation_steps": 4, "train.global_batch_size": 13},
        "cosine": {"train.warmup": 2, "train.gradient_accumulation_steps": 3} | one_held_out,
        "lopsided": lopsided,
        "lopsided in 2 passes": lopsided | {"train.gradient_accumulation_steps": 2},
        "lora": LORA | {"model.name": str(half)},
        "lora checkpointed": LORA | ANSWERS | {"model.name": str(half), "train.gradient_checkpointing": True},
        "lora fsdp": LORA | FSDP | {"model.name": str(half), "train.gradient_checkpointing": True},
        # Its one sample comes from `generate`, on one rank alone.
        "bloom fsdp": CONSTANT | FSDP | {"model.name": str(tiny_model("bloom")), "eval.samples": 1},
        "qlora": LORA | {"model.quantization": "nf4"},
        "auto": AUTO | FSDP | {"model.name": str(half)},
    }

    made = set()

    def config(processes, name):
        folder = root / f"{name} on {processes}"
        exports = MERGED if processes == 2 and name in WEIGHED else {}
        run = settings(tiny_model(), sums_file, folder, kinds[name], exports)
        if folder not in made:
            if processes == 1:
                looptrain.train(run)
            elif counter := COUNTERS.get((processes, name)):
                launch(processes, [(run, counter, f"{folder}.json")], root)
            else:
                launch(processes, [run], root)
            made.add(folder)
        return run

    return config


def launch(processes, jobs, folder):
    """Returns what the ranks printed."""
    outcome = launch_jobs(processes, jobs, folder)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
    return outcome.stderr


def counted(config):
    return json.loads(Path(f"{config.train.output_dir}.json").read_text())


def of(config, key="train/loss"):
    return curve(config.train.output_dir, key)


def assert_same_curves(first, second, tolerance=1e-4):
    for key in "train/loss", "train/grad_norm":
        assert of(first, key) == pytest.approx(of(second, key), rel=tolerance)
    assert of(first, "eval/loss")[-1:] == pytest.approx(of(second, "eval/loss")[-1:], rel=tolerance)


@pytest.mark.parametrize(
    ("processes", "name"),
    [
        (3, "1 pass"),
        pytest.param(2, "4 passes", marks=pytest.mark.oldest),
        pytest.param(2, "fsdp", marks=pytest.mark.oldest),
        pytest.param(3, "fsdp", marks=pytest.mark.slow),
        (2, "fsdp 4 passes"),
        pytest.param(2, "bloom fsdp", marks=pytest.mark.slow),
    ],
)
def test_any_layout_equals_a_naive_loop(runs, processes, name):
    """On 3 processes, the epoch's last step of 2 rows leaves a rank with no example."""
    config = runs(processes, name)
    steps, held_out = planned(config)
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    first_eval = mean_loss(model, held_out)
    losses, norms = zip(*naive_training(model, steps, 1e-3), strict=True)
    assert summary(config.train.output_dir)["choices"]["processes"]["value"] == processes
    assert of(config) == pytest.approx(losses, rel=1e-4)
    assert of(config, "train/grad_norm") == pytest.approx(norms, rel=1e-4)
    evaluations = of(config, "eval/loss")
    assert [evaluations[0], evaluations[-1]] == pytest.approx(
        [first_eval, mean_loss(model, held_out)], rel=1e-4
    )
    final = AutoModelForCausalLM.from_pretrained(f"{config.train.output_dir}/final")
    assert mean_loss(final, held_out) == pytest.approx(evaluations[-1], rel=1e-5)


def test_gradients_are_synced_once_a_step(runs):
    assert of(runs(2, "4 passes"), "train/passes")[0] == 4
    assert counted(runs(2, "4 passes")) == len(of(runs(2, "4 passes"))) == 2


@pytest.mark.parametrize(
    ("processes", "name"), [(1, "lopsided"), (1, "lopsided in 2 passes"), (2, "lopsided")]
)
def test_the_loss_is_a_mean_over_tokens(runs, processes, name):
    assert of(runs(processes, name)) == pytest.approx([1.3], rel=1e-5)
    assert_same_curves(runs(processes, name), runs(1, "lopsided"), 1e-5)


def test_the_schedule_does_not_depend_on_the_layout(runs):
    assert of(runs(2, "cosine"), "train/lr") == of(runs(1, "cosine"), "train/lr")
    assert of(runs(2, "cosine"), "train/lr") == pytest.approx([5e-4, 1e-3, 1e-3, 7.5e-4, 2.5e-4])


def test_one_held_out_row_on_two_ranks_counts_once(runs):
    assert of(runs(2, "cosine"), "eval/loss") == pytest.approx(of(runs(1, "cosine"), "eval/loss"), rel=1e-5)


@pytest.mark.parametrize("name", ["lora checkpointed", pytest.param("lora fsdp", marks=pytest.mark.oldest)])
def test_lora_on_two_ranks_with_gradient_checkpointing_equals_one_without(runs, name):
    config = runs(2, name)
    assert_same_curves(config, runs(1, "lora"))
    base = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    reloaded = PeftModel.from_pretrained(base, f"{config.train.output_dir}/final")
    assert mean_loss(reloaded, planned(config)[1]) == pytest.approx(of(config, "eval/loss")[-1], rel=1e-5)


def test_qlora_on_two_ranks_equals_one(runs):
    assert_same_curves(runs(2, "qlora"), runs(1, "qlora"))


def test_fsdp_in_bf16_keeps_a_tied_head_tied(tiny_run, half, tmp_path):
    config = tiny_run(FSDP, {"model.name": str(half), "train.precision": "bf16"})
    launch(2, [(config, "moving_inputs_as_on_cuda")], tmp_path)
    final = AutoModelForCausalLM.from_pretrained(f"{config.train.output_dir}/final")
    assert final.lm_head.weight is final.model.embed_tokens.weight
    assert summary(config.train.output_dir)["fallbacks"] == {}
    assert mean_loss(final, planned(config)[1]) == pytest.approx(of(config, "eval/loss")[-1], rel=5e-3)


@pytest.mark.slow
def test_ddp_and_fsdp_generate_the_same_answers(runs):
    def answers(processes):
        lines = read_lines(Path(runs(processes, "fsdp").train.output_dir, "samples.jsonl"))
        return [line["samples"] for line in lines]

    assert answers(2) == answers(3) and len(answers(2)[0]) == 3


@pytest.mark.slow
def test_layers_that_stay_gathered_decode_without_a_collective(runs):
    evaluations = len(of(runs(3, "fsdp"), "eval/loss"))
    assert counted(runs(3, "fsdp")) == {"tokens": 4 * evaluations, "collectives": 0}


@pytest.mark.slow
def test_the_automatic_rate_and_the_verdict_under_fsdp_are_those_of_one_process(runs):
    alone, sharded = (summary(runs(processes, "auto").train.output_dir) for processes in (1, 2))
    assert of(runs(1, "auto"), "train/lr") == of(runs(2, "auto"), "train/lr")
    assert_same_curves(runs(1, "auto"), runs(2, "auto"), 1e-3)
    assert alone["verdict"] == sharded["verdict"] == "better"
    first, second = (each["comparison"]["forgetting"]["divergence"]["value"] for each in (alone, sharded))
    assert first == pytest.approx(second, rel=1e-3)


@pytest.mark.parametrize("name", ["fsdp", "lora fsdp"])
def test_a_sharded_checkpoint_is_a_result(runs, name):
    folder = runs(2, name).train.output_dir
    opened = open_result(f"{folder}/checkpoints/step-5")
    torch.testing.assert_close(final_weights(opened.final.parent), final_weights(folder), rtol=0, atol=0)


def test_a_nan_on_one_rank_is_applied_by_none(tiny_run, tmp_path):
    printed, folder = launch(2, [(tiny_run(), "nan", 3, 1)], tmp_path), tmp_path / "run"
    assert [loss is None for loss in curve(folder)] == [False, False, True, False, False]
    assert summary(folder)["skipped_steps"] == 1
    assert printed.count("step 3 is skipped") == 1
    assert all(weight.isfinite().all() for weight in final_weights(folder).values())


@pytest.mark.parametrize("sharding", [{}, pytest.param(FSDP, marks=pytest.mark.slow)], ids=["ddp", "fsdp"])
def test_a_signal_to_one_rank_stops_all_and_the_resume_is_exact(tiny_run, tmp_path, sharding):
    broken, unbroken = (tiny_run(DROPOUT, sharding, name=name) for name in ("broken", "unbroken"))
    printed = launch(2, [unbroken, (broken, "signalled", 3, 1), broken], tmp_path)
    assert "Stopped by SIGTERM at step 3" in printed
    assert history(tmp_path / "broken") == history(tmp_path / "unbroken")
    assert same_weights(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.oldest
@pytest.mark.slow
def test_a_run_moves_between_one_process_ddp_and_fsdp(tiny_run, tmp_path):
    unmoved, moved, sharded = tiny_run(MOVED, name="unmoved"), tiny_run(MOVED), tiny_run(MOVED, FSDP)
    looptrain.train(unmoved)
    with faults.signalled(2):
        looptrain.train(moved)
    printed = launch(2, [(moved, "signalled", 3), (sharded, "signalled", 5)], tmp_path)
    printed += launch(3, [(sharded, "signalled", 7)], tmp_path)
    looptrain.train(moved)
    assert all(f"run/checkpoints/step-{step}, at step {step}" in printed for step in (1, 3, 5))
    assert_same_curves(moved, unmoved)


@pytest.mark.parametrize("name", ["fsdp", "lora fsdp"])
def test_no_rank_holds_the_whole_model_under_fsdp(runs, name):
    shares = counted(runs(2, name))
    if "lora" in name:  # its frozen embedding and head are needed all through a step, and stay whole
        assert shares["training"] == pytest.approx(0.5 + shares["tables"] / 2, abs=0.01)
    else:
        assert shares["loaded"] == 0 and shares["training"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("name", WEIGHED)
def test_the_weights_are_freed_before_an_export(runs, name):
    shares = counted(runs(2, name))
    assert shares["training"] > shares["exporting"] == 0


def test_out_of_memory_on_one_rank_ends_all_and_the_next_start_is_smaller(tiny_run, tmp_path):
    config = tiny_run(CONSTANT, {"train.micro_batch_tokens": 150, "train.global_batch_size": 9})
    failed = launch_jobs(2, [(config, "out_of_memory_unheard", 2, 1)], tmp_path)
    assert failed.returncode != 0 and "it will use micro-batches of 57 tokens" in failed.stderr
    assert summary(tmp_path / "run")["status"] == "failed"  # by rank 1, as is the checkpoint
    again = launch_jobs(2, [config], tmp_path)
    assert "at step 1 of 2" in again.stderr
    assert summary(tmp_path / "run")["choices"]["micro_batch_tokens"]["value"] == 57
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    assert of(config) == pytest.approx(
        [loss for loss, _ in naive_training(model, planned(config)[0], 1e-3)], rel=1e-4
    )
