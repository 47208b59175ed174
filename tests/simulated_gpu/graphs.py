"""CUDA graphs. A graph holds operators and addresses: no Python, and no claim on tensors made outside it."""

import itertools
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.memory import Block, block_of, release, take, tensors
from tests.simulated_gpu.products import compute
from tests.simulated_gpu.state import counts, require, thread
from tests.simulated_gpu.waits import Stream, on_stream, synchronize

_handles, _pools = itertools.count(1), weakref.WeakValueDictionary()


def pool_handle():
    return 0, next(_handles)


class Pool:
    """Keeps the memory that its graphs need for intermediate results, as long as one of them lives."""

    size = 0

    def resize(self, size):
        release(self.size)
        self.size = 0
        take(size)
        self.size = size

    def __del__(self, release=release):
        release(self.size)


@dataclass
class Address:
    block: Block
    dtype: torch.dtype
    layout: tuple  # offset, shape and strides


@contextmanager
def _unobserved():
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


class Capture:
    """The operators do run, since their results' shapes are needed. What they did is undone at the end."""

    def __init__(self, generators):
        self.generators, self.steps, self.is_spoiled, self.peak = generators, [], False, counts.allocated
        self._before, self._pointers = {}, {}

    def made(self, block):
        return block.capture is not None and block.capture() is self

    def remember(self, changed):
        for block in map(block_of, tensors(changed)):
            if block and not self.made(block) and block not in self._before:
                self._before[block] = block.storage().clone()

    def record(self, operator, *parts):
        require(not self.is_spoiled, "CUDA error: operation failed due to a previous error during capture")
        self.steps.append((operator, *tree_map_only(torch.Tensor, self._address, parts)))

    def _address(self, tensor):
        if (block := block_of(tensor)) is None:
            return tensor.clone()  # a number on the host is passed by value
        self._pointers[block] = block.storage().data_ptr(), block.storage().nbytes()
        return Address(block, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def undo(self):
        for block, old in self._before.items():
            if (held := block.storage()) is not None:
                held.copy_(old)
        for operator, *_, result in self.steps:
            for address in result if isinstance(result, (tuple, list)) else [result]:
                is_new = isinstance(address, Address) and not operator._schema.is_mutable
                if is_new and self.made(address.block) and (held := address.block.storage()) is not None:
                    held.fill_(0xFF if address.dtype.is_floating_point else 0)  # all ones is NaN

    def resolve(self):
        """The steps with tensors for addresses, and the address of each block that others own."""
        storages, borrowed = {}, {}
        for block, (pointer, size) in self._pointers.items():
            if not self.made(block):
                borrowed[block] = pointer
                storages[block] = torch._C._construct_storage_from_data_pointer(
                    pointer, torch.device("cpu"), size
                )
            elif (held := block.storage()) is not None:
                storages[block] = held
            else:
                storages[block] = torch.UntypedStorage(size).fill_(0xFF)

        def tensor(address):
            return torch.empty(0, dtype=address.dtype).set_(storages[address.block], *address.layout)

        return [(step[0], *tree_map_only(Address, tensor, step[1:])) for step in self.steps], borrowed


class Graph:
    """As on a GPU, nothing is computed until the first replay."""

    def __init__(self, keep_graph=False):
        self._generators = []
        self.reset()

    def reset(self):
        self._steps, self._borrowed, self._pool, self._handle = None, {}, None, None

    def register_generator_state(self, generator):
        self._generators.append(generator)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        require(capture_error_mode in ("global", "thread_local", "relaxed"), "Unknown capture error mode")
        require(self._steps is None, "This CUDAGraph instance already owns a captured graph")
        require(thread.stream is not None, "CUDA graphs must be captured on a non-default stream")
        require(not thread.capture, "CUDA error: the stream is already capturing")
        self._handle = pool or pool_handle()
        self._pool = _pools.setdefault(self._handle, Pool())
        self._least = self._pool.size
        self._pool.resize(0)  # the capture reuses it
        thread.capture = Capture(self._generators)

    def capture_end(self):
        require(thread.capture, "CUDA error: the stream is not capturing")
        capture, thread.capture = thread.capture, None
        with _unobserved():
            capture.undo()
            require(
                not capture.is_spoiled, "CUDA error: operation failed due to a previous error during capture"
            )
            self._pool.resize(max(self._least, capture.peak - counts.allocated))
            self._steps, self._borrowed = capture.resolve()
        counts.captures += 1

    def replay(self):
        require(self._steps is not None, "Called CUDAGraph::replay without a preceding successful capture")
        require(not thread.capture, "Cannot replay a graph while the stream is capturing")
        held = [block.storage() for block in self._borrowed]
        require(
            [None if each is None else each.data_ptr() for each in held] == list(self._borrowed.values()),
            "the graph uses a tensor that has been freed since its capture",
        )
        counts.launch("replay")
        counts.replays += 1
        with _unobserved():
            for operator, args, kwargs, result in self._steps:
                fresh = compute(operator, args, kwargs)
                for old, new in zip(tensors(result), tensors(fresh), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def pool(self):
        require(self._steps is not None, "Called CUDAGraph::pool() without a preceding successful capture")
        return self._handle


@contextmanager
def capturing(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """`torch.cuda.graph`."""
    synchronize()
    with on_stream(stream or Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
