"""`torch.compile`, set up so that one graph serves every layer of a kind and every number of tokens."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_SETTINGS = {
    # This would split a layer at DDP's buckets in forward, but not when checkpointing runs it again.
    "optimize_ddp": False,
    # Without these guards, a sharded layer with a sliding window could get the graph of one without.
    "skip_fsdp_guards": False,
}
# This GPU optimization depends on the number of tokens, so a trained norm would be recompiled in mid-run.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def missing_compiler(device: torch.device) -> str | None:
    """What this machine lacks for compiling, with the remedy."""
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return f"Triton is not installed: pip install {'triton-windows' if os.name == 'nt' else 'triton'}"
        if torch.cuda.get_device_capability(device) < (7, 0):
            return "Triton needs a GPU of compute capability 7 or more"
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if os.name != "nt" and not any(map(shutil.which, names)):
            return f"Triton needs a C compiler, and {names[0]} was not found: install it, or set CC"
    if device.type == "cpu":
        name = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        if not shutil.which(name):
            return f"the C++ compiler {name} was not found: install it, or set CXX"
    return None


def compiled(function: Callable[..., Any], inputs: Iterable[Any], varying: int) -> Callable[..., Any]:
    """Return `function` compiled, and mark the first `varying` dimensions of `inputs` as dynamic."""
    for each in inputs:
        for tensor in each if isinstance(each, tuple) else (each,):
            if isinstance(tensor, Tensor):
                is_mask = tensor.ndim == 4  # as [rows, 1, tokens, tokens]
                for dim in range(tensor.ndim if is_mask else min(varying, tensor.ndim)):
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return _compile(function)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.config.patch(_SETTINGS)(torch.compile(function, options=_OPTIONS))
