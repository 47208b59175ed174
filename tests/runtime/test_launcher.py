"""Signals, kills, memory caps and several nodes, through real launchers."""

import os
import platform
import signal
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import looptrain
from benchmarks.soak import soak
from looptrain.runtime.processes import Processes
from looptrain.runtime.stopping import StopRequests
from tests import faults, forks
from tests.launch.jobs import wait_until
from tests.runs import LORA, curve, free_port, launcher, summary, write_config
from tests.tiny import write_jsonl

# Left to itself, so long a run would first wait for the compiler.
ENDLESS = LORA | {"train.max_steps": 10**6, "eval.every": 10**6, "train.compile": False}


def wait_for_steps(folder, count, *processes):
    deadline = time.monotonic() + 200
    while len(curve(folder)) < count:
        assert all(process.poll() is None for process in processes) and time.monotonic() < deadline
        time.sleep(0.05)
    return [child for process in processes for child in psutil.Process(process.pid).children(recursive=True)]


def assert_gone(family):
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("processes", "send", "reason"),
    [
        (1, lambda pid: os.kill(pid, signal.SIGTERM), "SIGTERM"),
        (1, lambda pid: os.kill(pid, signal.SIGKILL), None),
        (2, lambda pid: os.killpg(pid, signal.SIGINT), "Ctrl-C"),
    ],
    ids=["SIGTERM", "launcher killed", "Ctrl-C on two"],
)
def test_a_signal_to_the_launcher_ends_in_a_checkpoint(tiny_run, tmp_path, processes, send, reason):
    config, log = write_config(tiny_run(ENDLESS), tmp_path / "x.toml"), tmp_path / "log"
    with forks.start([*launcher(processes), "-m", "looptrain", "--config", config], log) as process:
        family = wait_for_steps(tmp_path / "run", 2, process)
        send(process.pid)
        process.wait(60)
        assert_gone(family)
    state = summary(tmp_path / "run")
    assert state["status"] == "stopped" and (tmp_path / f"run/checkpoints/step-{state['step']}").is_dir()
    if reason:  # a killed launcher takes its child's stderr along
        assert log.read_text().count(f"Stopped by {reason} at step {state['step']}") == 1
        assert log.read_text().count("exit code 75 as a failure") == 1


def test_sigusr1_gives_exit_code_75(tiny_run, tmp_path):
    config = write_config(tiny_run(ENDLESS), tmp_path / "x.toml")
    with forks.start(["looptrain", "train", "--config", config], tmp_path / "log") as process:
        wait_for_steps(tmp_path / "run", 2, process)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 75


def test_a_second_ctrl_c_exits_at_once(monkeypatch, tiny_run, tmp_path):
    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    with StopRequests(Processes(tiny_run().train), tmp_path / "STOP", None, 0).handling_signals():
        for _ in range(2):  # one press, and the launcher's echo of it
            signal.raise_signal(signal.SIGINT)
        assert exits == []
        time.sleep(0.6)
        signal.raise_signal(signal.SIGINT)
    assert exits == [130]


def test_a_second_interrupt_spares_a_notebooks_kernel(tiny_run, monkeypatch):
    def interrupted_save(_):
        time.sleep(0.6)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "_exit", lambda _: pytest.fail("the process was ended"))
    with monkeypatch.context() as patch, faults.signalled(2, name="SIGINT"), pytest.raises(KeyboardInterrupt):
        patch.setattr("looptrain.training.run.Run.save", interrupted_save)
        looptrain.train(tiny_run())
    assert looptrain.train(tiny_run()).status == "finished"


SLOW_TO_SAVE = """
import sys, time
from pathlib import Path
from looptrain import cli
from looptrain.training.run import Run
Run.save = lambda run: (Path(run.config.train.output_dir, "saving").touch(), time.sleep(100))
sys.exit(cli.main())
"""


def test_a_second_ctrl_c_ends_several_processes_in_the_middle_of_a_save(tiny_run, tmp_path):
    config, log = write_config(tiny_run(ENDLESS), tmp_path / "x.toml"), tmp_path / "log"
    (tmp_path / "slow.py").write_text(SLOW_TO_SAVE)
    with forks.start([*launcher(2), tmp_path / "slow.py", "--config", config], log) as process:
        family = wait_for_steps(tmp_path / "run", 2, process)
        os.killpg(process.pid, signal.SIGINT)
        wait_until((tmp_path / "run/saving").exists, process)
        time.sleep(1)
        os.killpg(process.pid, signal.SIGINT)
        process.wait(20)  # the launcher itself would kill them after 30 s
        assert_gone(family)


