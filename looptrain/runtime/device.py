"""What the machine has, and the device, precision and attention that follow from it."""

import importlib.util
import time
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from looptrain.errors import InputError, cause_of
from looptrain.runtime.gpu_driver import gpu_fault

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Value = TypeVar("Value")


@dataclass(frozen=True)
class Choice(Generic[Value]):
    """A setting's value, with the reason that is printed beside it."""

    value: Value
    reason: str


AUTOMATIC_FP16 = Choice("fp16", "this GPU has no native bf16; the loss is scaled")
FP32_AFTER_OVERFLOW = Choice("fp32", "fp16 overflowed")


@dataclass(frozen=True)
class Hardware:
    cuda_capability: tuple[int, int] | None = None  # of the oldest GPU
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
    return Placement(
        chosen_device,
        chosen_precision,
        _choose_attention(hardware, chosen_device.value, chosen_precision.value, attention),
    )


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
    obstacles = {
        "needs a GPU of compute capability 8 or more": device != "cuda" or not _is_ampere(hardware),
        "needs bf16 or fp16": precision == "fp32",
        f"needs flash-attn built for this PyTorch ({hardware.flash_attention_fault})": bool(
            hardware.flash_attention_fault
        ),
        "needs the flash-attn package": not hardware.flash_attention,
    }
    obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
    if wanted == "flash_attention_2" and obstacle:
        raise InputError(f'model.attention = "flash_attention_2" {obstacle}. Set it to "auto".')
    if wanted != "auto":
        return configured(wanted)
    return (
        Choice("sdpa", f"flash attention {obstacle}")
        if obstacle
        else Choice("flash_attention_2", "installed")
    )


def _is_ampere(hardware: Hardware) -> bool:
    return (hardware.cuda_capability or (0, 0)) >= (8, 0)


def now(device: torch.device) -> float:
    """The time once the device has finished all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
