"""Faults to inject into a run, and things to count in it. As a module, it trains a list of jobs.

They all go in through one seam: the run's method is replaced by one that calls a test's hooks.
"""

import gc
import json
import os
import signal
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch
from weakref import WeakSet

import torch

import looptrain
from benchmarks.memory import bytes_held
from looptrain.methods.build import load_method
from looptrain.model import assemble
from looptrain.rollouts.sampler import Sampler
from looptrain.runs.checkpoints.save import CheckpointWriter
from looptrain.runtime.sharding import local_shard


def hooked(on_step=None, on_loss=None, on_held_out=None):
    """Make the run's method call hooks.

    `on_step(number, policy)` runs before each step, `on_loss(number, batch, loss)` may replace the loss of
    each micro-batch, and `on_held_out(batch)` runs before each batch of an evaluation.
    """

    def with_hooks(config):
        (config, method), numbers = load_method(config), [0]
        prepare, own_loss = method.prepare, method.loss

        def hooked_prepare(step, policy):
            numbers[0] = step.number
            if on_step and step.number:
                on_step(step.number, policy)
            return prepare(step, policy)

        def hooked_loss(policy, batch):
            if on_held_out and not numbers[0]:
                on_held_out(batch)
            loss = own_loss(policy, batch)
            return (on_loss and numbers[0] and on_loss(numbers[0], batch, loss)) or loss

        def begin(policy, own_begin=method.begin):
            method.prepare, method.loss = hooked_prepare, hooked_loss  # only now, after the memory trials
            own_begin(policy)

        method.begin = begin
        return config, method

    return patch("looptrain.training.resolve.load_method", with_hooks)


def rank():
    return int(os.environ.get("RANK", "0"))


def during(step, on_rank, change):
    """`change(batch, loss)` sees each micro-batch of that step on that rank, and may return another loss."""
    return hooked(on_loss=lambda number, *given: (number, rank()) == (step, on_rank) and change(*given))


def nan(step, rank=0):
    """The loss is reported as it was, and its gradient is NaN."""
    return during(step, rank, lambda _, loss: replace(loss, total=loss.total * torch.nan))


def crash(step, rank=0):
    def fail(*_):
        raise ZeroDivisionError("injected")

    return during(step, rank, fail)


def signalled(step, rank=0, name="SIGTERM"):
    return during(step, rank, lambda *_: signal.raise_signal(getattr(signal, name)))


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError("injected")


def out_of_memory(step, rank=0, above=0, in_backward=False):
    def fail_if_large(batch, loss):
        if batch.size > above:
            loss.total.register_hook(_run_out_of_memory) if in_backward else _run_out_of_memory()

    return during(step, rank, fail_if_large)


@contextmanager
def out_of_memory_unheard(step, on_rank):
    """As under NCCL, rank 0 is killed before it can save anything after another rank's failure."""
    wait = CheckpointWriter.wait_until_durable
    killed = patch.object(
        CheckpointWriter, "wait_until_durable", lambda self: os._exit(9) if sys.exception() else wait(self)
    )
    with out_of_memory(step, on_rank), killed if rank() == 0 else nullcontext():
        yield


@contextmanager
def around_decoding(wrap):
    """`wrap(decode, requests)` stands in for each queue that the sampler answers."""
    own = Sampler._answer

    def answer(*arguments):
        return wrap(lambda: own(*arguments), arguments[-1])

    with patch.object(Sampler, "_answer", answer):
        yield


@contextmanager
def out_of_memory_in_evaluation(above):
    """No held-out batch, and no batch of prompts, may have more examples than this."""

    def fail_if_large(examples):
        if len(examples) > above:
            _run_out_of_memory()

    with (
        hooked(on_held_out=lambda batch: fail_if_large(batch.examples)),
        around_decoding(lambda decode, prompts: fail_if_large(prompts) or decode()),
    ):
        yield


def moving_inputs_as_on_cuda():
    """FSDP copies a forward pass's arguments to the device, but skips that code on a CPU."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    as_accelerator = patch.object(torch._C, "_get_privateuse1_backend_name", lambda: "cpu")
    return patch.object(FSDPState, "_root_pre_forward", as_accelerator(FSDPState._root_pre_forward))


@contextmanager
def refused(file):
    """Writes the message that this rank got."""
    try:
        yield
    except looptrain.InputError as error:
        Path(file).write_text(str(error))


def _write_on_rank_0(file, value):
    if rank() == 0:
        Path(file).write_text(json.dumps(value))


@contextmanager
def counting_syncs(file):
    """Writes how often DDP reduced its last bucket."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    syncs = []

    def hook(group, bucket):
        syncs.append(bucket.is_last())
        return allreduce_hook(group, bucket)

    with hooked(on_step=lambda number, policy: number == 1 and policy.ddp.register_comm_hook(None, hook)):
        yield
    _write_on_rank_0(file, sum(syncs))