def test_two_nodes_train_together_and_a_dead_rank_ends_the_job(tiny_run, tmp_path):
    steady = ENDLESS | {"train.schedule": "constant", "train.warmup": 0}
    config = write_config(tiny_run(steady), tmp_path / "x.toml")
    common = ["accelerate", "launch", "--multi_gpu", "--num_machines", 2, "--num_processes", 2]
    common += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]

    def node(rank):
        return forks.start(
            [*common, "--machine_rank", rank, "-m", "looptrain", "--config", config], tmp_path / f"log{rank}"
        )

    with node(0) as first, node(1) as second:
        family = wait_for_steps(tmp_path / "run", 3, first, second)
        forks.kill(second)
        assert first.wait(60) != 0
        assert_gone(family)
    state = summary(tmp_path / "run")
    assert (state["status"], state["choices"]["processes"]["value"]) == ("failed", 2)
    assert (tmp_path / f"run/checkpoints/step-{state['step']}").is_dir()
    alone = looptrain.train(tiny_run(steady, {"train.max_steps": 3}, name="alone"))
    assert curve(tmp_path / "run")[:3] == pytest.approx(curve(alone.output_dir), rel=1e-4)


def test_copies_that_did_not_join_are_an_error(tiny_run, monkeypatch):
    accelerator = SimpleNamespace(process_index=0, num_processes=1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("looptrain.runtime.processes.Accelerator", lambda **_: accelerator)
    with pytest.raises(looptrain.InputError, match="2 processes were launched, but 1 joined"):
        looptrain.train(tiny_run())


def test_a_deepspeed_launch_is_refused(tiny_run, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(looptrain.InputError, match='DeepSpeed.*train.sharding = "fsdp"'):
        looptrain.train(tiny_run())


CAPPED = """
import ctypes, os, resource, sys, psutil, looptrain, looptrain.loop
# With a fixed threshold, freed tensors go back to the system and cannot serve under the cap.
ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD
os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that looptrain leaves it alone
train = looptrain.loop.train
def capped(run):
    looptrain.loop.take_step(run)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * 2**20, -1))
    train(run)
looptrain.loop.train = capped
looptrain.train(looptrain.load_config(sys.argv[1]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
@pytest.mark.slow
def test_a_real_memory_cap_splits_the_pass_and_keeps_the_update(tiny_run, tiny_model, tmp_path):
    rows = [{"input_ids": [3 + row] + [3 + (row * n) % 250 for n in range(255)]} for row in range(16)]
    wide = {
        "model.name": str(tiny_model(intermediate_size=4096)),
        "data.path": str(write_jsonl(tmp_path / "rows.jsonl", rows)),
    }
    wide |= {"data.eval_size": 0, "train.global_batch_size": 8, "train.micro_batch_tokens": 2048}
    command = [sys.executable, "-c", CAPPED, write_config(tiny_run(wide), tmp_path / "x.toml")]
    assert "out of memory: the step is repeated" in forks.run(command, check=True).stderr
    free = looptrain.train(tiny_run(wide, name="free"))
    assert curve(tmp_path / "run", "train/grad_norm") == pytest.approx(
        curve(free.output_dir, "train/grad_norm"), rel=1e-4
    )


@pytest.mark.parametrize(("processes", "kills"), [(1, 1), (2, 1)])
@pytest.mark.slow
def test_a_short_soak(tmp_path, processes, kills):
    soak(tmp_path, processes, kills, seed=0)
    assert summary(tmp_path / "killed")["status"] == "finished"


@pytest.mark.parametrize(("environment", "threads"), [({}, 6), ({"OMP_NUM_THREADS": "1"}, None)])
def test_a_cpu_run_uses_all_cores_unless_the_user_set_a_number(tiny_run, monkeypatch, environment, threads):
    parent = SimpleNamespace(environ=lambda: environment, cmdline=lambda: ["accelerate", "launch"])
    chosen = [None]
    monkeypatch.setattr("looptrain.runtime.launcher.launcher", lambda: parent)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr("torch.set_num_threads", chosen.append)
    Processes(tiny_run().train)
    assert chosen[-1] == threads
