"""What the machine has, and the device, precision and attention that follow from it."""

import importlib.util
import os
import re
import subprocess
import time
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from looptrain.errors import InputError, cause_of

# uv knows where PyTorch's own builds are, and `auto` picks the one that suits the driver.
_INSTALL = "pip install uv && uv pip install --reinstall-package torch torch --torch-backend {}"
_LAST_BUILD_FOR_OLD_GPUS = "cu126"


DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Value = TypeVar("Value")


@dataclass(frozen=True)
class Choice(Generic[Value]):
    """What a setting was resolved to, and why. A run records its choices in summary.json."""

    value: Value
    reason: str


AUTOMATIC_FP16 = Choice("fp16", "this GPU has no native bf16; the loss is scaled")
FP32_AFTER_OVERFLOW = Choice("fp32", "fp16 overflowed")


@dataclass(frozen=True)
class Hardware:
    cuda_capability: tuple[int, int] | None = None  # the lowest among the GPUs
    mps: bool = False
    cpu_bf16: bool = False
    flash_attention: bool = False  # the flash-attn package is installed, and loads
    mps_bf16: bool = False
    gpu_fault: str | None = None  # why a GPU that is there cannot be used
    flash_attention_fault: str | None = None  # why the package does not load, where it is installed


@dataclass(frozen=True)
class Placement:
    """Where and how the model computes."""

    device: Choice[str]
    precision: Choice[str]
    attention: Choice[str]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision.value]


def detect() -> Hardware:
    fault, mps = gpu_fault(), torch.backends.mps.is_available()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() and not fault else 0)
    features = torch.cpu.get_capabilities()
    has_flash_attn = bool(gpus) and importlib.util.find_spec("flash_attn") is not None
    flash_attn_fault = _import_fault("flash_attn") if has_flash_attn else None
    return Hardware(
        cuda_capability=min((torch.cuda.get_device_capability(index) for index in gpus), default=None),
        mps=mps,
        cpu_bf16=torch.backends.mkldnn.is_available()
        and any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")),
        flash_attention=has_flash_attn and not flash_attn_fault,
        mps_bf16=mps and torch.backends.mps.is_macos_or_newer(14, 0),
        gpu_fault=fault,
        flash_attention_fault=flash_attn_fault,
    )


def _import_fault(package: str) -> str | None:
    """Why the package does not import, as when it was built for another PyTorch. None if it does."""
    try:
        importlib.import_module(package)
    except Exception as error:
        return cause_of(error)
    return None


def choose(
    hardware: Hardware, device: str = "auto", precision: str = "auto", attention: str = "auto"
) -> Placement:
    """Resolve each `auto` for this hardware. A value that was set is kept or refused, never replaced."""
    chosen_device = _choose_device(hardware, device)
    chosen_precision = _choose_precision(hardware, chosen_device.value, precision)
    chosen_attention = _choose_attention(hardware, chosen_device.value, chosen_precision.value, attention)
    return Placement(chosen_device, chosen_precision, chosen_attention)


def configured(value: Value) -> Choice[Value]:
    """A value that the user set."""
    return Choice(value, "set in the config")


def _choose_device(hardware: Hardware, wanted: str) -> Choice[str]:
    present = {"cuda": hardware.cuda_capability is not None, "mps": hardware.mps, "cpu": True}
    if wanted == "auto":
        best = next(name for name, there in present.items() if there)
        return Choice(best, hardware.gpu_fault or "no GPU was found" if best == "cpu" else "a GPU was found")
    if wanted == "cuda" and hardware.gpu_fault:
        raise InputError(f'train.device = "cuda", and {hardware.gpu_fault}')
    if not present[wanted]:
        raise InputError(f'train.device = "{wanted}", but PyTorch finds no such device. Set it to "auto".')
    return configured(wanted)


def _choose_precision(hardware: Hardware, device: str, wanted: str) -> Choice[str]:
    old_gpu = device == "cuda" and not _is_ampere(hardware)
    if wanted == "bf16" and old_gpu:
        raise InputError(
            'train.precision = "bf16" needs compute capability 8 or more. Set it to "auto" or "fp16".'
        )
    if wanted != "auto":
        return configured(wanted)
    if old_gpu:
        return AUTOMATIC_FP16
    if {"cuda": True, "mps": hardware.mps_bf16, "cpu": hardware.cpu_bf16}[device]:
        return Choice("bf16", "native on this device")
    return Choice("fp32", "this device has no native bf16")


def _choose_attention(hardware: Hardware, device: str, precision: str, wanted: str) -> Choice[str]:
    needs = None
    if device != "cuda" or not _is_ampere(hardware):
        needs = "a GPU of compute capability 8 or more"
    elif precision == "fp32":
        needs = "bf16 or fp16"
    elif hardware.flash_attention_fault:
        needs = f"flash-attn built for this PyTorch ({hardware.flash_attention_fault})"
    elif not hardware.flash_attention:
        needs = "the flash-attn package"
    if wanted == "flash_attention_2" and needs:
        raise InputError(f'model.attention = "flash_attention_2" needs {needs}. Set it to "auto".')
    if wanted != "auto":
        return configured(wanted)
    if needs:
        return Choice("sdpa", f"flash attention needs {needs}")
    return Choice("flash_attention_2", "installed")


def _is_ampere(hardware: Hardware) -> bool:
    return (hardware.cuda_capability or (0, 0)) >= (8, 0)


def now(device: torch.device) -> float:
    """The time, after waiting for the device to finish its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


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


def _missing_kernels(build: str) -> str | None:
    """Report a GPU for which this PyTorch build has neither compiled kernels nor older PTX code."""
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
