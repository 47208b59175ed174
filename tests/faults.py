"""Faults to inject into a run. As a module, it trains a list of jobs, each with its fault."""

import json
import os
import signal
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch
from weakref import WeakSet

import torch

import looptrain
from looptrain import loop
from looptrain.model import assemble
from looptrain.model.policy import Policy
from looptrain.runtime.sharding import local_shard
from looptrain.training import lifecycle
from looptrain.training.run import Run


@contextmanager
def during(step, rank, change):
    """`change(batch, result)` stands in for the result of each pass of that step on that rank."""
    accumulate, forward = loop.accumulate, Policy.forward

    def faulty(run, current, *rest):
        if (current.number, run.processes.rank) != (step, rank):
            return accumulate(run, current, *rest)
        with patch.object(Policy, "forward", lambda self, batch: change(batch, forward(self, batch))):
            return accumulate(run, current, *rest)

    with patch.object(loop, "accumulate", faulty):
        yield


def nan(step, rank=0):
    return during(step, rank, lambda _, result: result._replace(total=result.total * torch.nan))


def crash(step, rank=0):
    def fail(*_):
        raise ZeroDivisionError("injected")

    return during(step, rank, fail)


def signalled(step, rank=0, name="SIGTERM"):
    def send(_, result):
        signal.raise_signal(getattr(signal, name))
        return result

    return during(step, rank, send)


def out_of_memory(step, rank=0, above=0, in_backward=False):
    def fail(*_):
        raise torch.OutOfMemoryError("injected")

    def change(batch, result):
        if batch.inputs["input_ids"].numel() > above:
            result.total.register_hook(fail) if in_backward else fail()
        return result

    return during(step, rank, change)


@contextmanager
def out_of_memory_unheard(step, rank):
    """As under NCCL, rank 0 gets no chance to act on another rank's end."""
    killed = patch.object(lifecycle, "_save_after_failure", lambda *_: os._exit(9))
    with out_of_memory(step, rank), killed if os.environ["RANK"] == "0" else nullcontext():
        yield


@contextmanager
def out_of_memory_in_evaluation(above):
    """No pass, and no batch of answers, may have more examples than this."""
    evaluate, forward, generate = loop.evaluate, Policy.forward, Policy.generate

    def fitting(count):
        if count > above:
            raise torch.OutOfMemoryError("injected")

    def tight_forward(self, batch):
        fitting(len(batch.examples))
        return forward(self, batch)

    def tight_generate(self, prompts, **options):
        fitting(len(prompts))
        return generate(self, prompts, **options)

    tight = patch.multiple(Policy, forward=tight_forward, generate=tight_generate)
    with patch.object(loop, "evaluate", tight(evaluate)):
        yield


@contextmanager
def refused(file):
    """Writes the message that this rank got."""
    try:
        yield
    except looptrain.InputError as error:
        Path(file).write_text(str(error))


@contextmanager
def counting_syncs(file):
    """Writes how often DDP reduced its last bucket on rank 0."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    train, syncs = loop.train, []

    def hook(group, bucket):
        syncs.append(bucket.is_last())
        return allreduce_hook(group, bucket)

    def counted(run):
        run.wrapped.register_comm_hook(None, hook)
        train(run)

    with patch.object(loop, "train", counted):
        yield
    if os.environ["RANK"] == "0":
        Path(file).write_text(str(sum(syncs)))


@contextmanager
def counting_compilations(file):
    """Writes, for each step, how often rank 0 had compiled each function by the end of it."""
    take_step, counts = loop.take_step, []

    def counted(run):
        step = take_step(run)
        counts.append(list(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values()))
        return step

    with patch.object(loop, "take_step", counted):
        yield
    if os.environ.get("RANK", "0") == "0":
        Path(file).write_text(json.dumps(counts))


@contextmanager
def counting_gathers(file):
    """Writes how often rank 0 gathered weights while it generated, and how many tokens it generated."""
    answer, generate, counts = loop.answer, Policy.generate, {"gathers": 0, "tokens": 0}

    def counted_generate(self, *arguments, **options):
        answers = generate(self, *arguments, **options)
        counts["tokens"] += max(map(len, answers))
        return answers

    def counted_answer(*arguments):
        with torch.profiler.profile() as profile:
            answers = answer(*arguments)
        counts["gathers"] += sum("_allgather_base" in event.name for event in profile.events())
        return answers

    with patch.object(loop, "answer", counted_answer), patch.object(Policy, "generate", counted_generate):
        yield
    if os.environ["RANK"] == "0":
        Path(file).write_text(json.dumps(counts))


@contextmanager
def weighing(file):
    """Writes the share of the weights that rank 0 has in its own memory, at three moments."""
    shard, release, shares = assemble.shard, Run.release_model, {}

    def weighed_shard(policy):
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [line[0].split("-") for line in lines if line[-1].endswith(".safetensors")]
        mapped = [range(int(start, 16), int(end, 16)) for start, end in spans]
        weights = list(policy.parameters())
        own = [weight for weight in weights if not any(weight.data_ptr() in span for span in mapped)]
        shares["loaded"] = sum(map(torch.numel, own)) / sum(map(torch.numel, weights))
        shard(policy)

    def weighed_release(run):
        total = sum(weight.numel() * weight.element_size() for weight in run.policy.parameters())
        held = WeakSet(local_shard(weight.detach()).untyped_storage() for weight in run.policy.parameters())
        shares["training"] = sum(storage.nbytes() for storage in held) / total
        release(run)
        shares["released"] = sum(storage.nbytes() for storage in held) / total

    with patch.object(assemble, "shard", weighed_shard), patch.object(Run, "release_model", weighed_release):
        yield
    if os.environ["RANK"] == "0":
        Path(file).write_text(json.dumps(shares))


if __name__ == "__main__":
    for tables, *fault in json.loads(Path(sys.argv[1]).read_text()):
        with globals()[fault[0]](*fault[1:]) if fault else nullcontext():
            looptrain.train(looptrain.build_config(tables))
    torch.distributed.destroy_process_group()
