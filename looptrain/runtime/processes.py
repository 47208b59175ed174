"""The processes of a job: joining them, and the collectives between their ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import GradientAccumulationPlugin, gather_object

from looptrain.config.fields import seconds
from looptrain.config.schema import TrainConfig
from looptrain.errors import InputError, LooptrainError, NotFiniteError
from looptrain.runtime.device import AUTOMATIC_FP16, FP32_AFTER_OVERFLOW, Choice, Placement, choose, detect
from looptrain.runtime.launcher import (
    check_launcher_settings,
    is_switched_on,
    launched_processes,
    use_all_cores,
)
from looptrain.runtime.memory import reclaim_memory, unless_out_of_memory
from looptrain.runtime.torch_settings import training_settings, tune_cpu
from looptrain.terminal import say, warn

Value = TypeVar("Value")
Item = TypeVar("Item")


@contextmanager
def distributed_job(settings: TrainConfig, attention: str = "auto") -> Iterator["Processes"]:
    """Join the launched processes and set PyTorch up. Afterwards the caller's own settings are restored."""
    # Accelerate keeps one state for the whole process, and would refuse settings that differ from it.
    with ExitStack() as on_exit:
        for state in (each._shared_state for each in (PartialState, AcceleratorState, GradientState)):
            on_exit.callback(state.update, dict(state))
            on_exit.callback(state.clear)
            state.clear()
        on_exit.callback(torch.set_num_threads, torch.get_num_threads())
        processes = Processes(settings, attention)
        on_exit.enter_context(training_settings(processes.device))
        on_exit.callback(processes.accelerator.free_memory)
        yield processes


@contextmanager
def inference_job() -> Iterator["Processes"]:
    """`distributed_job` for inference. If the GPU cannot be used, it falls back to the CPU."""
    with distributed_job(TrainConfig(device="cpu" if detect().gpu_fault else "auto")) as processes:
        if processes.device.type == "cpu":
            tune_cpu()
        yield processes


class Processes:
    """This rank's view of the job. Every rank must call the methods that communicate, in the same order."""

    def __init__(self, settings: TrainConfig, attention: str = "auto") -> None:
        check_launcher_settings()
        self.placement = _choose_placement(settings, attention)
        kind, launched = self.placement.device.value, launched_processes()
        on_cpu = kind == "cpu"
        self.ddp_options = DistributedDataParallelKwargs(
            broadcast_buffers=False, gradient_as_bucket_view=True
        )
        timeout = timedelta(seconds=seconds(settings.peer_timeout))
        self.accelerator = Accelerator(
            cpu=on_cpu,
            # Accelerate's scaler would drop a step that overflows, and the loop repeats it
            mixed_precision="no",
            device_placement=False,
            dynamo_backend="no",
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            kwargs_handlers=[
                self.ddp_options,
                InitProcessGroupKwargs("gloo" if on_cpu and launched > 1 else None, timeout=timeout),
            ],
        )
        if on_cpu:
            use_all_cores()
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        # Where these two settings are `auto`, they are decided once the model and the rows are known.
        self.is_sharded = settings.sharding == "fsdp" and self.world_size > 1
        self.offloads_weights = settings.offload_weights is True
        self.device = (
            torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        )
        if self.world_size != launched:
            raise InputError(
                f"{launched} processes were launched, but {self.world_size} joined, so each would train "
                "alone. Launch one process, or use `accelerate launch --multi_gpu` or `torchrun`."
            )

    def all_gather(self, value: Value) -> list[Value]:
        """Every rank's value, in the order of the ranks."""
        return list(gather_object([value])) if self.world_size > 1 else [value]

    def any_rank(self, flag: bool) -> bool:
        """Whether the flag is true on any rank."""
        if self.world_size == 1:
            return flag
        return bool(self.accelerator.reduce(torch.tensor(int(flag), device=self.device), "sum"))

    def barrier(self) -> None:
        self.any_rank(False)

    def on_every_rank(self, action: Callable[[], Value]) -> list[Value]:
        """Call `action` on every rank, and return all results. A LooptrainError on one is raised on all."""
        outcome: Any
        try:
            outcome = action()
        except LooptrainError as error:
            outcome = error
        outcomes = self.all_gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, LooptrainError):
                outcome.on_every_rank = True
                raise outcome
        return outcomes

    def on_main(self, action: Callable[[], Value]) -> Value:
        """Call `action` on rank 0. Every rank gets its result, or its LooptrainError."""
        return cast(Value, self.on_every_rank(lambda: action() if self.is_main else None)[0])

    def with_fp32_fallback(self, work: Callable[[], Value]) -> Value:
        """Call `work`, and again in fp32 if it overflows in an fp16 that `auto` chose.

        `work` loads its models by `placement`, and raises NotFiniteError on every rank or on none.
        """
        try:
            return work()
        except NotFiniteError:
            if self.placement.precision != AUTOMATIC_FP16:
                raise
        self.accelerator.free_memory()
        reclaim_memory(self.device)  # after the `except` block, whose traceback held the models
        say("The model overflows in fp16, so it is loaded again in fp32, which is slower.")
        self.avoid_fp16()
        return work()

    def avoid_fp16(self) -> None:
        """From now on, use fp32 if `auto` chose fp16."""
        if self.placement.precision == AUTOMATIC_FP16:
            self.placement = replace(self.placement, precision=FP32_AFTER_OVERFLOW)


def destroy_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _choose_placement(settings: TrainConfig, attention: str) -> Placement:
    """Choose the device, precision and attention, and refuse a choice that this launch cannot use."""
    hardware, launched_for_cpu = detect(), is_switched_on("ACCELERATE_USE_CPU")
    if settings.device == "auto" and launched_for_cpu:
        on_cpu = choose(hardware, "cpu", settings.precision, attention)
        return replace(on_cpu, device=Choice("cpu", "the launcher asks for it"))
    placement = choose(hardware, settings.device, settings.precision, attention)
    if settings.device == "auto" and hardware.gpu_fault:
        if torch.version.cuda:
            raise InputError(f'Nothing was trained: {hardware.gpu_fault}\nOr set train.device = "cpu".')
        warn(f"training on the CPU: {hardware.gpu_fault}")  # a build without CUDA may be what the user wants
    if placement.device.value != "cpu" and launched_for_cpu:
        raise InputError(
            f'train.device = "{settings.device}", but the launcher asks for the CPU. Change one of them.'
        )
    if placement.device.value == "mps" and settings.optimizer.endswith("8bit"):
        raise InputError(
            f'train.optimizer = "{settings.optimizer}" has no kernel for MPS. Use "adamw", or "adafactor" '
            "for less memory."
        )
    if placement.device.value == "mps" and launched_processes() > 1:
        raise InputError('Processes cannot share an MPS device. Launch one, or set train.device = "cpu".')
    return placement


def retry_smaller(
    work: Callable[[Sequence[Item]], list[Value]], items: Sequence[Item], processes: Processes, remedy: str
) -> list[Value]:
    """Return `work(items)`. While memory runs out, halve the items and join the results."""
    if (results := unless_out_of_memory(lambda: work(items))) is not None:
        return results
    # Under FSDP all ranks run each forward pass together, so one cannot repeat it alone.
    if len(items) < 2 or processes.is_sharded:
        raise LooptrainError(f"Evaluating or generating ran out of memory on {processes.device}. {remedy}")
    reclaim_memory(processes.device)
    warn(f"out of memory: a batch of {len(items)} rows to evaluate or answer is repeated in halves.")
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [result for half in halves for result in retry_smaller(work, half, processes, remedy)]
