"""What a benchmark ran on: the hardware, the libraries and the measured peak of matrix products."""

import platform
import re
import subprocess
import time
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
from torch.nn.functional import linear

from looptrain.runtime.torch_settings import tune_cpu

LIBRARIES = "torch transformers accelerate peft trl bitsandbytes triton flash-attn liger-kernel unsloth"


def cpu_name():
    """With its family and model, since a virtual machine may give only the brand."""
    with suppress(OSError, KeyError):
        text = Path("/proc/cpuinfo").read_text(encoding="utf-8")
        fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    if platform.system() == "Darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return platform.processor() or platform.machine()


def versions():
    found = [f"Python {platform.python_version()}"]
    for name in LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def best_seconds(product, device, limit):
    """The shortest time of one product. A GPU gets several at once, so that waiting for it hardly counts."""
    repeats, times, end = 1 if device == "cpu" else 10, [], time.perf_counter() + limit
    while len(times) < 3 or time.perf_counter() < end:
        started = time.perf_counter()
        for _ in range(repeats):
            product()
        if device != "cpu":
            torch.accelerator.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return min(times)


def matrix_peak(placement, shapes, seconds_each=0.2):
    """The most operations a second over products of these (rows, inner, columns), and which gave it."""
    device, found = placement.device.value, []
    if device == "cpu":
        tune_cpu()  # or each product would also pay for its result's fresh pages
    for rows, inner, columns in shapes:
        left = torch.randn(rows, inner, device=device).to(placement.dtype)
        weight = torch.randn(columns, inner, device=device).to(placement.dtype)
        # A layer's forward product reads its weight by rows, and its backward product by columns.
        products = [("", partial(linear, left, weight)), ("", partial(torch.mm, left, weight.T.contiguous()))]
        if device == "cpu" and placement.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            products.append((" through oneDNN", partial(linear, left.to_mkldnn(), weight.to_mkldnn())))
        for way, product in products:
            rate = 2 * rows * inner * columns / best_seconds(product, device, seconds_each)
            found.append((rate, f"{rows}×{inner}×{columns}{way}"))
    return max(found)


def describe(placement, peak, product):
    hardware = f"{cpu_name()}, threads: {torch.get_num_threads()}"
    if placement.device.value == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        hardware = f"{gpu.name} with {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}; {hardware}"
    rate = f"{peak / 1e12:.0f} TFLOP/s" if peak >= 1e13 else f"{peak / 1e9:.0f} GFLOP/s"
    return (
        f"- Machine: {hardware}\n"
        f"- Precision: {placement.precision.value} on {placement.device.value}\n"
        f"- Libraries: {versions()}\n"
        f"- Matrix peak: {rate}, at {product}"
    )
