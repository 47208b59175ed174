"""What a run on a card does where its attention kernel fails or does not apply, and how it sizes memory."""

from functools import partial

import pytest

import looptrain
from looptrain.kernels.attention.varlen import VARLEN_KERNELS
from looptrain.training.tuning.memory_budget import MemoryBudget
from tests.gpu.card import BOTH
from tests.runs import curve
from tests.tiny import write_jsonl

ONE_STEP = {"train.max_steps": 1, "train.device": "cuda", "train.precision": "auto", "train.compile": False}
ANSWERING = {"eval.samples": 2, "eval.max_new_tokens": 4}


@pytest.fixture
def tiny_run(tiny_run, tiny_model):
    return partial(tiny_run, {"model.name": str(tiny_model(num_hidden_layers=1))})


def test_a_kernel_that_raises_is_a_warning_and_the_tree_stays(card, tiny_run, monkeypatch, capsys):
    def refuse(*_):
        raise TypeError("unexpected keyword argument 'enable_gqa'")

    expected, path = (
        looptrain.train(tiny_run(ONE_STEP, ANSWERING, name="plain")),
        f"{card.kernel()} attention",
    )
    assert expected.summary["fallbacks"] == {} and "is off" not in capsys.readouterr().err
    assert path in expected.summary["choices"]["fast_paths"]["value"]
    monkeypatch.setattr(VARLEN_KERNELS[card.kernel()], "forward", refuse)
    result = looptrain.train(tiny_run(ONE_STEP, ANSWERING))
    cause = "it raised TypeError: unexpected keyword argument 'enable_gqa'"
    assert result.summary["fallbacks"] == {path: cause}
    assert f"warning: {path} is off, so training may be slower: {cause}" in capsys.readouterr().err
    assert [result.summary["choices"][key]["value"] for key in ("packing", "sampler")] == ["tree", "tree"]
    assert curve(result.output_dir) == pytest.approx(curve(expected.output_dir), rel=2e-3)


def test_attention_dropout_rules_the_kernel_out_and_says_so(card, tiny_run, tiny_model):
    result = looptrain.train(
        tiny_run(ONE_STEP, {"model.name": str(tiny_model(attention_dropout=0.1, num_hidden_layers=1))})
    )
    assert result.summary["fallbacks"] == {f"{card.kernel()} attention": "the model has attention dropout"}
    assert card.kernel() not in result.summary["choices"]["fast_paths"]["value"]


@BOTH
def test_the_memory_trial_gathers_as_many_keys_as_any_step_on_a_long_prefix(
    card, tiny_run, tmp_path, monkeypatch
):
    rows = [{"input_ids": [5] * 200 + [6 + row, 7, 8]} for row in range(32)]
    changes = {"data.path": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "train.global_batch_size": 32}
    kernel, survives = VARLEN_KERNELS[card.kernel()], MemoryBudget.fits_largest_micro_batch
    forward, calls, in_trial = kernel.forward, [], []

    def trial(self):
        calls.clear()
        outcome = survives(self)
        in_trial.append(max(calls))
        calls.clear()
        return outcome

    monkeypatch.setattr(kernel, "forward", lambda *given: calls.append(len(given[1][1])) or forward(*given))
    monkeypatch.setattr(MemoryBudget, "fits_largest_micro_batch", trial)
    looptrain.train(tiny_run(ONE_STEP, changes, {"data.eval_size": 0, "train.micro_batch_tokens": 400}))
    assert 400 < max(calls) <= in_trial[-1] < 32 * 200 / 4
