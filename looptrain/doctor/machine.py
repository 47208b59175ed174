"""Checks of what is installed, and of the devices and processes that there are."""

import platform
from contextlib import suppress
from importlib import metadata

import torch
from packaging.requirements import Requirement

from looptrain.doctor.check import Failed, Skipped, require
from looptrain.errors import InputError
from looptrain.runtime.device import Hardware, listed_gpus
from looptrain.runtime.memory import free_bytes
from looptrain.runtime.processes import Processes

_SHOWN = "looptrain torch transformers accelerate peft huggingface-hub bitsandbytes triton datasets wandb"


def versions() -> str:
    found = ", ".join(f"{name} {version}" for name in _SHOWN.split() if (version := _version(name)))
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    requirements: list[Requirement] = []
    with suppress(metadata.PackageNotFoundError):  # as in a checkout that was never installed
        requirements = [Requirement(line) for line in metadata.requires("looptrain") or []]
    too_old = [
        f'"{each.name}{each.specifier}"'
        for each in requirements
        if "extra" not in str(each.marker)
        and (version := _version(each.name))
        and not each.specifier.contains(version, prereleases=True)
    ]
    if too_old:
        raise InputError(f"{system}; {found}. Some are too old: pip install {' '.join(too_old)}")
    return f"{system}; {found}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def driver(hardware: Hardware) -> str:
    if hardware.gpu_fault:
        raise InputError(hardware.gpu_fault)
    if hardware.cuda_capability is None:
        raise Skipped("no CUDA GPU was found")
    gpus = listed_gpus() or [torch.cuda.get_device_name()]
    major, minor = hardware.cuda_capability
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    return f"{len(gpus)} x {', '.join(dict.fromkeys(gpus))}; compute capability {major}.{minor}; {build}"


def flash_attn_package(hardware: Hardware) -> str:
    require(hardware.flash_attention_fault)
    if not hardware.flash_attention:
        raise Skipped("it is not installed beside a CUDA GPU; the tree does not need it")
    return f"{_version('flash-attn')} loads"


def device(processes: Processes) -> str:
    placement, on_gpu = processes.placement, processes.device.type == "cuda"
    torch.ones(1, device=processes.device).add_(1).item()
    name = (
        torch.cuda.get_device_name(processes.device)
        if on_gpu
        else torch.cpu.get_capabilities().get("cpu_name")
    )
    return (
        f"{placement.device.value} ({name}), {free_bytes(processes.device) / 1e9:.1f} GB free, "
        f"{torch.get_num_threads()} CPU threads; trains in {placement.precision.value}"
    )


def require_several(processes: Processes) -> None:
    if processes.world_size == 1:
        raise Skipped("it needs several processes: run doctor under `accelerate launch`, as you would train")


def collectives(processes: Processes) -> str:
    require_several(processes)
    count = processes.world_size
    own = torch.full((2**20,), processes.rank + 1.0, device=processes.device)
    sums = processes.accelerator.reduce(own, "sum")
    gathered = processes.accelerator.gather(own[:1]).tolist()
    ranks = processes.all_gather(processes.rank)
    if not bool((sums == count * (count + 1) / 2).all()):
        raise Failed("an all-reduce gave a wrong sum")
    if gathered != [rank + 1 for rank in range(count)] or ranks != list(range(count)):
        raise Failed("an all-gather gave wrong values")
    return f"all-reduce and all-gather over {torch.distributed.get_backend()}, on {count} processes"
