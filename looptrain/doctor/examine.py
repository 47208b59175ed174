"""The list of checks with their remedies, and the checks of the installation, device and processes."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from packaging.requirements import Requirement

from looptrain.config.schema import Config, TrainConfig
from looptrain.doctor.check import Check, Failed, Skipped, require, require_several, run_check
from looptrain.doctor.own_run import OwnRun
from looptrain.doctor.paths import FastPathChecks
from looptrain.doctor.tiny import TinyRuns
from looptrain.errors import InputError
from looptrain.runtime.device import Hardware, detect, listed_gpus
from looptrain.runtime.memory import free_bytes
from looptrain.runtime.processes import Processes, distributed_job

_Entry = tuple[str, Callable[[], str], str]  # a check's name, its function and the remedy if it fails
_REPORT = "Upgrade torch and transformers, and report this output if that does not help."
_SLOWER = f"Training checks this too, and would take a slower path. {_REPORT}"
_BITSANDBYTES = "Run `pip install --upgrade bitsandbytes`, and `python -m bitsandbytes` for its diagnosis."
_SHOWN = "looptrain torch transformers accelerate peft huggingface-hub bitsandbytes triton datasets wandb"


def examine(config: Config | None) -> Iterator[Check]:
    """Run the checks, yielding each outcome. Every rank makes every check, and any rank's failure counts."""
    hardware = detect()
    yield run_check("versions", _versions, "Install looptrain again.")
    yield run_check("driver", partial(_driver, hardware), "Check that `nvidia-smi` works.")
    remedy = "Install the flash-attn build for this PyTorch, or uninstall it. Until then SDPA is used."
    yield run_check("flash-attn package", partial(_flash_attn_package, hardware), remedy)

    # If the GPU cannot be used, the other checks still run on the CPU.
    device = "cpu" if hardware.gpu_fault else config.train.device if config else "auto"
    with ExitStack() as stack:
        temporary = TemporaryDirectory(prefix="looptrain-doctor-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(temporary))
        found: list[Processes] = []

        def join() -> str:
            found.append(stack.enter_context(distributed_job(TrainConfig(device=device))))
            return _device(found[0])

        joining = run_check("device", join, _REPORT)
        yield joining
        if joining.status == "failed":
            return
        (processes,) = found
        paths = FastPathChecks(folder / "own", hardware, processes.device, processes.placement.dtype)
        # A temporary cache, so that the tiny runs leave nothing in the user's.
        with patch.dict(os.environ, LOOPTRAIN_CACHE=str(folder / "cache")):
            runs = TinyRuns(processes.on_main(lambda: folder), processes)
            for entry in _machine_checks(paths, runs, processes):
                yield _worst(processes.all_gather(run_check(*entry)))
        if config:
            run = OwnRun(config, folder)
            for entry in (
                ("this run: start", run.starts, _REPORT),
                ("this run: packing", run.packing, _REPORT),
                ("this run: fast paths", run.fast_paths, _SLOWER),
                ("this run: compilation", run.compilation, f"Set train.compile = false. {_REPORT}"),
            ):
                yield _worst(processes.all_gather(run_check(*entry)))


def _machine_checks(paths: FastPathChecks, runs: TinyRuns, processes: Processes) -> list[_Entry]:
    other_precision = f"Set another train.precision. {_REPORT}"
    no_checkpointing = f"Set train.gradient_checkpointing = false. {_REPORT}"
    return [
        *((name, partial(paths.precision, name), other_precision) for name in ("fp32", "bf16", "fp16")),
        ("tree attention", paths.tree_attention, _SLOWER),
        ("flash attention", paths.flash_attention, _SLOWER),
        ("efficient attention", paths.efficient_attention, _SLOWER),
        ("hybrid model", paths.hybrid, _SLOWER),
        ("flash-linear-attention", paths.flash_linear_attention, _SLOWER),
        ("experts", paths.experts, _SLOWER),
        ("chunked loss", paths.chunked_loss, _SLOWER),
        ("fused layers", paths.fused_layers, _SLOWER),
        ("sampler", paths.sampler, _SLOWER),
        ("CUDA graphs", paths.graphs, _SLOWER),
        ("gradient checkpointing", paths.checkpointing, no_checkpointing),
        ("offloading", runs.offload, f"Set train.offload and train.offload_weights to false. {_REPORT}"),
        ("4-bit", partial(paths.quantized, "nf4"), _BITSANDBYTES),
        ("8-bit", partial(paths.quantized, "int8"), _BITSANDBYTES),
        ("8-bit optimizer", paths.optimizer_8bit, _BITSANDBYTES),
        ("compilation", paths.compilation, f"Set train.compile = false. {_REPORT}"),
        ("save and resume", runs.resume, f"Check that the temporary folder has free space. {_REPORT}"),
        ("out of memory", runs.out_of_memory, f"Set a low train.micro_batch_tokens. {_REPORT}"),
        ("collectives", partial(_collectives, processes), "On GPUs, run it again with NCCL_DEBUG=INFO."),
        ("FSDP", runs.fsdp, f'Set train.sharding = "none". {_REPORT}'),
    ]


def _worst(by_rank: list[Check]) -> Check:
    for rank, check in enumerate(by_rank):
        if check.status == "failed":
            return replace(check, detail=f"on rank {rank}: {check.detail}") if len(by_rank) > 1 else check
    return by_rank[0]


def _versions() -> str:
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


def _driver(hardware: Hardware) -> str:
    if hardware.gpu_fault:
        raise InputError(hardware.gpu_fault)
    if hardware.cuda_capability is None:
        raise Skipped("no CUDA GPU was found")
    gpus = listed_gpus() or [torch.cuda.get_device_name()]
    major, minor = hardware.cuda_capability
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    return f"{len(gpus)} x {', '.join(dict.fromkeys(gpus))}; compute capability {major}.{minor}; {build}"


def _flash_attn_package(hardware: Hardware) -> str:
    require(hardware.flash_attention_fault)
    if not hardware.flash_attention:
        raise Skipped("it is not installed, or there is no CUDA GPU; looptrain does not need it")
    return f"{_version('flash-attn')} loads"


def _device(processes: Processes) -> str:
    placement, name = processes.placement, torch.cpu.get_capabilities().get("cpu_name")
    torch.ones(1, device=processes.device).add_(1).item()
    if processes.device.type == "cuda":
        name = torch.cuda.get_device_name(processes.device)
    return (
        f"{placement.device.value} ({name}), {free_bytes(processes.device) / 1e9:.1f} GB free, "
        f"{torch.get_num_threads()} CPU threads; trains in {placement.precision.value}"
    )


def _collectives(processes: Processes) -> str:
    require_several(processes.world_size)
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
