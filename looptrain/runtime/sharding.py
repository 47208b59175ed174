"""FSDP2: each rank holds some rows of every weight. These functions treat plain tensors as one shard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from looptrain.model.policy import Policy
from looptrain.runtime.memory import free_bytes


def shard(policy: Policy) -> None:
    """One layer at a time goes from its mapped file to the device, where only this rank's rows stay."""
    mesh = init_device_mesh(policy.device.type, (torch.distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*policy.layers.modules, policy]:
        set_dtypes(module, policy.dtype)
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    for method in "generate", "measure_transform":
        register_fsdp_forward_method(policy, method)


@contextmanager
def staying_gathered(policy: Policy, any_rank: Callable[[bool], bool]) -> Iterator[None]:
    """A collective. Where the whole model fits, its layers are gathered once and not for each new token."""
    whole_bytes = sum(weight.numel() for weight in policy.parameters()) * policy.dtype.itemsize
    layers = [layer for layer in policy.layers.modules if isinstance(layer, FSDPModule)]
    if layers and any_rank(2 * whole_bytes > free_bytes(policy.device)):  # the rest is for keys and values
        layers = []
    for layer in layers:
        layer.set_reshard_after_forward(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_reshard_after_forward(True)
            layer.reshard()


def set_dtypes(module: nn.Module, frozen: torch.dtype | None = None) -> None:
    """Trainable weights are fp32, since a 16-bit weight loses any update below its rounding step."""
    for weight in module.parameters():
        dtype = torch.float32 if weight.requires_grad else frozen
        if dtype and not isinstance(weight, DTensor):
            weight.data = weight.data.to(dtype)


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> range:
    """The rows that this rank holds, as `torch.chunk` deals them out."""
    if not isinstance(tensor, DTensor):
        return range(len(tensor))
    size = -(-len(tensor) // tensor.device_mesh.size())
    start = min(size * tensor.device_mesh.get_local_rank(), len(tensor))
    return range(start, start + len(tensor.to_local()))


def sharded_like(weight: Tensor, rows: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return rows
    return DTensor.from_local(
        rows, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


def full_tensor(tensor: Any) -> Tensor:
    """A collective, where the tensor is sharded."""
    gathered: Tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return gathered
