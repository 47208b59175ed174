"""The memory that each process of a run has: on this machine, or on cards that are only described."""

import math
from argparse import Namespace
from dataclasses import dataclass

import torch

from looptrain.config.schema import TrainConfig
from looptrain.runtime.device import DTYPES, Placement, choose, detect
from looptrain.runtime.memory import free_bytes

GIB = 2**30
HOST_LIBRARY_BYTES = 3 * GIB  # for each process that drives a GPU
_LIBRARY_BYTES, _ALLOCATOR_SHARE = GIB, 0.04


@dataclass(frozen=True)
class Machine:
    device: str
    dtype: torch.dtype
    device_bytes: int
    host_bytes: float
    processes: int = 1

    @classmethod
    def here(cls, placement: Placement, processes: int) -> "Machine":
        device = placement.device.value
        on_device, on_host = free_bytes(torch.device(device)), free_bytes(torch.device("cpu"))
        return cls(device, placement.dtype, on_device, on_host, processes)

    @classmethod
    def from_flags(cls, args: Namespace, train: TrainConfig) -> "Machine":
        """The cards that `--gpu` describes, or else this machine. A card's gigabytes are binary, as sold."""
        if not args.gpu:
            return cls.here(choose(detect(), train.device, train.precision), args.gpus)
        host = (args.host or math.inf) * GIB / args.gpus - HOST_LIBRARY_BYTES
        dtype = DTYPES.get(train.precision, torch.bfloat16)
        return cls("cuda", dtype, int(args.gpu * GIB), max(host, 0), args.gpus)

    def with_allowance(self, count: float) -> int:
        """These bytes on the device, with what the libraries take and the allocator wastes."""
        return int(count * (1 + _ALLOCATOR_SHARE) + min(_LIBRARY_BYTES, self.device_bytes / 10))
