"""The GPU suite: `pytest -v tests/gpu`. It needs no network and no data.

Without a CUDA GPU it runs in a small form on the CPU, with a stand-in for the flash kernel. Each test's
name ends in the device that it ran on.
"""

import numpy as np
import pytest
import torch

from looptrain.config.schema import LoraConfig
from looptrain.model.lora import add_adapter
from looptrain.runtime.gpu_driver import gpu_fault
from tests.flash import flash_on_cpu
from tests.reference import wake_adapter
from tests.runs import settings
from tests.tiny import make_model, save_model, write_jsonl


@pytest.fixture(scope="session", params=["cuda" if torch.cuda.is_available() else "cpu"])
def device(request):
    assert gpu_fault() is None, "the small form must not pass for a GPU's result"
    return request.param


@pytest.fixture
def ampere(card):
    if not card.is_ampere:
        pytest.skip("flash attention and bf16 need compute capability 8 or more")


@pytest.fixture
def flash_kernel(device):
    if device == "cpu":
        with flash_on_cpu():
            yield
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention and bf16 need compute capability 8 or more")
    else:
        yield


@pytest.fixture(scope="session")
def inputs(device, tmp_path_factory):
    """A model with a sliding window in one layer, an adapter that changes it, and rows on two prefixes."""
    root, scale = tmp_path_factory.mktemp("gpu"), 30 if device == "cuda" else 1
    shape = {
        "hidden_size": 512 if device == "cuda" else 64,
        "intermediate_size": 2048 if device == "cuda" else 128,
        "head_dim": 128 if device == "cuda" else 16,
        "initializer_range": 0.04,
        "max_position_embeddings": 64 * scale,
        "use_sliding_window": True,
        "sliding_window": 20 * scale,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    save_model(root / "model", "qwen3", **shape)
    adapted = add_adapter(make_model("qwen3", **shape), LoraConfig(rank=8, alpha=8), [])
    wake_adapter(adapted).save_pretrained(root / "adapter")
    draw = np.random.default_rng(0)
    prefixes = [draw.integers(3, 250, length * scale).tolist() for length in (10, 22)]
    rows = []
    for index in range(40):
        prefix, answer = prefixes[index % 2], draw.integers(3, 100, draw.integers(2, 40 * scale)).tolist()
        rows.append({"input_ids": prefix + answer, "labels": [-100] * len(prefix) + answer})
    write_jsonl(root / "rows.jsonl", rows)
    return root


@pytest.fixture
def gpu_run(device, inputs, tmp_path):
    """`gpu_run(changes)` is the config of four steps of LoRA, in the precision that the device prefers."""
    common = {
        "train.device": device,
        "train.precision": "auto",
        "train.global_batch_size": 8,
        "train.max_steps": 4,
        "train.schedule": "constant",
        "train.warmup": 0,
        "train.compile": False,
        "data.max_length": 64 * (30 if device == "cuda" else 1),
    }

    def config(*changes, name="run", lora=True):
        adapter = {"lora.adapter": str(inputs / "adapter")} if lora else {}
        return settings(inputs / "model", inputs / "rows.jsonl", tmp_path / name, common, adapter, *changes)

    return config
