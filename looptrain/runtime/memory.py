"""Measuring and freeing a device's memory, and recognising the error for a lack of it."""

import gc
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import torch

Result = TypeVar("Result")


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate."""
    if device.type == "cuda":
        (free, total), allocated = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - allocated
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    process = psutil.Process()
    limits = [
        psutil.virtual_memory().available // _ranks_on_this_machine(),
        host_bytes() - process.memory_info().rss,
    ]
    if hasattr(psutil, "RLIMIT_AS") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(address_space - process.memory_info().vms)
    return max(0, min(limits))


def host_bytes() -> int:
    """This process's share of the machine's memory, or of its container's, whether that is in use or not."""
    total, container = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (cap := container.read_text(encoding="ascii").strip()).isdigit():
        total = min(total, int(cap))
    return total // _ranks_on_this_machine()


def _ranks_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is an out-of-memory error. Only CUDA has a type for it; others have only a message."""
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


def unless_out_of_memory(work: Callable[[], Result]) -> Result | None:
    """The result of `work`, or None if memory runs out. Returning frees the tensors that it had made."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def reclaim_memory(device: torch.device) -> None:
    """Free unreachable tensors, and then give the device's cached memory back."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def memory_in_use(device: torch.device) -> tuple[int, int]:
    """The bytes in use now, and at the peak. MPS records no peak, so its driver's total is given."""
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
    """Empty MPS's cache when memory is nearly full. It keeps a buffer for each shape, and would swap."""
    if device.type == "mps" and memory_in_use(device)[1] > 0.8 * torch.mps.recommended_max_memory():
        torch.mps.empty_cache()
