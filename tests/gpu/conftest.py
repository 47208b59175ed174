"""The GPU suite: `pytest -v tests/gpu`. It needs no network and no data.

Without a CUDA GPU, `--simulate h100` or `--simulate t4` runs it on tests/simulated_gpu, with smaller shapes.
Each test's name has the card that it ran on. A simulated card runs only the tests marked for it: see card.py.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

# pytest reads this file before it installs a simulated card, so the fixtures import the rest.


@pytest.fixture(autouse=True)
def _on_a_card(card, monkeypatch):
    """Every test here needs one. A simulated card gets small blocks, which short rows already cross."""
    if card.simulated:
        from looptrain.kernels import loss
        from looptrain.kernels.attention import blocks

        monkeypatch.setitem(blocks.BLOCK_QUERIES, "cuda", 128)
        monkeypatch.setitem(loss.CHUNK, "cuda", 2**20)


@pytest.fixture
def device(card):
    return "cuda"


@pytest.fixture
def ampere(card):
    if not card.is_ampere:
        pytest.skip("flash attention and bf16 need compute capability 8 or more")


@pytest.fixture
def compiler(card, monkeypatch):
    """Lets a run compile. A simulated card has no Triton, so there the code is traced and not built.

    Not for the simulated T4: traced code sees the CPU, and without flash attention takes the CPU's kernel.
    """
    from looptrain.kernels import compilation
    from tests.simulated_gpu.tracing import traced

    if card.simulated:
        monkeypatch.setattr(compilation, "_compile", cache(traced))
        finds_triton = SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: True))
        monkeypatch.setattr(compilation, "importlib", finds_triton)


@pytest.fixture(scope="session")
def inputs(card, tmp_path_factory):
    """A model with a sliding window in one layer, an adapter that changes it, and rows on two prefixes."""
    from looptrain.config.schema import LoraConfig
    from looptrain.model.lora import add_adapter
    from tests.reference import wake_adapter
    from tests.tiny import make_model, save_model, write_jsonl

    root, scale = tmp_path_factory.mktemp("gpu"), card.scale
    shape = {
        "hidden_size": 64 if card.simulated else 512,
        "intermediate_size": 128 if card.simulated else 2048,
        "head_dim": 16 if card.simulated else 128,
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
def gpu_run(card, inputs, tmp_path):
    """`gpu_run(changes)` is the config of a few steps of LoRA, in the precision that the card prefers."""
    from tests.runs import settings

    common = {
        "train.device": "cuda",
        "train.precision": "auto",
        "train.global_batch_size": 8,
        "train.max_steps": 2 if card.simulated else 4,
        "train.schedule": "constant",
        "train.warmup": 0,
        "train.compile": False,
        "data.max_length": 64 * card.scale,
    }

    def config(*changes, name="run", lora=True):
        adapter = {"lora.adapter": str(inputs / "adapter")} if lora else {}
        return settings(inputs / "model", inputs / "rows.jsonl", tmp_path / name, common, adapter, *changes)

    return config
