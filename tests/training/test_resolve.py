"""`learning_rate = "auto"`, which resolving a config turns into a number."""

import json

import pytest

import looptrain
from looptrain.storage.files import sha256
from looptrain.training.resolve import resolve, rule_of_thumb
from tests import faults
from tests.runs import LORA, curve

AUTO = {"train.learning_rate": "auto"}


@pytest.mark.parametrize(
    ("changes", "rate"), [({}, 3e-5), (LORA, 3e-4), (LORA | {"method.name": "dpo"}, 3e-5)], ids=str
)
def test_the_rule_at_a_width_of_4096(tiny_run, changes, rate):
    assert rule_of_thumb(tiny_run(changes), 4096) == rate


def test_auto_is_stored_as_a_number_and_does_not_take_over_a_run_that_had_one(tiny_run):
    result = looptrain.train(tiny_run(LORA, AUTO, {"train.max_steps": 1}, name="auto"))
    assert (
        curve(result.output_dir, "train/lr")
        == [3e-3]
        == [result.summary["choices"]["learning_rate"]["value"]]
    )
    assert "learning_rate = 0.003" in (result.output_dir / "config.toml").read_text()
    with faults.signalled(2):
        looptrain.train(tiny_run(LORA))
    with pytest.raises(looptrain.InputError, match="train.learning_rate was 0.001 and is 0.003"):
        looptrain.train(tiny_run(LORA, AUTO))


def test_a_rate_that_a_releases_trials_chose_is_kept_through_two_resumes(tiny_run, tmp_path):
    with faults.signalled(2):
        looptrain.train(tiny_run(LORA))
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("step-*")
    state, manifest = (
        json.loads((checkpoint / name).read_text()) for name in ("state.json", "manifest.json")
    )
    del state["learning"]["has_auto_rate"]
    state["learning"]["rate_search"] = {"value": 1e-3, "reason": "3 trials", "trials": []}
    (checkpoint / "state.json").write_text(json.dumps(state))
    manifest["files"]["state.json"] = sha256(checkpoint / "state.json")
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    with faults.signalled(4):
        assert looptrain.train(tiny_run(LORA, AUTO)).summary["step"] == 3
    assert resolve(tiny_run(LORA, AUTO)).config.learning_rate == 1e-3
