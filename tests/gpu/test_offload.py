"""Offloading and tiling on a card: the same update, and what `auto` takes as the card gets smaller."""

import gc
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import looptrain
from looptrain.model.base import find_base
from looptrain.runtime.memory import free_bytes
from looptrain.runtime.offload import CopyStream
from looptrain.training.tuning.footprint import Footprint
from looptrain.training.tuning.machine import Machine
from looptrain.training.tuning.savings import Savings
from tests.memory.same import QLORA, assert_same_run
from tests.methods.cases import EXACT, GRPO, rows_for
from tests.runs import ROOT, free_port, settings, summary, write_config
from tests.tiny import sums, write_jsonl

EVERYTHING = {"train.offload": True, "train.offload_weights": True}
ON_CARD = {"train.device": "cuda", "train.tf32": False, "train.compile": False}


@pytest.mark.parametrize("method", [{}, {"name": "dpo"}, GRPO], ids=["sft", "dpo", "grpo"])
def test_the_update_is_that_of_a_plain_run(tiny_model, tmp_path, method):
    configs = []
    for name, changes in ("plain", {}), ("offloaded", EVERYTHING):
        rows = rows_for(method["name"], str(tmp_path / "journal")) if method else sums(11)
        file = write_jsonl(tmp_path / f"{name}.jsonl", rows[:11])
        own = {f"method.{key}": value for key, value in method.items()} | {"train.max_steps": 1}
        model = tiny_model(num_hidden_layers=3)
        configs.append(settings(model, file, tmp_path / name, EXACT, ON_CARD, QLORA, own, changes))
        assert not looptrain.train(configs[-1]).summary["fallbacks"]
    assert_same_run(configs[1], configs[0])


@pytest.fixture
def long_run(tiny_model, tmp_path):
    """Two rows of 1,024 tokens, on a model whose layers' inputs take more memory than anything else."""
    shape = {"hidden_size": 64, "intermediate_size": 224, "num_key_value_heads": 1, "head_dim": 16}
    model = tiny_model("mistral", **shape, num_hidden_layers=10, max_position_embeddings=4096)
    rows = np.random.default_rng(0).integers(3, 250, (2, 1024)).tolist()
    labelled = [{"input_ids": ids, "labels": [-100] * 1000 + ids[1000:]} for ids in rows]
    file = write_jsonl(tmp_path / "long.jsonl", labelled)
    own = {"lora.rank": 2, "lora.targets": ["q_proj"], "data.eval_size": 1}
    own |= {"train.precision": "auto", "train.global_batch_size": 1}
    return lambda *changes: settings(model, file, tmp_path / "run", ON_CARD, own, *changes)


@pytest.fixture
def only_free(counts):
    @contextmanager
    def limited(size):
        gc.collect()
        torch.cuda.set_per_process_memory_fraction((counts.allocated + size) / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    return limited


def test_default_settings_train_a_row_that_checkpointing_alone_does_not_fit(long_run, only_free, capsys):
    config = long_run()
    footprint = Footprint(config, find_base(config.model), Machine("cuda", torch.bfloat16, 0, 0))
    with only_free(footprint.tensor_bytes(1024, Savings(True, True, True))):
        with pytest.raises(looptrain.InputError, match='To fit: set train.offload = "auto"; .*lower data'):
            looptrain.train(long_run({"train.offload": False, "train.offload_weights": False}))
        result = looptrain.train(long_run({"train.offload_weights": False}))
    assert result.status == "finished" and result.summary["choices"]["offload"]["value"] is True
    assert (result.output_dir / "predictions.safetensors").exists()
    assert "inputs are kept in host memory" in capsys.readouterr().err


def test_a_row_that_checkpointing_fits_is_not_tiled(long_run, only_free):
    config = long_run({"train.offload_weights": False, "data.eval_size": 0, "train.max_steps": 1})
    footprint = Footprint(config, find_base(config.model), Machine("cuda", torch.bfloat16, 0, 0))
    with only_free(1.1 * footprint.tensor_bytes(1024, Savings(gradient_checkpointing=True))):
        choices = looptrain.train(config).summary["choices"]
    assert choices["gradient_checkpointing"]["value"] == "10 of 10 layers" and not choices["tiling"]["value"]


def test_offloading_is_not_tried_without_the_host_memory(long_run, counts, monkeypatch):
    for module in "machine", "memory_budget":
        name = f"looptrain.training.tuning.{module}.free_bytes"
        monkeypatch.setattr(name, lambda device: free_bytes(device) if device.type == "cuda" else 10**6)
    with pytest.raises(
        looptrain.InputError, match="With train.offload, each process keeps .* in host memory"
    ):
        looptrain.train(long_run({"train.offload": True}))


def test_frozen_weights_that_do_not_fit_go_to_the_host(tiny_model, sums_file, tmp_path, only_free):
    model = tiny_model(num_hidden_layers=12, intermediate_size=512, hidden_size=512, head_dim=16)
    own = {"lora.rank": 1, "lora.targets": ["q_proj"], "train.max_steps": 1, "data.eval_size": 0}
    with only_free((model / "model.safetensors").stat().st_size * 9 // 10):
        result = looptrain.train(settings(model, sums_file, tmp_path / "run", ON_CARD, own))
    assert result.summary["choices"]["offload_weights"]["value"] and not result.summary["fallbacks"]


def test_the_probe_notices_a_copy_that_is_not_waited_for(
    tiny_model, sums_file, tmp_path, counts, monkeypatch
):
    monkeypatch.setattr(CopyStream, "wait", lambda self: None)
    config = settings(tiny_model(), sums_file, tmp_path / "run", ON_CARD, {"train.offload": True})
    with pytest.raises(looptrain.InputError, match="train.offload changes this model's result"):
        looptrain.train(config)


def test_qlora_on_two_cards(card, tiny_model, tmp_path):
    """FSDP and the frozen weights' gathering, with everything offloaded, against one card."""
    if not card.simulated and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    model, rows = tiny_model(num_hidden_layers=3), write_jsonl(tmp_path / "rows.jsonl", sums(11))
    common = EXACT | QLORA | {"train.max_steps": 1, "eval.samples": 2, "eval.max_new_tokens": 2}
    sharded = settings(model, rows, tmp_path / "two", common, ON_CARD, EVERYTHING, {"train.sharding": "fsdp"})
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    program = [*card.python[1:], "-m", "looptrain", "--config", write_config(sharded, tmp_path / "two.toml")]
    done = subprocess.run(
        [*launch, f"--master-port={free_port()}", *program], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert not summary(tmp_path / "two")["fallbacks"]
    looptrain.train(alone := settings(model, rows, tmp_path / "one", common, ON_CARD))
    assert_same_run(sharded, alone)
