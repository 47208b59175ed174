"""Two launchers that share no folder, as two machines without a common file system."""

import shutil
from types import SimpleNamespace

import pytest

import looptrain
from tests import faults
from tests.runs import LORA, curve, launch_on_machines, settings, summary
from tests.tiny import sums, write_jsonl

pytestmark = pytest.mark.slow

SHORT_PASSES = {"train.micro_batch_tokens": 150, "train.global_batch_size": 9}


@pytest.fixture(scope="module")
def job(tiny_model, sums_file, tmp_path_factory):
    root = tmp_path_factory.mktemp("machines")
    first, second = machines = root / "first", root / "second"

    def config(folder, *changes):
        return settings(tiny_model(), sums_file, folder, LORA, *changes)

    looptrain.train(config(root / "unbroken"))
    for name in "stopped", "another":
        with faults.signalled(3):
            looptrain.train(config(root / name))
    for name in "copied", "absent", "damaged", "mixed up":
        shutil.copytree(root / "stopped", first / name)
    for name, source in {"copied": "stopped", "damaged": "stopped", "mixed up": "another"}.items():
        shutil.copytree(root / source / "checkpoints", second / name / "checkpoints")
    (second / "damaged/checkpoints/step-2/shard-0.safetensors").write_bytes(b"half")
    for seed, machine in enumerate(machines):
        write_jsonl(machine / "rows.jsonl", sums(23, seed=seed))
    (second / "asked").mkdir()
    (second / "asked/STOP").touch()

    refusals = {
        "absent": {},
        "damaged": {},
        "mixed up": {},
        "sharded": {"train.sharding": "fsdp"},
        "stale": {"data.path": "rows.jsonl"},
    }
    jobs = [(config(name, changes), "refused", f"{name}.txt") for name, changes in refusals.items()]
    jobs += [config("copied"), config("asked"), (config("tight", SHORT_PASSES), "out_of_memory", 1, 1)]
    printed = launch_on_machines(machines, jobs)
    assert "it will use micro-batches of 57 tokens" in printed[1], printed
    launch_on_machines(machines, [config("tight", SHORT_PASSES)])
    return SimpleNamespace(root=root, first=first, second=second)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "manifest.json is missing. Copy rank 0's absent/checkpoints/step-2 to rank 1's machine"),
        ("damaged", "shard-0.safetensors was altered or cut short. Copy rank 0's"),
        ("mixed up", "is not the checkpoint that rank 0 has"),
        ("sharded", "FSDP needs a checkpoint folder that all machines share"),
        (
            "stale",
            "Rank 1 has different settings or data from rank 0: the data's tokens under data.path differ",
        ),
    ],
)
def test_files_that_do_not_agree_are_refused_on_both(job, name, message):
    for machine in job.first, job.second:
        assert message in (machine / f"{name}.txt").read_text()
    assert len(curve(job.first / name)) in (0, 2)


def test_a_copy_of_the_checkpoints_serves_for_a_resume(job):
    assert curve(job.first / "copied") == pytest.approx(curve(job.root / "unbroken"), rel=1e-4)


def test_a_stop_file_on_the_second_machine_stops_the_run_once(job):
    assert summary(job.first / "asked")["status"] == "stopped"
    assert not (job.second / "asked/STOP").exists()


def test_the_next_start_knows_that_the_second_machine_ran_out_of_memory(job):
    state = summary(job.first / "tight")
    assert (state["status"], state["choices"]["micro_batch_tokens"]["value"]) == ("finished", 57)
