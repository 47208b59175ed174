"""Device memory: which storages count as being on the card, and how much they take."""

import weakref
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from tests.simulated_gpu.state import card, counts, thread


@dataclass(eq=False)
class Block:
    storage: weakref.ref
    size: int
    capture: object  # a weak reference to the capture that made it, if one did


_blocks = {}  # by the storage's address
_PLAIN = {type(None), int, float, bool, str, slice, torch.dtype}


def tensors(*values):
    """Every tensor among these, and in their nested lists, tuples and dicts."""
    found = []
    _collect(values, found)
    return found


def _collect(items, found):
    for item in items:
        if (kind := type(item)) is torch.Tensor:  # `isinstance` is slow for tensors
            found.append(item)
        elif kind in _PLAIN:
            continue
        elif isinstance(item, (list, tuple)):
            _collect(item, found)
        elif isinstance(item, dict):
            _collect(item.values(), found)
        elif isinstance(item, torch.Tensor):
            found.append(item)


def storage(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if torch._C._has_storage(tensor) and not tensor.is_meta else None


def address(tensor):
    """Identifies the tensor's storage. Every operator asks several times, so the usual case is quick."""
    if type(tensor) is DTensor:
        tensor = tensor._local_tensor
    try:
        return torch._C._storage_address(tensor)
    except RuntimeError:  # it has no storage, or is one of functorch's wrappers
        held = storage(tensor)
        return None if held is None else held._cdata


def block_of(tensor):
    return _blocks.get(address(tensor))


def on_device(tensor):
    return address(tensor) in _blocks


def on_host(tensor):
    return not on_device(tensor) and storage(tensor) is not None


def is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def allocate(tensor):
    held = storage(tensor)
    if held is None or held._cdata in _blocks:
        return
    size = 0 if tensor._python_dispatch else held.nbytes()  # a wrapper subclass has no values of its own
    take(size)
    key = held._cdata
    reference = weakref.ref(held, lambda _, blocks=_blocks, free=release: free(blocks.pop(key).size))
    _blocks[key] = Block(reference, size, thread.capture and weakref.ref(thread.capture))


def resized(held, size, resize=torch.UntypedStorage.resize_):
    """FSDP frees a storage this way, and later fills it again."""
    if block := _blocks.get(held._cdata):
        take(size - block.size) if size > block.size else release(block.size - size)
        block.size = size
    return resize(held, size)


def take(size):
    if size and counts.allocated + size > card.memory * card.fraction:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB (simulated)"
        )
    counts.allocated += size
    counts.peak, counts.highest = max(counts.peak, counts.allocated), max(counts.highest, counts.allocated)
    if thread.capture:
        thread.capture.peak = max(thread.capture.peak, counts.allocated)


def release(size, counts=counts):  # it is still called while the interpreter clears this module
    counts.allocated -= size
