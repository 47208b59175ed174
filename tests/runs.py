"""Tiny runs: their settings, how to launch them on several processes, and how to read their results."""

import json
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import tomli_w
import torch
from safetensors.torch import load_file

import looptrain
from looptrain.batching.plan import Plan
from looptrain.config.load import as_tables
from looptrain.data.prepare import prepare_data
from looptrain.model.base import find_base
from looptrain.runs.history import read_lines
from looptrain.runs.migrations import FORMAT_VERSION
from looptrain.runs.signature import Signature
from looptrain.training.tuning.footprint import Footprint
from looptrain.training.tuning.machine import Machine
from looptrain.training.tuning.savings import Savings
from tests import forks

ROOT = Path(__file__).parent.parent
QUIET = {
    "train.precision": "fp32",
    "train.device": "cpu",
    "train.global_batch_size": 4,
    "train.learning_rate": 1e-3,
    "data.eval_size": 5,
    "eval.samples": 0,
    "log.trackers": [],
}
ANY_SIGNATURE = Signature(format=FORMAT_VERSION, settings={})
LORA = {"lora.rank": 4}


def settings(model, data, folder, *changes):
    overrides = QUIET | {"model.name": str(model), "data.path": str(data), "train.output_dir": str(folder)}
    for change in changes:
        overrides |= change
    return looptrain.build_config({}, overrides)


def write_config(config, path):
    path.write_text(tomli_w.dumps(as_tables(config)), encoding="utf-8")
    return path


def planned(config):
    """Each step's examples, and the held-out ones."""
    data = prepare_data(config, config.model.name, None if config.data.max_length != "auto" else 512)
    plan = Plan(data, config.train)
    steps = [plan.step(number).examples for number in range(1, plan.total_steps + 1)]
    return steps, [each for row in range(len(data.eval)) for each in data.eval.examples(row)]


def curve(folder, key="train/loss"):
    return [line[key] for line in read_lines(Path(folder) / "metrics.jsonl") if key in line]


def history(folder):
    """The metrics that two equal runs have in common."""
    lines = read_lines(Path(folder) / "metrics.jsonl")
    return [
        {key: value for key, value in line.items() if "memory" not in key and "second" not in key}
        for line in lines
    ]


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def final_weights(folder):
    (file,) = Path(folder, "final").glob("*.safetensors")
    return load_file(file)


def same_weights(first, second):
    first, second = final_weights(first), final_weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def assert_compiled_once(file):
    """The file is from `faults.counting_compilations`. At most 4 recompilations, and none after step 2."""
    counts = json.loads(Path(file).read_text())
    assert counts[0], "nothing was compiled"
    assert sum(count - 1 for count in counts[-1]) <= 4 and counts[-1] == counts[1], counts


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launcher(processes):
    if processes == 1:
        return ["accelerate", "launch", "--num_processes", "1"]
    return [
        "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes",
        str(processes),
        "--main_process_port",
        str(free_port()),
    ]


def _torchrun(jobs, file, *options):
    """Each job is a config, or a config and a fault from tests/faults.py with its arguments."""
    jobs = [job if isinstance(job, tuple) else (job,) for job in jobs]
    file.write_text(json.dumps([[as_tables(config), *fault] for config, *fault in jobs]))
    program = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    return [*program, *options, "-m", "tests.faults", file]


def launch_jobs(processes, jobs, folder):
    options = f"--master-port={free_port()}", f"--nproc-per-node={processes}"
    command = _torchrun(jobs, folder / f"jobs-{processes}.json", *options)
    return forks.run(command)


def launch_on_machines(folders, jobs):
    """A launcher in each folder, so that relative paths are not shared. Returns what each printed."""
    common = f"--master-port={free_port()}", f"--nnodes={len(folders)}"
    with ExitStack() as stack:
        launchers = []
        for rank, folder in enumerate(folders):
            command = _torchrun(jobs, folder / "jobs.json", *common, f"--node-rank={rank}")
            launchers.append(stack.enter_context(forks.start(command, folder / "log", cwd=folder)))
        for each in launchers:
            each.wait(400)
    return [(folder / "log").read_text() for folder in folders]


def estimated_weights(config):
    """The bytes that the estimate gives the weights, their gradients and the optimizer, in fp32 on a CPU."""
    return Footprint(config, find_base(config.model), Machine("cpu", torch.float32, 0, 0)).weight_bytes(
        Savings()
    )
