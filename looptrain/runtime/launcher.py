"""What `accelerate launch` or `torchrun` has set up, and which of its settings looptrain overrides."""

import os
from contextlib import suppress

import psutil
import torch

from looptrain.errors import InputError
from looptrain.terminal import warn

_LAUNCHER_SETTINGS = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "Accelerate's FSDP plugin",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
}


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def launcher() -> psutil.Process | None:
    """The process of `accelerate launch` or `torchrun` that started this one, if any."""
    by_launcher = "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ
    return psutil.Process().parent() if by_launcher else None


def use_all_cores() -> None:
    """Divide the cores among this machine's ranks, unless the user set a number. Launchers default to 1."""
    with suppress(psutil.Error):
        parent = launcher()
        if parent is None or "OMP_NUM_THREADS" in parent.environ() or _sets_threads(parent):
            return
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def _sets_threads(parent: psutil.Process) -> bool:
    return any(word.replace("-", "_").startswith("__num_cpu_threads") for word in parent.cmdline())


def check_launcher_settings() -> None:
    """Refuse launcher settings that would take over the training, and warn of those that are ignored."""
    for variable, name in _LAUNCHER_SETTINGS.items():
        if is_switched_on(variable):
            raise InputError(
                f"The launcher's config asks for {name}, which looptrain does not use. Turn it off with "
                '`accelerate config`, and set train.sharding = "fsdp" to shard.'
            )
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        warn("the launcher's mixed precision is not used: train.precision decides.")
    if os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") not in ("1", "auto"):
        warn("the launcher's gradient accumulation is not used: train.global_batch_size decides the update.")


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")
