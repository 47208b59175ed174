"""Changes PyTorch, for the rest of the process, so that it finds the card."""

import os
import sys
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from looptrain.compat import import_bitsandbytes
from tests.simulated_gpu import graphs, waits
from tests.simulated_gpu.calls import Calls, simulated
from tests.simulated_gpu.kernels import cpu_kernels
from tests.simulated_gpu.memory import allocate, is_cuda, resized
from tests.simulated_gpu.operators import Operators
from tests.simulated_gpu.state import CARDS, CUDA, card, counts, require, thread

_for_good = ExitStack()


def install(name="h100", gigabytes=None):
    """From here on, in every new thread too, the process sees the card. Returns the live counts."""
    if torch.version.cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real card stays out of it
    require(not torch.cuda.is_available(), "this process has a card already")
    for module in "triton", "transformers":
        require(sys.modules.get(module) is None, f"install the card before anything imports {module}")
    sys.modules["triton"] = None  # which makes it look absent
    import_bitsandbytes()  # it must pick its CPU kernels first
    torch.compiler.set_stance("force_eager")  # for libraries that compile by themselves

    _for_good.enter_context(cpu_kernels(name))
    card.memory = int((gigabytes or CARDS[name][1]) * 2**30)
    _describe_the_card(name)
    _replace_the_runtime()
    _use_the_cpus_autocast()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        _join_the_other_ranks()
    _watch_every_thread()
    return counts


@contextmanager
def suspended():
    """Runs a block that uses only the host at full speed. Watching every operator is far slower."""
    with torch.overrides._pop_mode_temporarily(), _disable_current_modes():
        yield


def _describe_the_card(name):
    properties = SimpleNamespace(
        name=f"Simulated {name.upper()}",
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory,
        multi_processor_count={"h100": 132, "t4": 40}[name],
        memory_clock_rate={"h100": 2_619_000, "t4": 5_001_000}[name],
        memory_bus_width={"h100": 5120, "t4": 256}[name],
    )
    constants = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": card.capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_arch_list": ["sm_75", "sm_80", "sm_90"],
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "default_stream": waits.DEFAULT_STREAM,
    }
    constants |= dict.fromkeys(
        ["init", "set_device", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"]
    )
    vars(torch.cuda).update({key: lambda *_, value=value, **__: value for key, value in constants.items()})
    torch.cuda.is_bf16_supported = lambda including_emulation=True: (
        including_emulation or card.capability >= (8, 0)
    )
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.version.cuda = "12.8"
    # As in a build for the CPU. In one for CUDA, `torch.accelerator` would go on to ask the real driver.
    torch.accelerator.current_accelerator = lambda check_available=False: None


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = CUDA if is_cuda(device) else torch.device("cpu")

    @property
    def device(self):
        return self._device


class _Device(nullcontext):
    """`torch.cuda.device`, with only one to choose."""


def _wrapper_subclass(*args, device=None, **kwargs):
    there = device is not None and is_cuda(device)
    wrapper = torch._C.TensorBase._make_wrapper_subclass(*args, device="cpu" if there else device, **kwargs)
    if there:
        allocate(wrapper)
    return wrapper


def _replace_the_runtime():
    vars(torch.cuda).update(
        device=_Device,
        synchronize=waits.synchronize,
        Stream=waits.Stream,
        Event=waits.Event,
        stream=waits.on_stream,
        current_stream=lambda device=None: thread.stream or waits.DEFAULT_STREAM,
        set_sync_debug_mode=waits.set_sync_debug_mode,
        get_sync_debug_mode=lambda: card.sync_debug_mode,
        CUDAGraph=graphs.Graph,
        graph=graphs.capturing,
        graph_pool_handle=graphs.pool_handle,
        is_current_stream_capturing=lambda: thread.capture is not None,
        mem_get_info=lambda device=None: (card.memory - counts.allocated, card.memory),
        memory_allocated=lambda device=None: counts.allocated,
        memory_reserved=lambda device=None: counts.allocated,
        max_memory_allocated=lambda device=None: counts.peak,
        max_memory_reserved=lambda device=None: counts.peak,
        reset_peak_memory_stats=lambda device=None: setattr(counts, "peak", counts.allocated),
        get_per_process_memory_fraction=lambda device=None: card.fraction,
        set_per_process_memory_fraction=lambda fraction, device=None: setattr(card, "fraction", fraction),
    )
    torch.accelerator.synchronize = lambda device=None: waits.synchronize()  # Dynamo needs the two to differ
    torch.accelerator.current_stream = lambda device=None: torch.cuda.current_stream()
    torch.Generator = _Generator
    torch.UntypedStorage.resize_ = resized
    torch.Tensor._make_wrapper_subclass = staticmethod(_wrapper_subclass)


def _use_the_cpus_autocast():
    def as_cpu(kind):
        return "cpu" if kind == "cuda" else kind

    @wraps(torch.autocast.__init__)  # Dynamo reads its signature
    def started(self, device_type, *args, **kwargs):
        start(self, as_cpu(device_type), *args, **kwargs)

    def redirected(function):
        return lambda device_type="cuda", *args: function(as_cpu(device_type), *args)

    start, torch.autocast.__init__ = torch.autocast.__init__, started
    for name in "is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype":
        setattr(torch, name, redirected(getattr(torch, name)))


def _join_the_other_ranks():
    """Each rank has a card of its own, which it sees as the only one. Gloo stands in for NCCL."""
    import accelerate.state

    torch.distributed.init_process_group("gloo")
    accelerate.state.get_torch_accelerator_backend = lambda: ("cuda", None)


def _watch_every_thread():
    engine, run_thread = torch._C._autograd, threading.Thread._bootstrap_inner
    push_hooks = engine._push_saved_tensors_default_hooks
    engine._push_saved_tensors_default_hooks = lambda *hooks: push_hooks(*map(simulated, hooks))
    torch.autograd._engine_run_backward = simulated(torch.autograd._engine_run_backward)

    def bootstrap(self):
        with Calls(), Operators():
            run_thread(self)

    threading.Thread._bootstrap_inner = bootstrap
    Calls().__enter__()
    Operators().__enter__()
