import os

import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from looptrain.runs.stored import StoredRun
from tests import forks
from tests.launch.jobs import LAUNCH
from tests.tiny import sums, write_jsonl

ROOT = LAUNCH.parent


def test_a_trial_trains_its_values_in_its_own_folder(tmp_path, tiny_model):
    sweep = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())
    values = {key: space.get("min") or space["values"][0] for key, space in sweep["parameters"].items()}
    [*command, placeholder] = sweep["command"]
    assert placeholder == "${args}"
    command = [word.replace("=configs/", f"={ROOT}/configs/") for word in command]
    command += create_sweep_command_args({"args": {key: {"value": values[key]} for key in values}})["args"]
    command += [f"--model.name={tiny_model()}", f"--data.path={write_jsonl(tmp_path / 'a.jsonl', sums(40))}"]
    command += ["--train.max_steps=2", "--data.eval_size=4", "--eval.samples=0"]
    agent = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1"}
    forks.run(command, cwd=tmp_path, env=os.environ | agent, check=True)

    trial = StoredRun(tmp_path / "runs/sweep/trial1")
    config = trial.config
    assert {"train.learning_rate": config.learning_rate, "lora.rank": config.lora.rank} == values
    assert sweep["metric"]["name"] in trial.summary.last_eval
    assert len(list(trial.path.glob("wandb/offline-run-*-trial1"))) == 1
