"""The entry point on a simulated /opt/ml. No real SageMaker takes part."""

import json
import os
import runpy
import shutil
import sys

import pytest
from transformers import AutoModelForCausalLM

from looptrain.errors import InputError
from looptrain.runs.stored import StoredRun
from tests import forks
from tests.launch.jobs import LAUNCH, home_with_a_default_config, trained_steps, wait_until
from tests.runs import free_port
from tests.tiny import sums, write_jsonl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="SageMaker runs Linux containers")

ENTRY = LAUNCH / "sagemaker_entry.py"


def container(root, hyperparameters, channels=("train",), hosts=("algo-1",), host=0):
    for folder in ("input/config", "model", "output", "checkpoints", *(f"input/data/{c}" for c in channels)):
        (root / folder).mkdir(parents=True)
    resources = {"hosts": hosts, "current_host": hosts[host], "network_interface_name": "lo"}
    (root / "input/config/resourceconfig.json").write_text(json.dumps(resources))
    (root / "input/config/hyperparameters.json").write_text(json.dumps(hyperparameters))
    return root


def started(root, port=0):
    environment = os.environ | {"SAGEMAKER_BASE_DIR": str(root), "SM_NUM_GPUS": "0", "MASTER_PORT": str(port)}
    environment["HF_HOME"] = str(home_with_a_default_config(root / "home"))
    return forks.start([sys.executable, ENTRY, "train"], root / "log", env=environment)


def read_config(root, monkeypatch, host_count=1):
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(root))
    return runpy.run_path(str(ENTRY))["read_config"](host_count)


@pytest.mark.slow
def test_a_spot_job_on_two_hosts_is_interrupted_and_ends_on_one(tmp_path, tiny_model):
    settings = {"model.name": str(tiny_model()), "lora.rank": "2", "train.max_steps": "40"}
    settings |= {"train.global_batch_size": "2", "train.device": "cpu", "eval.samples": "0"}
    settings |= {"eval.every": "1000", "log.trackers": "[]", "train.precision": "fp32"}
    hosts, port = ("localhost", "127.0.0.1"), free_port()
    second, first = (container(tmp_path / name, settings, hosts=hosts, host=i) for i, name in enumerate("ab"))
    again = container(tmp_path / "again", settings)
    for root in (first, second, again):
        write_jsonl(root / "input/data/train/rows.jsonl", sums(40))
    with started(first, port) as leader, started(second, port) as follower:
        wait_until(lambda: trained_steps(first / "checkpoints/run"), leader)
        follower.terminate()
        assert leader.wait(timeout=100) and follower.wait(timeout=100)
    stopped = StoredRun(first / "checkpoints/run").summary.as_dict()
    assert stopped["status"] == "stopped" and not list((first / "model").iterdir())
    assert all("Stopped early" in (root / "output/failure").read_text() for root in (first, second))

    # Only the checkpoint folder outlives a container.
    shutil.copytree(first / "checkpoints", again / "checkpoints", dirs_exist_ok=True)
    before = (again / "checkpoints/run/metrics.jsonl").read_text()
    shutil.rmtree(first)
    again = again.rename(first)  # every container has the same paths
    with started(again) as job:
        assert job.wait(timeout=300) == 0
    assert (again / "output/data/metrics.jsonl").read_text().startswith(before)
    assert trained_steps(again / "output/data") == list(range(1, 41))
    assert (again / "output/data/report.html").exists() and not (again / "output/failure").exists()
    assert not (again / "model/adapter_config.json").exists()
    assert AutoModelForCausalLM.from_pretrained(again / "model").config.model_type == "llama"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model.name": "m", "train.epoch": "2"}, "train.epoch is not"),
        ({"model.name": "train"}, "model.name: "),
    ],
)
def test_the_failure_file_begins_with_the_reason(tmp_path, settings, reason):
    with started(container(tmp_path, settings)) as job:
        assert job.wait(timeout=120) == 2
    assert (tmp_path / "output/failure").read_text().startswith(reason)


def test_channels_and_hyperparameters_become_settings(tmp_path, monkeypatch):
    given = {"config": "config/x.toml", "train.epochs": 3, "lora.dora": True, "lora.targets": ["q_proj"]}
    given |= {"data.eval_path": "validation/a.csv", "sagemaker_program": "x", "_tuning_objective_metric": "y"}
    as_the_sdk_writes = {key: json.dumps(value) for key, value in given.items()}
    container(tmp_path, as_the_sdk_writes, channels=("training", "validation", "model", "config"))
    channels = tmp_path / "input/data"
    (channels / "config/x.toml").write_text('[model]\nname = "hub/id"\n[data]\npath = "home/rows.csv"\n')
    config = read_config(tmp_path, monkeypatch)
    assert (config.model.name, config.data.path) == (str(channels / "model"), str(channels / "training"))
    assert config.data.eval_path == "validation/a.csv"
    assert (config.train.epochs, config.lora.dora, config.lora.targets) == (3, True, ["q_proj"])
    assert config.train.output_dir == str(tmp_path / "checkpoints/run")


def test_fsdp_on_several_hosts_needs_a_shared_folder(tmp_path, monkeypatch):
    container(tmp_path, {"model.name": "m", "train.sharding": "fsdp"})
    with pytest.raises(InputError, match="train.output_dir"):
        read_config(tmp_path, monkeypatch, host_count=2)
