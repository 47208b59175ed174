"""CUDA graphs: the kernels of a function are recorded once, and then launched together without Python."""

import gc
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from looptrain.errors import cause_of


class Graphs:
    """Graphs that run one at a time, and so share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self.fault: str | None = None  # why a capture failed; after that, functions are only called
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, Any] = {}

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        """Replay the graph of this key. The first time, call `function` and then capture it.

        It may depend only on the key, and on tensors that outlive the graph and are changed in place.
        """
        if graph := self._graphs.get(key):
            graph.replay()
        elif self.fault:
            function()
        else:
            stream, main = _stream_for(self._device), torch.cuda.current_stream(self._device)
            stream.wait_stream(main)
            try:
                with torch.cuda.stream(stream), _without_autocast_cache():
                    function()  # a warm-up: libraries initialize in their first call, which a capture forbids
                    self._capture(key, function, stream)
            finally:
                main.wait_stream(stream)

    def _capture(self, key: Hashable, function: Callable[[], None], stream: Any) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with ExitStack() as stack:
                if gc.isenabled():  # it might destroy an earlier graph, which CUDA forbids during a capture
                    gc.disable()
                    stack.callback(gc.enable)
                # cuBLAS must take its workspace from the graph's own pool. One from before the capture is
                # freed when any other graph of this stream is destroyed. Only CUDA builds have this call.
                forget_workspaces = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
                forget_workspaces()
                stack.callback(forget_workspaces)
                # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
                capturing = torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local")
                stack.enter_context(capturing)
                # Raise on a host-device sync before CUDA does, since CUDA's error breaks PyTorch's generator.
                stack.enter_context(warnings.catch_warnings(action="ignore"))  # that this mode is a prototype
                stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
                torch.cuda.set_sync_debug_mode("error")
                function()
            self._graphs[key] = graph
        except Exception as error:  # a capture computes nothing, so nothing is lost
            self.fault = f"the capture raised {cause_of(error)}"


@cache
def _stream_for(device: torch.device) -> Any:
    """One stream for the whole process, since cuBLAS keeps memory for every stream that it has run on."""
    return torch.cuda.Stream(device)


def _without_autocast_cache() -> torch.autocast:
    """Autocast caches its cast of a trained weight. A graph must cast it anew, since the weight changes."""
    dtype, is_on = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", dtype, is_on, cache_enabled=False)
