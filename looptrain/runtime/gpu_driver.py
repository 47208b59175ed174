"""Detecting an NVIDIA GPU that this build of PyTorch cannot use, and saying what to install."""

import os
import re
import subprocess

import torch

from looptrain.errors import cause_of

# uv knows where PyTorch's own builds are, and `auto` picks the one that suits the driver.
_INSTALL = "pip install uv && uv pip install --reinstall-package torch torch --torch-backend {}"
_LAST_BUILD_FOR_OLD_GPUS = "cu126"


def listed_gpus() -> list[str]:
    """Each GPU's name and driver from nvidia-smi, which also lists those that PyTorch cannot use."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(
            command, capture_output=True, encoding="utf-8", timeout=20, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.replace(", ", " with driver ") for line in listing.splitlines() if line]


def gpu_fault() -> str | None:
    """Why a GPU cannot be used, with the remedy. None where it can, or where there is none."""
    build = f"PyTorch {torch.__version__}"
    if torch.cuda.is_available():
        return _missing_kernels(build)
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    gpus = listed_gpus() or ["a GPU"] * torch.cuda.device_count()  # this works even if CUDA cannot start
    if not gpus:
        return None
    cause = "it is a build without CUDA"
    if torch.version.cuda:
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause = f"it is built for CUDA {torch.version.cuda}, which did not start ({cause_of(error)})"
    install = _INSTALL.format("auto")
    return (
        f"this machine has {gpus[0]}, but {build} cannot use it: {cause}. Install a build that can: {install}"
    )


def _missing_kernels(build: str) -> str | None:
    """Name a GPU for which the build has neither its generation's kernels nor older, translatable code."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, (int(major), int(minor))) for kind, major, minor in targets]
    for index in range(torch.cuda.device_count() if built else 0):
        own = torch.cuda.get_device_capability(index)
        if not any(made <= own and (kind == "compute" or made[0] == own[0]) for kind, made in built):
            too_old = own < min(made for _, made in built)
            return (
                f"{build} has no kernels for {torch.cuda.get_device_name(index)}, of compute capability "
                f"{own[0]}.{own[1]}. Install a build that has: "
                f"{_INSTALL.format(_LAST_BUILD_FOR_OLD_GPUS if too_old else 'auto')}"
            )
    return None
