"""Settings of the C allocator and of oneDNN that make training on a CPU faster."""

import ctypes
import mmap
import os
import platform

import psutil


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
