"""Settings of the C allocator and of oneDNN that make training on a CPU faster."""

import ctypes
import mmap
import os
import platform

import psutil


def tune_cpu(returns_memory: bool = False) -> None:
    """Apply the settings, except any that the user has made. Call it before the first matrix product.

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
