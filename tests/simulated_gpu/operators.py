"""Sees every operator, backward ones too: places its results, counts it, and records it for a graph."""

from functools import cache

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu.calls import python_body, simulated
from tests.simulated_gpu.kernels import KERNELS
from tests.simulated_gpu.launches import computes, launches, loops_over_groups
from tests.simulated_gpu.memory import address, allocate, on_device, tensors
from tests.simulated_gpu.products import PRODUCTS, WITH_OUT_DTYPE, compute
from tests.simulated_gpu.state import card, counts, thread
from tests.simulated_gpu.waits import wait

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ONLY_ON_CUDA = {getattr(torch.ops.aten, name).default for name in KERNELS if "attention" in name}
_ONLY_ON_CUDA |= WITH_OUT_DTYPE.keys()


@cache
def _is_composite(operator):
    """Autograd takes such an operator apart. In inference mode it arrives whole, though CUDA never has it."""
    name, has_kernel = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name) and has_kernel(name, _COMPOSITE) and not has_kernel(name, "CPU")
    )


def _written(operator, args, kwargs):
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield args[place] if place < len(args) else kwargs.get(argument.name)


class Operators(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True  # or Dynamo would trace nothing

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if body := python_body(operator):
            with torch.overrides.enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd(), self:
                return simulated(body)(*args, **kwargs)
        if thread.stream and operator.namespace == "c10d":  # a collective follows its own stream's copies
            thread.stream.wait_stream(thread.stream)
        if DTensor in types:
            return NotImplemented  # so that what it calls on its own shard is seen
        if thread.capture and types and operator is not torch.ops.aten.detach.default:
            return NotImplemented  # a wrapper subclass has no address, so what it calls is captured
        with torch._C.DisableTorchFunction():
            if _is_composite(operator):
                with self:
                    return operator._op_dk(_COMPOSITE, *args, **kwargs)
            return _run(operator, args, kwargs)


def _run(operator, args, kwargs):
    given = tensors(*args, *kwargs.values())
    reads_device = any(map(on_device, given))
    if not reads_device and operator in _ONLY_ON_CUDA:
        raise NotImplementedError(f"Could not run '{operator}' with arguments from the 'CPU' backend")
    if reads_device and len(given) > 2 and loops_over_groups(operator, args):
        wait()
    if thread.capture and reads_device and operator._schema.is_mutable:
        thread.capture.remember(list(_written(operator, args, kwargs)))
    result = compute(operator, args, kwargs)
    to_device = thread.target
    if to_device is None:
        to_device = reads_device or (thread.on_device and not given)
    if to_device:  # views too, since a wrapper subclass may compute new values for one
        addresses = set(map(address, given))
        for tensor in tensors(result):
            if address(tensor) not in addresses:
                allocate(tensor)
    if (to_device or reads_device) and computes(operator):
        counts.launch(operator.overloadpacket.__name__, launches(operator, args))
        if operator in PRODUCTS and card.capability < (8, 0):
            counts.emulated_bf16 += args[0].dtype == torch.bfloat16
        if thread.capture:
            thread.capture.record(operator, args, kwargs, result)
    return result
