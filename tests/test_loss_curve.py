"""A real model's run against a stored curve, which the first release gave in fp32."""

import json

import pytest

import looptrain
from tests.runs import ROOT, curve
from tests.tiny import SMOL


@pytest.mark.slow
def test_smollm2_follows_the_stored_curve(tmp_path):
    stored = json.loads((ROOT / "tests/fixtures/loss_curve.json").read_text())
    paths = {
        "model.name": SMOL,
        "data.path": str(ROOT / "configs/demo.csv"),
        "train.output_dir": str(tmp_path),
    }
    result = looptrain.train(looptrain.build_config({}, stored["settings"] | paths))
    assert result.summary["fallbacks"] == {}
    for key, expected in stored["curves"].items():
        assert curve(tmp_path, key) == pytest.approx(expected, rel=2e-3), key
