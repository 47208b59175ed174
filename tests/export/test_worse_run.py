import pytest

from looptrain.cli import main
from tests.runs import summary, write_config


@pytest.mark.parametrize("held_out", [5, 0])
def test_a_worse_run_is_finished_and_exported_only_when_allowed(tiny_run, tmp_path, capsys, held_out):
    ruinous = {"train.learning_rate": 3.0, "train.max_steps": 4, "data.eval_size": held_out}
    config = write_config(tiny_run(ruinous, {"export.formats": ["merged"]}), tmp_path / "run.toml")
    command, run = ["--config", str(config)], tmp_path / "run"
    for _ in range(2):
        assert main(command) == 2
        assert "--export.allow_worse true" in capsys.readouterr().err
        assert summary(run)["status"] == "finished" and not (run / "merged").exists()
    weights = (run / "final/model.safetensors").stat().st_mtime_ns
    assert main([*command, "--export.allow_worse", "true"]) == 0
    assert (run / "merged/model.safetensors").exists()
    assert (run / "final/model.safetensors").stat().st_mtime_ns == weights
    (run / "merged/notes.txt").write_text("mine")
    assert main(command) == 0 and (run / "merged/notes.txt").exists()
