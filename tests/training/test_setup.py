"""The start of a run: paths that fall back, and memory."""

from pathlib import Path

import pytest
import torch

import looptrain
from looptrain.rollouts.decode import Decoder
from looptrain.storage.files import read_json
from looptrain.training.tuning.footprint import optimizer_bytes_per_weight
from looptrain.training.tuning.memory_budget import activation_bytes_per_token
from tests import faults
from tests.model.test_fast_paths import build
from tests.reference import example

ONE_STEP = {"train.max_steps": 1}


def cross_entropy(policy, batch):
    return policy.cross_entropy(batch).total


def test_a_packing_that_falls_back_is_a_warning_too(tiny_run, tiny_model, capsys):
    result = looptrain.train(tiny_run(ONE_STEP, {"model.name": str(tiny_model("bloom"))}))
    assert list(result.summary["fallbacks"]) == ["tree packing", "flat packing"]
    assert "warning: tree packing is off" in capsys.readouterr().err


@pytest.mark.parametrize(
    "where", ["looptrain.model.assemble.load_model", "looptrain.model.policy.chunked_loss"]
)
def test_out_of_memory_in_loading_or_in_a_probe_gets_the_remedies(tiny_run, monkeypatch, where):
    monkeypatch.setattr(where, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(
        looptrain.InputError, match=r"does not fit on cpu.* To fit: add a \[lora\] table; choose"
    ):
        looptrain.train(tiny_run())


def test_paged_state_takes_no_gpu_memory():
    assert [optimizer_bytes_per_weight("paged_adamw", device) for device in ("cuda", "cpu")] == [0, 8]


def test_the_cost_of_a_token_is_measured_without_recomputing():
    policy, sample = build("llama", {}), example(range(10, 50))
    kept = activation_bytes_per_token(policy, cross_entropy, sample)
    policy.layers.checkpointed = 2
    assert (activation_bytes_per_token(policy, cross_entropy, sample), policy.layers.checkpointed) == (
        kept,
        2,
    )


def test_the_cost_of_a_token_includes_what_the_methods_loss_keeps():
    def wasteful(policy, batch):
        return policy.log_probs(batch)[:, None].repeat(1, 100_000).sin().sum()

    policy, sample = build("llama", {}), example(range(10, 50))
    usual, found = (activation_bytes_per_token(policy, loss, sample) for loss in (cross_entropy, wasteful))
    assert found - usual == pytest.approx(400_000, rel=0.05)


def test_a_resume_keeps_the_limit_of_a_cache_that_ran_out_of_memory(tiny_run, monkeypatch):
    config = tiny_run({"eval.samples": 5, "eval.max_new_tokens": 4})
    record = Path(config.train.output_dir, "memory.json")
    run = Decoder.run

    def run_if_small(self, requests, *rest):
        torch.empty(2**56 * (len(requests) > 3), dtype=torch.uint8)
        return run(self, requests, *rest)

    with monkeypatch.context() as patched, faults.signalled(2):
        patched.setattr(Decoder, "run", run_if_small)
        looptrain.train(config)
    limit = read_json(record)["cache_bytes"]
    assert limit <= 3 * 2**29 // 4 and looptrain.train(config).status == "finished"
    assert read_json(record)["cache_bytes"] == limit


def test_a_sample_prompt_that_the_cache_cannot_hold_gets_no_answer(tiny_run, monkeypatch, capsys):
    monkeypatch.setattr("looptrain.rollouts.sampler._HOST_CACHE_BYTES", 1000)
    result = looptrain.train(tiny_run(ONE_STEP, {"eval.samples": 3, "eval.max_new_tokens": 2}))
    assert (
        result.status == "finished" and "3 of the 3 sample prompts get no answer" in capsys.readouterr().err
    )
