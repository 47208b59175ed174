"""Runs a program as if this machine had one NVIDIA GPU.

    python -m tests.simulated_gpu [--card h100|t4] [--memory GB] [--report FILE] -m looptrain doctor
    pytest --simulate t4 tests/gpu

Every tensor stays on the CPU. Those that the program puts on "cuda" say that they are there, so its CUDA
branches run and give real numbers. In Python, call `install()` before importing Transformers. It cannot be
undone. `cpu_kernels()` lends the CPU only CUDA's own operators, and can.

It raises as CUDA would: tensors of two devices in one call, `.numpy()` on the device, a generator of the
wrong device, a call outside a kernel's contract, a wait while a graph is captured, and lack of memory. It
also raises where CUDA would silently give wrong numbers, and puts NaN where a kernel writes nothing. A copy
between the host and the device on a side stream arrives only when that stream is waited for.

It counts kernel launches, waits for the device (each with its source line), and device memory. A CUDA graph
records its operators with their addresses, and replays them without the Python around them.

Under `torchrun`, each rank gets a card, and gloo stands in for NCCL. FSDP runs that way, but DDP does not.

It does not show: speed, Triton (tracing.py has Dynamo alone), NCCL, other races between streams, graphs of
one pool that overwrite each other's results, CUDA's rounding, the allocator's fragmentation, or bitsandbytes'
CUDA kernels, for which the CPU's stand in.
"""

from tests.simulated_gpu.installation import install, suspended
from tests.simulated_gpu.kernels import cpu_kernels
from tests.simulated_gpu.state import CARDS, counts

__all__ = ["CARDS", "counts", "cpu_kernels", "install", "suspended"]
