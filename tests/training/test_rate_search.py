"""`learning_rate = "auto"`. How well it chooses is measured in benchmarks/learning_rate.py."""

import math
import re
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import looptrain
from looptrain.config.schema import LoraConfig, TrainConfig
from looptrain.errors import NotFiniteError
from looptrain.training import rate_search
from looptrain.training.optimizers import build_optimizers, reset_optimizers
from looptrain.training.rate_search import Trial, rule_of_thumb
from tests import faults
from tests.runs import LORA, history, planned, same_weights, summary
from tests.tiny import make_model, sums, write_jsonl


@pytest.fixture
def long_run(tiny_run, tmp_path):
    data = {"data.path": str(write_jsonl(tmp_path / "rows.jsonl", sums(60))), "eval.every": 100}
    changes = {"train.global_batch_size": 2, "train.max_steps": 80, "train.learning_rate": "auto"}
    return lambda *more, **name: tiny_run(data, changes, *more, **name)


@pytest.mark.parametrize("method", [LORA | {"lora.dropout": 0.1}, {}], ids=["lora", "full"])
def test_the_run_equals_one_with_the_number_written_in_also_after_a_stop(long_run, method, tmp_path):
    config, trained, judged = long_run(method), [], []
    with faults.hooked(
        on_loss=lambda number, batch, loss: trained.append((number, batch.examples)),
        on_held_out=lambda batch: judged.extend(batch.examples),
    ):
        result = looptrain.train(config)
    search = result.summary["learning"]["rate_search"]
    assert (
        len(search["trials"]) >= 3 and search["value"] == result.summary["choices"]["learning_rate"]["value"]
    )
    assert f"learning_rate = {search['value']}" in (result.output_dir / "config.toml").read_text()
    assert f"chosen: {search['value']:g}" in result.report.read_text()

    steps, held_out = planned(config)
    in_trials, judged = [each for _, batch in trained[:-80] for each in batch], judged[: -2 * len(held_out)]
    assert judged and {each.row for each in judged}.isdisjoint(each.row for each in [*in_trials, *held_out])
    cost = sum(map(len, in_trials)) + sum(map(len, judged)) / 2
    assert cost <= 0.2 * sum(len(each) for step in steps for each in step) * 1.02  # the last epoch is partial

    written = looptrain.train(long_run(method, {"train.learning_rate": search["value"]}, name="written"))
    with faults.signalled(30):
        assert looptrain.train(long_run(method, name="stopped")).status == "stopped"
    with patch("looptrain.training.start.choose_rate", side_effect=AssertionError):
        resumed = looptrain.train(long_run(method, name="stopped"))
        assert looptrain.train(config).status == "finished"
    for other in written, resumed:
        assert history(other.output_dir) == history(result.output_dir)
        assert same_weights(other.output_dir, result.output_dir)


def test_a_start_without_a_checkpoint_keeps_its_rate_only_for_the_same_settings(long_run, capsys):
    def start(*changes):
        with patch("looptrain.loop.train", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
            looptrain.train(long_run(LORA, *changes))
        return "Choosing the learning rate" in capsys.readouterr().err

    assert [start(), start(), start({"lora.rank": 8})] == [True, False, True]


def test_a_short_run_takes_the_rule_and_says_so(tiny_run, capsys):
    folder = looptrain.train(tiny_run(LORA, {"train.learning_rate": "auto"})).output_dir
    assert re.search(r"learning_rate: 0.003 \(from the model's size.*too short", capsys.readouterr().err)
    assert summary(folder)["learning"]["settings"]["train.learning_rate"] == 3e-3
    assert [rule_of_thumb(4096, LoraConfig()), rule_of_thumb(4096, None)] == [3e-4, 3e-5]


def test_auto_does_not_take_over_a_run_that_had_a_number(tiny_run):
    with faults.signalled(2):
        looptrain.train(tiny_run())
    with pytest.raises(looptrain.InputError, match="train.learning_rate was 0.001 and is auto"):
        looptrain.train(tiny_run({"train.learning_rate": "auto"}))


def test_a_trial_that_diverges_is_ended_early_and_the_search_goes_down(long_run):
    with patch.object(rate_search, "rule_of_thumb", lambda *_: 1.0):
        search = looptrain.train(long_run()).summary["learning"]["rate_search"]
    first, *_, last = search["trials"]
    assert first["loss"] is None and first["steps"] < 3 and last["rate"] < 0.1 and search["value"] < 0.05


def test_harder_rows_and_a_skipped_step_end_no_trial(long_run):
    def vary(number, batch, loss):
        """As where the base knows the first step's rows, and one row gives no finite gradient."""
        if number == 1:
            return replace(
                loss, total=loss.total / 10, metrics={key: each / 10 for key, each in loss.metrics.items()}
            )
        return number == 2 and replace(loss, total=loss.total * math.nan)

    with faults.hooked(on_loss=vary):
        search = looptrain.train(long_run(LORA)).summary["learning"]["rate_search"]
    assert search["trials"][0]["loss"] is not None and search["value"] >= 1e-3


def test_a_time_limit_lets_the_first_step_after_the_trials_through(long_run):
    result = looptrain.train(long_run(LORA, {"train.time_limit": "0.001s"}))
    assert (result.status, result.summary["step"]) == ("stopped", 1)


@pytest.mark.parametrize("optimizer", ["paged_adamw", "paged_adamw_8bit", "muon", "adafactor"])
def test_an_optimizer_that_was_reset_steps_as_a_new_one(optimizer):
    model = make_model(hidden_size=128)  # bitsandbytes keeps a small weight's state in 32 bits
    start, optimizers = (
        deepcopy(model.state_dict()),
        build_optimizers(model, TrainConfig(optimizer=optimizer)),
    )
    results = []
    for _ in range(2):
        model.load_state_dict(start)
        for step in range(2):
            model.zero_grad()
            model(input_ids=(ids := torch.arange(9)[None] + step), labels=ids).loss.backward()
            for each in optimizers:
                each.step()
        results.append(deepcopy(model.state_dict()))
        reset_optimizers(optimizers)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_best_rate_is_the_lowest_point_of_a_parabola():
    trials = [Trial(1e-3 * 3**power, 4, (power - 0.25) ** 2, []) for power in (1, 0, -1)]
    assert rate_search._best_rate(trials) == pytest.approx(1e-3 * 3**0.25)


def test_a_trial_whose_model_cannot_sample_has_ended_early(long_run):
    failed = []

    def diverge_once(number, _):
        if number == 2 and not failed:
            failed.append(number)
            raise NotFiniteError("planted")

    with faults.hooked(on_step=diverge_once):
        first, *others = looptrain.train(long_run(LORA)).summary["learning"]["rate_search"]["trials"]
    assert (first["steps"], first["loss"]) == (1, None) and any(trial["loss"] for trial in others)
