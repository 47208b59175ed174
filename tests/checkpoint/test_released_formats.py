"""A run folder of each released format must resume. These fixtures are never made again: add new ones."""

import json
import shutil

import pytest

import looptrain
from looptrain.runtime.summary import FORMAT_VERSION
from tests.runs import ROOT, curve


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_resumes(version, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/fixtures/format-{version}", tmp_path / "stored"))
    result = looptrain.train(looptrain.load_config("run/config.toml"))
    assert "Resuming from run/checkpoints/step-3" in capsys.readouterr().err
    for key, expected in json.loads((tmp_path / "stored/expected.json").read_text()).items():
        assert curve(result.output_dir, key) == pytest.approx(expected, rel=1e-4)
