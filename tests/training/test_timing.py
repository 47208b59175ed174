"""`auto` by measurement. The CPU is given a GPU's candidates, and a clock that the test winds."""

from functools import partial

import pytest
import torch

import looptrain
from looptrain.kernels import compilation
from looptrain.model.policy import Policy
from looptrain.training.tuning import memory_budget as memory
from looptrain.training.tuning import timing as tuning
from tests import faults
from tests.runs import LORA, curve, history, same_weights

RUN = LORA | {"lora.dropout": 0.1, "train.global_batch_size": 18, "train.epochs": 3}


class Clock:
    """A pass takes `seconds(tokens, compiled)`."""

    def __init__(self, monkeypatch):
        self.time, self.readings, self.seconds = 0.0, 0, lambda tokens, compiled: tokens
        forward = Policy.cross_entropy

        def timed(policy, batch, *rest):
            self.time += self.seconds(batch.size, policy.layers.compile)
            return forward(policy, batch, *rest)

        def read(_):
            self.readings += 1
            return self.time

        monkeypatch.setattr(Policy, "cross_entropy", timed)
        monkeypatch.setattr(tuning, "now", read)
        monkeypatch.setattr("looptrain.training.tuning.memory_budget.now", lambda _: self.time)


@pytest.fixture
def tiny_run(tiny_run, tiny_model):
    return partial(tiny_run, {"model.name": str(tiny_model(num_hidden_layers=1))})


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setitem(tuning.SIZE_FACTORS, "cpu", tuning.SIZE_FACTORS["cuda"])
    monkeypatch.setitem(memory.DEFAULT_MICRO_BATCH_TOKENS, "cpu", 300)
    monkeypatch.setattr(tuning, "_LIKELY_GAIN", 14)  # so that three steps count as a long run
    monkeypatch.setattr(compilation, "_compile", lambda function: function)
    return Clock(monkeypatch)


def chosen(result):
    return tuple(result.summary["choices"][key]["value"] for key in ("micro_batch_tokens", "compile"))


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (lambda tokens, compiled: (1000 + tokens) * (0.8 if compiled else 1), (1200, True)),
        (lambda tokens, compiled: tokens**3 * (1.1 if compiled else 1), (75, False)),
    ],
    ids=["launches are dear", "long passes are dear"],
)
def test_the_fastest_is_chosen_recorded_and_not_tried_again(tiny_run, clock, seconds, expected):
    clock.seconds = seconds
    with faults.signalled(2):
        stopped = looptrain.train(tiny_run(RUN))
    reasons = {key: choice["reason"] for key, choice in stopped.summary["choices"].items()}
    assert chosen(stopped) == expected
    assert reasons["micro_batch_tokens"].startswith("timed for a step at 75: ")
    assert reasons["compile"].startswith("a step took ")

    clock.readings = 0
    resumed = looptrain.train(tiny_run(RUN))
    assert (chosen(resumed), clock.readings) == (expected, 0)
    assert resumed.summary["choices"]["compile"]["reason"] == memory.RECORDED


def test_trials_leave_no_trace(tiny_run, clock, monkeypatch):
    tune, states = tuning.TimingTrials.tune, []

    def watched(*given):
        states.append(torch.get_rng_state())
        tuned = tune(*given)
        states.append(torch.get_rng_state())
        return tuned

    monkeypatch.setattr(tuning.TimingTrials, "tune", watched)
    tuned = looptrain.train(tiny_run(RUN))
    assert clock.readings > 0 and torch.equal(*states)
    tokens, compile = chosen(tuned)
    told = looptrain.train(
        tiny_run(RUN, {"train.micro_batch_tokens": tokens, "train.compile": compile}, name="told")
    )
    assert history(tuned.output_dir) == history(told.output_dir)
    assert same_weights(tuned.output_dir, told.output_dir)


def test_a_size_that_does_not_fit_is_no_candidate(tiny_run, clock):
    def seconds(tokens, _):
        if tokens > 700:
            raise torch.OutOfMemoryError("injected")
        return 1000 + tokens

    clock.seconds = seconds
    result = looptrain.train(tiny_run(RUN))
    assert chosen(result)[0] == 600 and set(curve(result.output_dir, "train/passes")) == {2}


def test_a_run_too_short_to_repay_trials_makes_none(tiny_run, clock, monkeypatch):
    monkeypatch.setattr(tuning, "_LIKELY_GAIN", 0.1)
    clock.seconds = lambda tokens, _: tokens / 1000
    assert (chosen(looptrain.train(tiny_run(RUN))), clock.readings) == ((300, False), 0)


def test_a_short_cpu_run_times_nothing_and_compiles_nothing(tiny_run, monkeypatch):
    for name in "_time", "_turn_compilation_on":
        monkeypatch.setattr(tuning.TimingTrials, name, lambda *_: pytest.fail("it made a trial"))
    choices = looptrain.train(tiny_run(RUN)).summary["choices"]
    assert choices["compile"] == {"value": False, "reason": "the run is too short to gain from it"}


def test_a_compilation_that_failed_is_tried_again_on_a_resume(tiny_run, clock, monkeypatch):
    clock.seconds = lambda tokens, compiled: tokens * (0.5 if compiled else 1)
    with monkeypatch.context() as patch, faults.signalled(2):
        patch.setenv("CXX", "no-such-compiler")
        assert list(looptrain.train(tiny_run(RUN)).summary["fallbacks"]) == ["compilation"]
    assert chosen(looptrain.train(tiny_run(RUN)))[1] is True


@pytest.mark.parametrize(("compile", "tokens"), [(False, 300), (True, 200)])
def test_compiled_layers_get_smaller_micro_batches_where_memory_is_tight(
    tiny_run, clock, monkeypatch, compile, tokens
):
    monkeypatch.setattr(tuning, "_LIKELY_GAIN", 0)
    monkeypatch.setattr(memory, "activation_bytes_per_token", lambda *_: 1e6)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 400e6)  # four fifths of it hold 320 tokens
    assert chosen(looptrain.train(tiny_run(RUN, {"train.compile": compile}))) == (tokens, compile)
