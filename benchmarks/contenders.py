"""A contender's process: it trains on the jobs that `race.Contender` sends, and answers with its figures.

Orders and answers are lines of JSON. Everything that the libraries print goes to standard error.
"""

import gc
import importlib
import json
import os
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

import looptrain
from benchmarks.jobs import Job
from benchmarks.settings import Setting

try:
    from looptrain.runtime.memory import is_out_of_memory, memory_in_use
except ImportError:  # --commit names one that has them in their earlier place
    from looptrain.model.device import is_out_of_memory, memory_in_use

PROFILE_ROWS = 15


class Clock:
    """Times a job's warm steps, and notes their memory and whether they still had to compile."""

    def __init__(self, job, wait_for_turn):
        self.device, self.untimed = torch.device(job.config["train.device"]), len(job.warm_up)
        self.wait_for_turn, self.seconds = wait_for_turn, []
        self.compilations = self.peak_bytes = 0

    def now(self):
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def begin(self):
        self.wait_for_turn()
        if self.device.type == "cuda" and len(self.seconds) == self.untimed:
            torch.cuda.reset_peak_memory_stats()
        self.graphs, self.began = counters["stats"]["unique_graphs"], self.now()

    def end(self):
        self.seconds.append(self.now() - self.began)
        if len(self.seconds) > self.untimed:
            self.compilations += counters["stats"]["unique_graphs"] - self.graphs
            self.peak_bytes = memory_in_use(self.device)[1]

    def figures(self):
        return {
            "seconds": self.seconds[self.untimed :],
            "peak_bytes": self.peak_bytes,
            "compilations": self.compilations,
        }


def busiest(profiler, on_gpu):
    """The kernels, or on a CPU the operators, that took longest: name, calls and seconds. Then the rest."""
    events = profiler.key_averages()
    if on_gpu:  # an operator or a named range would count its kernels' time a second time
        rows = [
            (each.key, each.count, each.self_device_time_total / 1e6)
            for each in events
            if each.device_type == torch.autograd.DeviceType.CUDA and not each.is_user_annotation
        ]
    else:
        rows = [(each.key, each.count, each.self_cpu_time_total / 1e6) for each in events]
    rows.sort(key=lambda row: -row[2])
    rest = rows[PROFILE_ROWS:]
    return [*rows[:PROFILE_ROWS], ("all others", sum(row[1] for row in rest), sum(row[2] for row in rest))]


def train_looptrain(job, changes, clock, profile):
    """A whole run. The profiler slows what it watches, so it gets one more step, after the timed ones."""
    from looptrain import loop

    take_step, last, profiled = loop.take_step, len(job.warm_up) + len(job.timed), {}

    def timed_step(run):
        if len(clock.seconds) == last:
            with torch.profiler.profile() as profiler:
                step = take_step(run)
                clock.now()
            profiled["profile"] = busiest(profiler, clock.device.type == "cuda")
            return step
        clock.begin()
        step = take_step(run)
        clock.end()
        if len(clock.seconds) == last:
            clock.wait_for_turn()  # or the evaluation would run during another's last step
        return step

    # A race is too short to repay timing the micro-batch sizes, which a real run would do. With `compile`
    # left at "auto" that would compile too, so such a race stays a short run.
    as_long_run = (
        patch("looptrain.training.tuning.timing._LIKELY_GAIN", 1e9)
        if "train.compile" in changes
        else nullcontext()
    )
    with (
        tempfile.TemporaryDirectory(dir=job.folder) as folder,
        patch.object(loop, "take_step", timed_step),
        as_long_run,
    ):
        settings = job.config | changes | {"train.output_dir": folder, "train.max_steps": last + profile}
        result = looptrain.train(looptrain.build_config({}, settings))
    steps = [line for line in result.metrics if "train/tokens" in line][len(job.warm_up) : last]
    losses = {line["step"]: line["eval/loss"] for line in result.metrics if "eval/loss" in line}
    return profiled | {
        "tokens": [line["train/tokens"] for line in steps],
        "computed": sum(line["train/computed_tokens"] for line in steps),
        "first_loss": losses[0],
        "loss": losses[last],
        "choices": {name: choice["value"] for name, choice in result.summary["choices"].items()},
    }


def carry_out(order, library, tell):
    def wait_for_turn():
        if order["in_turns"]:
            tell(waiting=True)
            if not sys.stdin.readline():
                os._exit(1)  # the race is gone, and nobody would read the figures

    job = Job(**order["job"])
    clock = Clock(job, wait_for_turn)
    # Graphs are still traced this way, but no kernels are built, which takes minutes on a CPU.
    with torch.compiler.set_stance(force_backend="aot_eager") if order["trace_only"] else nullcontext():
        if library == "looptrain":
            figures = train_looptrain(job, order["setting"], clock, order["profile"])
        else:
            from benchmarks.peers import train_peer

            figures = train_peer(job, library, Setting.named(order["setting"]), clock)
    return figures | clock.figures()


def release(library):
    """Give the GPU's memory back, and return the bytes that are still held."""
    if library == "looptrain":
        torch.compiler.reset()  # a user's run starts with no graphs, and their number is limited
    else:
        from benchmarks.peers import frozen_base

        frozen_base.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def say(answers, **answer):
    print(json.dumps(answer), file=answers, flush=True)


def serve(library, device):
    tell = partial(say, os.fdopen(os.dup(1), "w", encoding="utf-8"))
    os.dup2(2, 1)
    if library != "looptrain" and device == "cpu":
        from looptrain.runtime.torch_settings import tune_cpu  # the commit of --commit may not have it here

        tune_cpu()
    # Imported now, while the other processes import too. Unsloth insists on coming before Transformers.
    own = {"trl": ["trl.trainer.sft_trainer"], "unsloth": ["unsloth"]}.get(library, [])
    for module in [*own, "looptrain.api" if library == "looptrain" else "benchmarks.peers"]:
        importlib.import_module(module)
    tell(ready=True)
    while line := sys.stdin.readline():
        order = json.loads(line)
        if "job" not in order:
            tell(held_bytes=release(library))
            continue
        try:
            answer = carry_out(order, library, tell)
        except Exception as error:
            traceback.print_exc()
            reason = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
            answer = {"error": "out of memory" if is_out_of_memory(error) else reason}
        gc.collect()
        torch.cuda.empty_cache()
        tell(**answer)


if __name__ == "__main__":
    serve(*sys.argv[1:])
