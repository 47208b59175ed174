"""The start of a run: paths that fall back, and memory."""

import pytest
import torch

import looptrain
from looptrain.autotune import memory_budget as memory
from looptrain.autotune.memory_estimate import optimizer_bytes_per_weight
from looptrain.autotune.memory_remedies import explaining_lack_of_memory
from looptrain.autotune.memory_trials import activation_bytes_per_token
from looptrain.kernels.attention import flash
from tests.flash import flash_on_cpu
from tests.model.test_fast_paths import build
from tests.reference import example
from tests.runs import LORA, curve
from tests.tiny import write_jsonl

ONE_STEP = {"train.max_steps": 1}


def test_a_run_on_all_its_fast_paths_warns_of_nothing(tiny_run, capsys):
    with flash_on_cpu():
        summary = looptrain.train(tiny_run(LORA, ONE_STEP)).summary
    assert summary["fallbacks"] == {} and "flash attention" in summary["choices"]["fast_paths"]["value"]
    assert "is off" not in capsys.readouterr().err


def test_a_fast_path_that_raises_is_a_warning_and_the_tree_stays(tiny_run, monkeypatch, capsys):
    def refuse(*_):
        raise TypeError("unexpected keyword argument 'enable_gqa'")

    expected = looptrain.train(tiny_run(ONE_STEP, name="plain"))
    monkeypatch.setattr(flash.FlashPlan, "forward", refuse)
    with flash_on_cpu():
        result = looptrain.train(tiny_run(ONE_STEP))
    cause = "it raised TypeError: unexpected keyword argument 'enable_gqa'"
    assert result.summary["fallbacks"] == {"flash attention": cause}
    assert f"warning: flash attention is off, so training may be slower: {cause}" in capsys.readouterr().err
    assert result.summary["choices"]["packing"]["value"] == "tree"
    assert curve(result.output_dir) == curve(expected.output_dir)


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
        looptrain.InputError, match=r'does not fit on cpu\. To fit: use \[lora\] with .*"nf4"'
    ):
        looptrain.train(tiny_run())


def test_mps_is_not_advised_to_use_an_8_bit_optimizer(tiny_run):
    with (
        pytest.raises(looptrain.InputError, match='optimizer = "adafactor"'),
        explaining_lack_of_memory(tiny_run().model, tiny_run().train, torch.device("mps")),
    ):
        raise RuntimeError("Invalid buffer size: 18.00 GB")


def test_paged_state_takes_no_gpu_memory():
    assert [optimizer_bytes_per_weight("paged_adamw", device) for device in ("cuda", "cpu")] == [0, 8]


def test_the_memory_trial_gathers_as_many_keys_as_any_step_on_a_long_prefix(tiny_run, tmp_path, monkeypatch):
    rows = [{"input_ids": [5] * 200 + [6 + row, 7, 8]} for row in range(32)]
    changes = {"data.path": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "train.global_batch_size": 32}
    survives, in_trial = memory.MemoryBudget.fits_largest_micro_batch, []

    def trial(self):
        calls.clear()
        outcome = survives(self)
        in_trial.append(max(calls))
        calls.clear()
        return outcome

    monkeypatch.setattr(memory.MemoryBudget, "fits_largest_micro_batch", trial)
    with flash_on_cpu() as calls:
        looptrain.train(tiny_run(ONE_STEP, changes, {"data.eval_size": 0, "train.micro_batch_tokens": 400}))
    assert 400 < max(calls) <= in_trial[-1] < 32 * 200 / 4


def test_the_cost_of_a_token_is_measured_without_recomputing():
    policy, sample = build("llama", {}), example(range(10, 50))
    kept = activation_bytes_per_token(policy, sample)
    policy.layers.recomputed = 2
    assert (activation_bytes_per_token(policy, sample), policy.layers.recomputed) == (kept, 2)


def test_attention_dropout_rules_the_flash_kernel_out_and_says_so(tiny_run, tiny_model):
    with flash_on_cpu():
        result = looptrain.train(tiny_run(ONE_STEP, {"model.name": str(tiny_model(attention_dropout=0.1))}))
    assert result.summary["fallbacks"] == {"flash attention": "the model has attention dropout"}
    assert "flash" not in result.summary["choices"]["fast_paths"]["value"]
