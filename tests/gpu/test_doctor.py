"""`looptrain doctor` on the card, and the faults that its checks of a GPU must find."""

import json
import subprocess

import pytest
import torch

from looptrain.compat import PEFT_FOR_EXPERTS, lack
from looptrain.doctor.check import Failed
from looptrain.doctor.paths import FastPathChecks
from looptrain.kernels.attention.varlen import VarlenPlan
from looptrain.runtime.device import detect
from tests.runs import ROOT

OPTIONAL = {"flash-attn package", "flash-linear-attention"}


@pytest.mark.slow
def test_doctor_passes(card):
    command = [*card.python, "-m", "looptrain", "doctor", "--json"]
    outcome = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr[-3000:]
    checks = {check["name"]: check for check in json.loads(outcome.stdout)["checks"]}
    assert checks["device"]["detail"].startswith("cuda") and card.precision in checks["device"]["detail"]
    skipped = {"collectives", "FSDP"}
    skipped |= {"compilation"} if card.simulated else set()
    skipped |= set() if card.is_ampere else {"bf16", "flash attention"}
    skipped |= {"experts"} if lack("", "peft", PEFT_FOR_EXPERTS) else set()
    assert {name for name, check in checks.items() if check["status"] != "passed"} - OPTIONAL == skipped


@pytest.fixture
def paths(card, tmp_path):
    return FastPathChecks(tmp_path, detect(), torch.device("cuda", 0), card.dtype)


def test_an_attention_kernel_that_raises(card, paths, monkeypatch):
    monkeypatch.setattr(VarlenPlan, "forward", lambda *_: 1 / 0)
    with pytest.raises(Failed, match="on llama, it raised ZeroDivisionError"):
        getattr(paths, f"{card.kernel()}_attention")()


@pytest.mark.slow
def test_a_replay_that_does_nothing(paths, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    with pytest.raises(Failed, match="on llama, its logits differed from those of the eager pass"):
        paths.graphs()
