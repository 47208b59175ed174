"""The batch script under stand-ins for sbatch, srun and scontrol. No real Slurm takes part."""

import os
import re
import signal
import subprocess
import sys

import pytest

from looptrain.runs.stored import StoredRun
from tests.launch.jobs import LAUNCH, home_with_a_default_config, running, trained_steps, wait_until
from tests.runs import free_port
from tests.tiny import sums, write_jsonl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")

STAND_INS = {
    # As the real one does, it runs a copy of the script, from another folder.
    "sbatch": """cp "$2" bin/spooled; export SLURM_JOB_NUM_NODES=${1#--nodes=}; shift 2
        export SLURM_JOB_ID=77 SLURM_JOB_NODELIST='node[1-2]' SLURM_GPUS_ON_NODE=1
        exec bash bin/spooled "$@" """,
    "srun": """while [[ $1 == --* ]]; do shift; done; code=0
        for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do SLURM_NODEID=$node "$@" & tasks+=($!); done
        for task in "${tasks[@]}"; do wait "$task" || code=$?; done; exit "$code" """,
    "scontrol": r"""[[ $1 == show ]] && printf '127.0.0.1\nlocalhost\n' || echo "$*" >> scontrol.log""",
}
SCRIPT = LAUNCH / "slurm.sbatch"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """A function that adds a program to the simulated cluster."""

    def install(name, body):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    (tmp_path / "bin").mkdir()
    for name, body in STAND_INS.items():
        install(name, body)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setenv("HF_HOME", str(home_with_a_default_config(tmp_path / "home")))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my job.toml").write_text(
        '[model]\nname = "none"\n[data]\npath = "rows.jsonl"\n[train]\ndevice = "cpu"\nmax_steps = 100000\n'
        "compile = false\n[eval]\nsamples = 0\n[log]\ntrackers = []\n"
    )
    return install


def warn_of_time_limit(job):
    name = re.search(r"^#SBATCH --signal=B:(\w+)@", SCRIPT.read_text(), re.MULTILINE)[1]
    job.send_signal(signal.Signals[f"SIG{name}"])


@pytest.mark.slow
def test_two_nodes_save_and_requeue_before_the_time_limit(tmp_path, cluster, tiny_model):
    """Unlike those of tests/forks.py, these launchers and ranks are new interpreters."""
    write_jsonl(tmp_path / "rows.jsonl", sums(40))
    run = StoredRun(tmp_path / "runs/my job")
    with running(["sbatch", "--nodes=2", SCRIPT, "my job.toml", "--model.name", tiny_model()]) as job:
        wait_until(lambda: trained_steps(run.path), job)
        warn_of_time_limit(job)
        assert job.wait(timeout=120) == 0
    assert (tmp_path / "scontrol.log").read_text() == "requeue 77\n"
    summary = run.summary.as_dict()
    assert summary["status"] == "stopped" and not run.stop_file.exists()
    assert (run.path / f"checkpoints/step-{summary['step']}").is_dir()
    assert trained_steps(run.path) == list(range(1, summary["step"] + 1))


@pytest.mark.parametrize(
    ("status", "code", "warned"), [("finished", 0, True), ("failed", 1, True), ("stopped", 1, False)]
)
def test_nothing_else_is_requeued(tmp_path, cluster, status, code, warned):
    (tmp_path / "out").mkdir()
    StoredRun(tmp_path / "out").summary_file.record_status(status, None)
    cluster("accelerate", f'echo "$*" > words; until [[ -e out/STOP ]]; do sleep 0.02; done; exit {code}')
    with running(["sbatch", "--nodes=1", SCRIPT, "my job.toml", "--train.output_dir=out"]) as job:
        wait_until((tmp_path / "words").exists, job)
        if warned:
            warn_of_time_limit(job)
        else:
            (tmp_path / "out/STOP").touch()
        assert job.wait(timeout=60) == code
    assert not (tmp_path / "scontrol.log").exists()
    assert "--multi_gpu" not in (tmp_path / "words").read_text()


def test_a_run_that_stops_only_at_the_limit_is_requeued(tmp_path, cluster):
    cluster(
        "accelerate",
        """touch begun; until [[ -e ended ]]; do sleep 0.02; done
        echo '{"status": "stopped"}' > out/summary.json; exit 1""",
    )
    with running(["sbatch", "--nodes=1", SCRIPT, "my job.toml", "--train.output_dir=out"]) as job:
        wait_until((tmp_path / "begun").exists, job)
        warn_of_time_limit(job)
        wait_until((tmp_path / "out/STOP").exists, job)
        job.terminate()
        (tmp_path / "ended").touch()
        assert job.wait(timeout=60) == 0
    assert (tmp_path / "scontrol.log").read_text() == "requeue 77\n"


def test_the_job_asks_for_its_memory():
    assert re.search(r"^#SBATCH --mem=\d+G$", SCRIPT.read_text().partition("\nset ")[0], re.MULTILINE)


def test_a_bad_setting_ends_the_job_with_its_message(cluster):
    job = subprocess.run(
        ["sbatch", "--nodes=1", SCRIPT, "my job.toml", "--train.epoch=2"], capture_output=True
    )
    assert job.returncode == 2 and b"train.epochs" in job.stderr
