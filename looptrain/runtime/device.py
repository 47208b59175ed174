"""What the machine has, and the device, precision and attention that follow from it."""

import ctypes
import gc
import importlib.util
import mmap
import os
import platform
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import psutil
import torch

from looptrain.errors import InputError, cause_of
from looptrain.runtime.gpu_driver import gpu_fault

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Value = TypeVar("Value")


@dataclass(frozen=True)
class Choice(Generic[Value]):
    value: Value
    reason: str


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
    """An extension that was built for another PyTorch fails only when it is loaded."""
    try:
        importlib.import_module(package)
    except Exception as error:
        return cause_of(error)
    return None


def choose(
    hardware: Hardware, device: str = "auto", precision: str = "auto", attention: str = "auto"
) -> Placement:
    """A pure function. A value that was asked for is kept or refused, never replaced."""
    chosen_device = _choose_device(hardware, device)
    chosen_precision = _choose_precision(hardware, chosen_device.value, precision)
    return Placement(
        chosen_device,
        chosen_precision,
        _choose_attention(hardware, chosen_device.value, chosen_precision.value, attention),
    )


def asked(value: Value) -> Choice[Value]:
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
    return asked(wanted)


def _choose_precision(hardware: Hardware, device: str, wanted: str) -> Choice[str]:
    old_gpu = device == "cuda" and not _is_ampere(hardware)
    if wanted == "bf16" and old_gpu:
        raise InputError(
            'train.precision = "bf16" needs compute capability 8 or more. Set it to "auto" or "fp16".'
        )
    if wanted != "auto":
        return asked(wanted)
    if old_gpu:
        return Choice("fp16", "this GPU has no native bf16; the loss is scaled")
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
        return asked(wanted)
    return (
        Choice("sdpa", f"flash attention {obstacle}")
        if obstacle
        else Choice("flash_attention_2", "installed")
    )


def _is_ampere(hardware: Hardware) -> bool:
    return (hardware.cuda_capability or (0, 0)) >= (8, 0)


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    process = psutil.Process()
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    limits = [psutil.virtual_memory().available // neighbours]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (cap := container.read_text(encoding="ascii").strip()).isdigit():
        limits.append(int(cap) // neighbours - process.memory_info().rss)
    if hasattr(psutil, "RLIMIT_AS") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(address_space - process.memory_info().vms)
    return max(0, min(limits))


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a type for it. The CPU's, oneDNN, cuBLAS and MPS say it in words."""
    words = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "bad_alloc",
        "Invalid buffer size",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "could not create a primitive$",  # followed by "descriptor", it means that oneDNN has no such kernel
    )
    in_words = isinstance(error, RuntimeError) and bool(re.search("|".join(words), str(error), re.MULTILINE))
    return in_words or isinstance(error, MemoryError | torch.OutOfMemoryError)


def reclaim_memory(device: torch.device) -> None:
    """Tensors in reference cycles must go first, or the device's cache would not have them to give back."""
    gc.collect()
    release_cache(device)


def release_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def memory_in_use(device: torch.device) -> tuple[int, int]:
    """Bytes now, and at the peak. MPS keeps no peak, so what its driver holds stands in."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
    usage = psutil.Process().memory_info()
    if sys.platform == "win32":
        return usage.rss, usage.peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return usage.rss, max(usage.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)


def release_cache_if_short(device: torch.device) -> None:
    """MPS keeps a buffer for each shape that it has seen, and swaps rather than give them back."""
    if (
        device.type == "mps"
        and torch.mps.driver_allocated_memory() > 0.8 * torch.mps.recommended_max_memory()
    ):
        release_cache(device)


def tune_cpu(sharded: bool = False) -> None:
    """Call this before the first matrix product. The user's own settings are kept."""
    # Passes differ in length, so oneDNN's kernels for old shapes would only hold hundreds of megabytes.
    for variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(variable, "128")
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    trim_threshold, mapping_threshold, most_mappings = -1, -3, -4
    if sharded:  # gathered layers come and go, and the holes that they left would undo the saving
        ctypes.CDLL(None).mallopt(mapping_threshold, 2**20)
    else:  # glibc gives large blocks back at once, and each pass would then fault all their pages in again
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
        _grow_heap_in_huge_pages()


def _grow_heap_in_huge_pages() -> None:
    """Mark the heap's next 2 GB for huge pages, which fault 512 times less often. None of it is touched."""
    if psutil.Process().rlimit(psutil.RLIMIT_AS)[0] > 0:  # untouched memory would count against that limit
        return
    libc, size = ctypes.CDLL(None), 2**31 - 2**26
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(ctypes.c_size_t(size)):
        start = address // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def now(device: torch.device) -> float:
    """The time once the device has finished all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
