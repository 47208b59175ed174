"""What differs between the supported versions of our libraries. No other module looks at a version."""

import importlib.metadata
import importlib.util
import logging
import re
import sys
from typing import Any

from looptrain.errors import InputError

# The first versions that have what a feature needs, where that is above the floor in pyproject.toml.
TRANSFORMERS_FOR_GGUF = "5.23"  # 5.18 reads GGUF files too, but loses their BOS token
PEFT_FOR_EXPERTS = "0.20"  # 0.18 swaps most experts' inputs and outputs, and 0.19 cannot load their adapter
FILELOCK_FOR_LEASES = "3.30"


def require(feature: str, library: str, version: str | None = None) -> None:
    """Refuse a feature whose library is absent, or older than `version`."""
    if problem := missing_library(feature, library, version):
        raise InputError(problem)


def missing_library(feature: str, library: str, version: str | None = None) -> str | None:
    """The message for a feature whose library is absent or too old, or None. It imports nothing."""
    if importlib.util.find_spec(library) is None:
        return f"{feature} needs {library}, which is not installed. Run `pip install {library}`."
    if version and _release(installed := importlib.metadata.version(library)) < _release(version):
        return (
            f"{feature} needs {library} {version} or newer, and {installed} is installed. "
            f'Run `pip install "{library}>={version}"`.'
        )
    return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without letting it fetch code. Call it before PEFT would.

    On CPUs with bf16, its import downloads and runs an inference kernel from the Hub, which we never use.
    """
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns that it has none
    modules: dict[str, Any] = sys.modules
    downloader, modules["kernels"] = modules.get("kernels"), None  # None makes an import of it fail
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if downloader:
            modules["kernels"] = downloader


def tensor_all_gather(distributed: Any) -> Any:
    """The collective of `torch.distributed` that gathers into one tensor. PyTorch 2.13 renamed it."""
    return getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


def reset_fsdp(root: Any) -> None:
    """Make a sharded model ready for a new forward pass, after an exception ended the last one."""
    state = root._get_fsdp_state()
    groups = [each._fsdp_param_group for each in state._state_ctx.all_states if each._fsdp_param_group]
    if not groups:
        return  # no forward pass has begun
    # A gradient that was not yet reduced sits on the gathered copy of its weight. Neither `zero_grad` nor
    # `reset_iter_state` looks there, and the next step would add to it.
    for group in groups:
        for weight in group.fsdp_params:
            weight.unsharded_accumulated_grad = None
            if hasattr(weight, "_unsharded_param"):
                weight._unsharded_param.grad = None
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    # Before torch 2.13, end the pass as a backward pass ends. With no gradient left, that sends nothing.
    state._root_post_backward_final_callback()
    for group in groups:
        group.reshard()  # the callback skips a layer that failed while it was being reduced
    state._state_ctx.iter_forward_root = None
