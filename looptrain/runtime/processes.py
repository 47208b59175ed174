"""Join the processes that were launched together, and let them agree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import GradientAccumulationPlugin, gather_object

from looptrain.config.schema import Config, seconds
from looptrain.errors import InputError, LooptrainError
from looptrain.runtime.device import Choice, Placement, choose, detect
from looptrain.runtime.launcher import (
    check_launcher_settings,
    is_switched_on,
    launched_processes,
    use_all_cores,
)
from looptrain.runtime.torch_settings import training_settings
from looptrain.terminal import warn

Value = TypeVar("Value")


@contextmanager
def distributed_job(config: Config) -> Iterator["Processes"]:
    """The job's processes, with PyTorch set up for the device. Afterwards the caller has its own settings."""
    # Accelerate keeps one state for the whole process, and would refuse settings that differ from it.
    states = [each._shared_state for each in (PartialState, AcceleratorState, GradientState)]
    callers, threads = [dict(state) for state in states], torch.get_num_threads()
    for state in states:
        state.clear()
    try:
        processes = Processes(config)
        with training_settings(processes.device):
            try:
                yield processes
            finally:
                processes.accelerator.free_memory()
    finally:
        torch.set_num_threads(threads)
        for state, saved in zip(states, callers, strict=True):
            state.clear()
            state.update(saved)


class Processes:
    def __init__(self, config: Config) -> None:
        check_launcher_settings()
        self.placement = _place(config)
        kind = self.placement.device.value
        on_cpu = kind == "cpu"
        self.ddp = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
        timeout = timedelta(seconds=seconds(config.train.peer_timeout))
        self.accelerator = Accelerator(
            cpu=on_cpu,
            mixed_precision="no",  # the objective autocasts, and the loop scales the loss
            device_placement=False,
            dynamo_backend="no",
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            kwargs_handlers=[
                self.ddp,
                InitProcessGroupKwargs(
                    "gloo" if on_cpu and launched_processes() > 1 else None, timeout=timeout
                ),
            ],
        )
        if on_cpu:
            use_all_cores()
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.device = (
            torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        )
        if self.world_size != launched_processes():
            raise InputError(
                f"{launched_processes()} processes were launched, but {self.world_size} joined, so each would train "
                "alone. Launch with a file from launch/, or with one process."
            )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Value) -> list[Value]:
        return list(gather_object([value])) if self.world_size > 1 else [value]

    def any_rank(self, flag: bool) -> bool:
        if self.world_size == 1:
            return flag
        return bool(self.accelerator.reduce(torch.tensor(int(flag), device=self.device), "sum"))

    def barrier(self) -> None:
        self.any_rank(False)

    def on_every_rank(self, action: Callable[[], Value]) -> list[Value]:
        """Every rank acts, and every rank gets all the results, or the first message."""
        outcome: Any
        try:
            outcome = action()
        except LooptrainError as error:
            outcome = error
        outcomes = self.all_gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, LooptrainError):
                raise outcome
        return outcomes

    def on_main(self, action: Callable[[], Value]) -> Value:
        """Rank 0 acts, and every rank gets its result or its message."""
        return cast(Value, self.on_every_rank(lambda: action() if self.is_main else None)[0])


def _place(config: Config) -> Placement:
    train, hardware = config.train, detect()
    if train.device == "auto" and is_switched_on("ACCELERATE_USE_CPU"):
        on_cpu = choose(hardware, "cpu", train.precision, config.model.attention)
        return Placement(Choice("cpu", "the launcher asks for it"), on_cpu.precision, on_cpu.attention)
    placement = choose(hardware, train.device, train.precision, config.model.attention)
    if train.device == "auto" and hardware.gpu_fault:
        if torch.version.cuda:
            raise InputError(f'Nothing was trained: {hardware.gpu_fault}\nOr set train.device = "cpu".')
        warn(f"training on the CPU: {hardware.gpu_fault}")  # this build may have been chosen on purpose
    if placement.device.value != "cpu" and is_switched_on("ACCELERATE_USE_CPU"):
        raise InputError(
            f'train.device = "{train.device}", but the launcher asks for the CPU. Change one of them.'
        )
    if placement.device.value == "mps" and train.optimizer.endswith("8bit"):
        raise InputError(
            f'train.optimizer = "{train.optimizer}" has no kernel for MPS. Use "adamw", or "adafactor" for '
            "less memory."
        )
    if placement.device.value == "mps" and launched_processes() > 1:
        raise InputError('Processes cannot share an MPS device. Launch one, or set train.device = "cpu".')
    return placement


def destroy_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
