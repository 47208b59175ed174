"""`looptrain doctor` on the card, and the faults that its checks of a GPU must find."""

import json

import pytest
import torch

from looptrain import cli
from looptrain.compat import PEFT_FOR_EXPERTS, missing_library
from looptrain.doctor import tiny
from looptrain.doctor.check import Failed, Skipped
from looptrain.doctor.paths import FastPathChecks
from looptrain.kernels.attention.varlen import VARLEN_KERNELS
from looptrain.runtime.device import detect
from tests.gpu.card import BOTH, T4

OPTIONAL = {"flash-attn package", "flash-linear-attention"}


def test_doctor_passes(card, monkeypatch, capsys):
    if card.simulated:  # one small model for each check, where doctor takes several
        attention = FastPathChecks._attention
        monkeypatch.setattr(
            FastPathChecks, "_attention", lambda *given: attention(given[0], ["gpt_oss"], given[2])
        )
        monkeypatch.setattr("looptrain.doctor.paths._LONG_WINDOW", 200)
        monkeypatch.setattr("looptrain.doctor.paths._sampled_models", lambda: [("mistral", "none")])
        monkeypatch.setattr("looptrain.doctor.paths._FUSED_MODELS", ["gpt2"])
        for name in "llama", "mistral", "gpt2", "qwen3_moe":
            monkeypatch.setitem(tiny._ARCHITECTURES[name], "num_hidden_layers", 1)
    code, output = cli.main(["doctor", "--json"]), capsys.readouterr().out
    assert code == 0, output
    checks = {check["name"]: check for check in json.loads(output)["checks"]}
    assert checks["device"]["detail"].startswith("cuda") and card.precision in checks["device"]["detail"]
    skipped = {"collectives", "FSDP"}
    skipped |= {"compilation"} if card.simulated else set()
    skipped |= set() if card.is_ampere else {"bf16", "flash attention"}
    skipped |= {"experts"} if missing_library("", "peft", PEFT_FOR_EXPERTS) else set()
    assert {name for name, check in checks.items() if check["status"] != "passed"} - OPTIONAL == skipped


@pytest.fixture
def paths(card, tmp_path):
    return FastPathChecks(tmp_path, detect(), torch.device("cuda", 0), card.dtype)


def test_an_attention_kernel_that_raises(card, paths, monkeypatch):
    monkeypatch.setattr(VARLEN_KERNELS[card.kernel()], "forward", lambda *_: 1 / 0)
    with pytest.raises(Failed, match="on llama, it raised ZeroDivisionError"):
        getattr(paths, f"{card.kernel()}_attention")()


def test_a_replay_that_does_nothing(paths, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    monkeypatch.setattr("looptrain.doctor.paths._sampled_models", lambda: [("llama", "none")])
    with pytest.raises(Failed, match="on llama, its logits differed from those of the eager pass"):
        paths.graphs()


@T4
def test_an_old_card_skips_what_it_lacks(card, paths):
    if card.is_ampere:
        pytest.skip("this card lacks nothing")
    for check in paths.flash_attention, lambda: paths.precision("bf16"):
        with pytest.raises(Skipped, match="compute capability 8"):
            check()
    assert "from fp32 on the CPU" in paths.precision("fp16")


@BOTH
def test_the_experts_of_a_4_bit_mixture_decode_in_a_graph(paths, monkeypatch):
    if missing := missing_library("An adapter on experts", "peft", PEFT_FOR_EXPERTS):
        pytest.skip(missing)
    monkeypatch.setattr("looptrain.doctor.paths._sampled_models", lambda: [("qwen3_moe", "nf4")])
    monkeypatch.setitem(tiny._ARCHITECTURES["qwen3_moe"], "num_hidden_layers", 1)
    assert paths.sampler() and paths.graphs().endswith("qwen3_moe in nf4")
