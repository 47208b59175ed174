"""The start of a run: paths that fall back, and memory."""

from pathlib import Path

import pytest
import torch

import looptrain
from looptrain.rollouts.decode import Decoder
from looptrain.storage.files import read_json
from looptrain.training.tuning.estimates import optimizer_bytes_per_weight
from looptrain.training.tuning.memory_budget import activation_bytes_per_token
from looptrain.training.tuning.memory_remedies import explaining_lack_of_memory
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
        looptrain.InputError, match=r'does not fit on cpu\. To fit: add a \[lora\] table; .*"nf4"'
    ):
        looptrain.train(tiny_run())


def test_mps_is_not_advised_to_use_an_8_bit_optimizer(tiny_run):
    with (
        pytest.raises(looptrain.InputError, match='optimizer = "adafactor"'),
        explaining_lack_of_memory(tiny_run(), torch.device("mps")),
    ):
        raise RuntimeError("Invalid buffer size: 18.00 GB")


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


@pytest.mark.parametrize(
    ("settings", "advised", "not_advised"),
    [
        ({"lora.rank": 4}, ["nf4"], ["lora"]),
        ({"train.sharding": "fsdp"}, ["[lora]"], ["nf4", "fsdp"]),
        ({"train.optimizer": "adafactor"}, ["[lora]", "nf4"], ["fsdp", "optimizer"]),
    ],
)
def test_no_remedy_is_already_set_or_would_be_refused(settings, advised, not_advised):
    config = looptrain.build_config({"model": {"name": "m"}, "data": {"path": "d.jsonl"}}, settings)
    with (
        pytest.raises(looptrain.InputError) as caught,
        explaining_lack_of_memory(config, torch.device("cpu")),
    ):
        raise MemoryError
    assert [word for word in advised + not_advised if word in str(caught.value)] == advised
