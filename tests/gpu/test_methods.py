"""Each method in the card's own precision, against the same run in fp32 on the CPU."""

import math

import pytest

import looptrain
from tests.gpu.card import grid
from tests.runs import curve

# test_graphs.py runs GRPO on the simulated card.
# IPO and SimPO differ from these in a few scalar operations. Their recipes run on the card too.
CASES = ["dpo", "orpo", "kto", "distill", "grpo with kl"]


@pytest.mark.parametrize("case", grid(CASES, h100=["orpo", "kto", "distill"], t4=["dpo"]))
def test_a_first_step(method_run, card, tmp_path, case):
    one = {"train.max_steps": 1, "train.compile": False}
    on_device = {"train.device": "cuda", "train.precision": card.precision}
    result = looptrain.train(method_run(case, tmp_path / "run", one, on_device, adapter=True))
    assert result.summary["fallbacks"] == {} and result.summary["skipped_steps"] == 0
    [norm] = curve(tmp_path / "run", "train/grad_norm")
    if case.startswith("grpo"):  # rounding may change a sample, so the two runs need not agree
        assert curve(tmp_path / "run", "train/sampler_gap")[0] < 0.05 and 0 < norm < math.inf
        return
    with card.on_the_host():
        looptrain.train(method_run(case, tmp_path / "exact", one, adapter=True))
    assert curve(tmp_path / "run") == pytest.approx(curve(tmp_path / "exact"), rel=0.01)
    assert [norm] == pytest.approx(curve(tmp_path / "exact", "train/grad_norm"), rel=0.05)
