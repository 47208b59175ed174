"""PyTorch's global settings and random state: changing them for a run, and restoring them afterwards."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_ALLOCATOR_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"


@contextmanager
def training_settings(device: torch.device) -> Iterator[None]:
    """Inside the block: no TF32, no cuDNN attention, and the device's memory allocator set up."""
    with ExitStack() as stack:
        _turn_tf32_off(stack)
        stack.enter_context(without_cudnn_attention())
        # Without a cap, MPS and Windows raise no error when full: they spill to host memory, and crawl.
        if device.type == "mps" and "PYTORCH_MPS_HIGH_WATERMARK_RATIO" not in os.environ:
            # On exit, restore PyTorch's default of 1.7. There is no way to read the current value.
            stack.callback(torch.mps.set_per_process_memory_fraction, 1.7)
            torch.mps.set_per_process_memory_fraction(1.0)
        elif device.type == "cuda" and _has_windows_driver():
            before = torch.cuda.get_per_process_memory_fraction(device)
            free, total = torch.cuda.mem_get_info(device)
            stack.callback(torch.cuda.set_per_process_memory_fraction, before, device)
            usable = 0.97 * (free + torch.cuda.memory_reserved(device))  # libraries allocate beside PyTorch
            torch.cuda.set_per_process_memory_fraction(min(before, usable / total), device)
        elif device.type == "cuda" and not torch.version.hip and not _is_allocator_configured():
            _expand_segments(device, stack)
        yield


def _is_allocator_configured() -> bool:
    set_in_python = getattr(torch._C, "_accelerator_getAllocatorSettings", str)()  # torch 2.11 cannot tell
    return bool(set_in_python) or any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES)


def _expand_segments(device: torch.device, on_exit: ExitStack) -> None:
    """Let CUDA's allocator grow its segments, since micro-batches of ever new sizes fragment fixed ones.

    PyTorch reads its variables once, perhaps long before. This call holds from the next allocation on.
    """
    configure = torch._C._accelerator_setAllocatorSettings
    on_exit.callback(configure, "")  # last, or the next run would take our setting for the user's
    on_exit.callback(configure, "expandable_segments:False")
    configure("expandable_segments:True")
    try:
        torch.empty(2**21, dtype=torch.uint8, device=device)
    except Exception:  # the driver of a virtual GPU may lack the calls that this needs
        configure("expandable_segments:False")


def _has_windows_driver() -> bool:
    return platform.system() == "Windows" or "microsoft" in platform.release().lower()  # WSL


def _turn_tf32_off(on_exit: ExitStack) -> None:
    for name in "cuda", "mkldnn":
        backend = getattr(torch.backends, name).matmul
        on_exit.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    overall = "highest"
    with suppress(RuntimeError):  # PyTorch refuses to answer where the backends were set one by one
        overall = torch.get_float32_matmul_precision()
    on_exit.callback(torch.set_float32_matmul_precision, overall)
    torch.set_float32_matmul_precision("highest")


def allow_tf32(model: nn.Module) -> None:
    """Turn TF32 on, except in rotary embeddings, where it would round positions above 2,048."""
    torch.set_float32_matmul_precision("high")
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.register_forward_pre_hook(lambda *_: torch.set_float32_matmul_precision("highest"))
            module.register_forward_hook(
                lambda *_: torch.set_float32_matmul_precision("high"), always_call=True
            )


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """Keep SDPA from choosing cuDNN, which would spend time on a new plan for every new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def random_state(device: torch.device) -> list[Tensor]:
    """The state of the CPU's generator, and of the device's."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


@contextmanager
def using_random_state(device: torch.device, state: list[Tensor] | None = None) -> Iterator[None]:
    """Run the block from `state`, or from the present one. Afterwards the generators are as before."""

    def restore(saved: list[Tensor]) -> None:
        torch.set_rng_state(saved[0])
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(saved[1], device)

    found = random_state(device)
    restore(state or found)
    try:
        yield
    finally:
        restore(found)


def tune_cpu(returns_memory: bool = False) -> None:
    """Tune oneDNN and malloc for a CPU, unless the user has. Call it before the first matrix product.

    With `returns_memory`, large blocks go back to the system as soon as they are freed.
    """
    # oneDNN caches a kernel for each shape. Shapes seldom repeat, and the default cache takes hundreds of MB.
    for variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(variable, "128")
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    trim_threshold, mapping_threshold, max_mappings = -1, -3, -4  # mallopt's names for its options
    if returns_memory:  # or FSDP's gathered layers, or an export's tensors, would fragment the heap
        ctypes.CDLL(None).mallopt(max_mappings, 2**16)  # the default, which training may have changed
        ctypes.CDLL(None).mallopt(mapping_threshold, 2**20)
    else:  # keep freed memory, or each micro-batch would pay for page faults again
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(max_mappings, 0)
        _grow_heap_in_huge_pages()


def _grow_heap_in_huge_pages() -> None:
    """Ask for huge pages in the heap's next 2 GB, for fewer page faults. This uses no memory yet."""
    if psutil.Process().rlimit(psutil.RLIMIT_AS)[0] > 0:  # untouched memory would count against that limit
        return
    libc, size = ctypes.CDLL(None), 2**31 - 2**26
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(ctypes.c_size_t(size)):
        start = address // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
