import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import looptrain
from tests.runs import curve


@pytest.mark.parametrize("damage", ["zeroed", "shifted", "zeroed without a checksum"])
def test_a_damaged_reference_is_computed_again(method_run, tmp_path, damage):
    config = method_run("dpo", run := tmp_path / "run", {"checkpoint.every": 1})
    looptrain.train(config)
    losses, stored = curve(run), load_file(run / "reference.safetensors")
    damaged = stored | {"sums": stored["sums"] * (0.5 if damage == "shifted" else 0)}
    if "checksum" in damage:  # as earlier releases wrote it
        damaged = {name: damaged[name] for name in ("keys", "sums")}
    save_file(damaged, run / "reference.safetensors")
    shutil.rmtree(run / "final")
    shutil.rmtree(run / "checkpoints/step-2")
    looptrain.train(config)
    assert curve(run) == pytest.approx(losses, rel=1e-5)
    assert np.allclose(load_file(run / "reference.safetensors")["sums"], stored["sums"])
