"""Real processes over gloo. As a module, this file is one of them."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from looptrain.config.schema import CheckpointConfig
from looptrain.runs.checkpoints.save import CheckpointWriter
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runs.folder import RunFolder
from looptrain.runtime.processes import Processes, destroy_process_group
from looptrain.storage import files
from looptrain.training.lifecycle import claimed
from tests import forks
from tests.runs import ANY_SIGNATURE, free_port, settings

SHARD = "checkpoints/step-2/shard-1.safetensors"
CASES = {
    "whole": ("fsdp", lambda file: None),
    "altered": ("fsdp", lambda file: file.write_bytes(file.read_bytes()[:-1] + b"!")),
    "missing": ("fsdp", Path.unlink),
    "unsharded": ("none", lambda file: None),
}


def resume_each_case(root):
    processes, found = Processes(settings("m", "d", root, {"train.sharding": "fsdp"}).train), {}
    saver = CheckpointWriter(root / "saved/checkpoints", CheckpointConfig(), processes, ANY_SIGNATURE)
    for step in 1, 2:
        saver.begin(TrainingState("id", step=step), torch.nn.Linear(4, 4), [])
        saver.wait_until_durable()
    for name, (sharding, damage) in CASES.items():
        if processes.is_main:
            damage(shutil.copytree(root / "saved", root / name) / SHARD)
        config = settings("m", "d", root / name, {"train.sharding": sharding})
        with (
            patch.object(files, "sha256", wraps=files.sha256) as sha256,
            claimed(RunFolder(root / name), config.checkpoint, Processes(config.train)) as resumed,
        ):
            hashed = [call.args[0].stem for call in sha256.call_args_list]
            found[name] = processes.all_gather([resumed.state.step, [n for n in hashed if "shard" in n]])
    if processes.is_main:
        (root / "found.json").write_text(json.dumps(found))
    destroy_process_group()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder, each rank's step and hashed shards for each case, and what the ranks printed."""
    root = tmp_path_factory.mktemp("hashing")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", __file__, root]
    done = forks.run(command, check=True)
    return root, json.loads((root / "found.json").read_text()), done.stderr


def test_each_rank_of_a_sharded_run_hashes_its_share(job):
    _, found, _ = job
    assert found["whole"] == [[2, ["shard-0"]], [2, ["shard-1"]]]


def test_no_other_rank_vouches_for_files_that_it_may_not_share_with_rank_0(job):
    _, found, _ = job
    assert found["unsharded"] == [[2, ["shard-0", "shard-1"]], [2, []]]


@pytest.mark.parametrize(
    ("name", "fault"), [("altered", "was altered or cut short"), ("missing", "is missing")]
)
def test_damage_in_another_ranks_share_is_reported_once_and_set_aside(job, name, fault):
    root, found, printed = job
    assert [step for step, _ in found[name]] == [1, 1]
    assert printed.count(f"step-2 is damaged: shard-1.safetensors {fault}. It is set aside") == 1
    assert sorted(os.listdir(root / name / "checkpoints")) == ["damaged-step-2-1", "step-1"]


if __name__ == "__main__":
    resume_each_case(Path(sys.argv[1]))