@contextmanager
def counting_compilations(file):
    """Writes, for each step, how often each function had been compiled by the end of it."""
    counts = []

    def count(*_):
        counts.append(list(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values()))

    with hooked(on_step=count):
        yield
    count()
    _write_on_rank_0(file, counts[1:])


@contextmanager
def counting_gathers(file):
    """Writes the collectives between a sampler's first token and its last, and how many it generated."""
    counts = {"collectives": 0, "tokens": 0}

    def counted(decode, _):
        with torch.profiler.profile() as profile:
            answers = decode()
        counts["collectives"] += sum(event.name.startswith("c10d::") for event in profile.events())
        counts["tokens"] += max(len(each.tokens) for each in answers)
        return answers

    with around_decoding(counted):
        yield
    _write_on_rank_0(file, counts)


@contextmanager
def weighing(file):
    """Writes the share of the weights in rank 0's own memory: once loaded, in training, and at an export."""
    shard, shares, held, total = assemble.shard, {}, WeakSet(), [0]

    def weigh_loaded(policy, *rest):
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [line[0].split("-") for line in lines if line[-1].endswith(".safetensors")]
        mapped = [range(int(start, 16), int(end, 16)) for start, end in spans]
        weights = list(policy.parameters())
        own = [weight for weight in weights if not any(weight.data_ptr() in span for span in mapped)]
        shares["loaded"] = sum(map(torch.numel, own)) / sum(map(torch.numel, weights))
        shard(policy, *rest)

    def weigh(moment):
        shares[moment] = sum(storage.nbytes() for storage in held) / total[0]

    def weigh_training(_, policy):
        total[0] = sum(weight.numel() * weight.element_size() for weight in policy.parameters())
        if policy.shards:  # the stand-ins of the layers' frozen weights take no memory
            held.update(each.own.untyped_storage() for each in policy.shards._shards.values())
            tables = policy.model.get_input_embeddings(), policy.model.get_output_embeddings()
            shares["tables"] = sum(each.nbytes for each in {layer.weight for layer in tables}) / total[0]
        held.update(local_shard(weight.detach()).untyped_storage() for weight in policy.parameters())
        weigh("training")

    with (
        patch.object(assemble, "shard", weigh_loaded),
        hooked(on_step=weigh_training),
        patch("looptrain.api.export_run", lambda *_, **__: weigh("exporting")),
    ):
        yield
    _write_on_rank_0(file, shares)


@contextmanager
def weighing_codes(file):
    """Writes the shares of the 4-bit weights that rank 0 quantizes, and that it holds between two steps."""
    from bitsandbytes import functional

    quantize, quantized, shares = functional.quantize_4bit, [], {}

    def counted(values, **options):
        quantized.append(values.numel())
        return quantize(values, **options)

    def weigh(number, policy):
        states = [each.quant_state for each in policy.modules() if hasattr(each, "quant_state")]
        shares["quantized"] = sum(quantized) / sum(state.shape.numel() for state in states)
        shares["held"] = bytes_held(torch.uint8) / sum(s.shape.numel() / 2 + s.absmax.numel() for s in states)

    with patch.object(functional, "quantize_4bit", counted), hooked(on_step=weigh):
        yield
    _write_on_rank_0(file, shares)


def without_room_to_gather():
    return patch("looptrain.runtime.sharding.free_bytes", lambda _: 0)


def with_memory(count):
    """The estimate before loading sees this many free bytes."""
    return patch("looptrain.training.tuning.machine.free_bytes", lambda _: count)


if __name__ == "__main__":
    for tables, *fault in json.loads(Path(sys.argv[1]).read_text()):
        gc.collect()
        gc.freeze()  # or each collection goes through all that earlier jobs imported
        with globals()[fault[0]](*fault[1:]) if fault else nullcontext():
            looptrain.train(looptrain.build_config(tables))
    torch.distributed.destroy_process_group()
