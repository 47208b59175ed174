"""The advice when memory is short: nothing that is in use, that would be refused, or that cannot help."""

import math
import re

import pytest
import torch

import looptrain
from benchmarks.synthetic import REAL_MODELS, model_config
from looptrain.model.base import Base
from looptrain.training.tuning.estimates import estimate_memory
from looptrain.training.tuning.machine import GIB, Machine
from tests.memory.same import QLORA
from tests.runs import LORA

GRPO = {"method.name": "grpo", "method.rewards": ["stops"], "method.max_new_tokens": 100_000}
NO_OFFLOAD = {"train.offload": False, "train.offload_weights": False}


def shortage(settings, tokens, gigabytes, device="cuda", cards=1, host=math.inf, stored=None):
    config = looptrain.build_config({"model": {"name": "m"}, "data": {"path": "d.jsonl"}}, settings)
    base = Base("m", {"trust_remote_code": False}, model_config(REAL_MODELS["Llama 3.1 8B"]))
    if stored:
        base.config.quantization_config = stored
    machine = Machine(device, torch.bfloat16, gigabytes * GIB, host * GIB, cards)
    return estimate_memory(config, base, tokens, machine).as_dict()["shortage"]


@pytest.mark.parametrize(
    ("arguments", "options", "advised"),
    [
        (({}, 128, 24), {}, "[lora] optimizer"),
        (({}, 128, 24), {"cards": 2}, "[lora]"),
        (({"train.sharding": "none"}, 128, 24), {"cards": 2}, "sharding [lora]"),
        ((LORA | NO_OFFLOAD, 60_000, 24), {}, "offload offload_weights max_length quantization"),
        ((QLORA, 131_072, 12), {}, "max_length"),
        ((QLORA | GRPO, 100, 12), {}, "max_new_tokens"),
        (
            (QLORA | {"train.micro_batch_tokens": 131_072, "train.global_batch_size": 512}, 500, 12),
            {},
            "micro_batch_tokens",
        ),
        ((LORA, 128, 8), {"stored": {"load_in_8bit": True}, "cards": 2}, ""),
        ((LORA | NO_OFFLOAD, 128, 12), {"stored": {"quant_method": "fp8"}}, "offload offload_weights"),
    ],
)
def test_the_remedies(arguments, options, advised):
    assert re.findall(r"(?<=[a-z]\.)[a-z_]+|\[lora\]", shortage(*arguments, **options)) == advised.split()


def test_mps_is_not_advised_to_use_an_8_bit_optimizer():
    assert 'optimizer = "adafactor"' in shortage({}, 128, 24, "mps")


def test_a_host_that_is_too_small_is_named():
    assert re.search(
        r"give train.offload 1\d\.\d GiB of free host memory", shortage(QLORA, 60_000, 16, host=2)
    )
    said = shortage(QLORA | {"train.offload": True}, 60_000, 24, host=12)
    assert "in host memory, and has only 12.0 GiB free" in said and "offload_weights" not in said
