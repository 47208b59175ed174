"""FSDP2, where each rank holds some rows of every trained weight. A plain tensor counts as a single shard.

`fully_shard` is called directly, since on a CPU Accelerate's FSDP plugin silently gives DDP.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from looptrain.runtime.frozen_shards import FrozenShards
from looptrain.runtime.memory import free_bytes


def shard(root: nn.Module, layers: Sequence[nn.Module], dtype: torch.dtype, device: torch.device) -> None:
    """Shard a layer at a time, so that no rank ever holds the whole model in its own memory."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    frozen = {weight for weight in root.parameters() if not weight.requires_grad}
    for module in [*layers, root]:
        train_in_fp32(module)
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True, ignored_params=frozen)


@contextmanager
def staying_gathered(
    layers: Sequence[nn.Module],
    frozen: FrozenShards | None,
    trained_bytes: int,
    device: torch.device,
    any_rank: Callable[[bool], bool],
) -> Iterator[bool]:
    """Keep the layers whole on the device, if the model fits on every rank. Call it on every rank.

    Yields whether a rank may now run the layers without the others.
    """
    sharded = [layer for layer in layers if isinstance(layer, FSDPModule)]
    needed = (trained_bytes if sharded else 0) + (frozen.whole_bytes if frozen else 0)
    if needed and any_rank(2 * needed > free_bytes(device)):  # half is left for the key-value cache
        yield False
        return
    try:
        for layer in sharded:
            layer.set_reshard_after_forward(False)
            layer.unshard()
        with frozen.staying_gathered() if frozen else nullcontext():
            yield True
    finally:
        for layer in sharded:
            layer.set_reshard_after_forward(True)
            layer.reshard()


def train_in_fp32(module: nn.Module) -> None:
    """Cast the trainable weights to fp32, since 16 bits would round small updates away."""
    for weight in module.parameters():
        if weight.requires_grad and not isinstance(weight, DTensor):
            weight.data = weight.data.float()


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> range:
    """The rows that this rank holds. FSDP divides them as `torch.chunk` does."""
    if not isinstance(tensor, DTensor):
        return range(len(tensor))
    size = -(-len(tensor) // tensor.device_mesh.size())
    start = min(size * tensor.device_mesh.get_local_rank(), len(tensor))
    return range(start, start + len(tensor.to_local()))


def sharded_like(weight: Tensor, rows: Tensor) -> Tensor:
    """Wrap this rank's rows as a tensor that is sharded as `weight` is."""
    if not isinstance(weight, DTensor):
        return rows
    return DTensor.from_local(
        rows, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


def full_tensor(tensor: Any) -> Tensor:
    """Gather a sharded tensor on every rank. Every rank must call it, unless the tensor is a plain one."""
    gathered: Tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return gathered
