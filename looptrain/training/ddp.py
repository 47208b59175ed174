"""Data parallelism: every rank holds the whole model, and their gradients are all-reduced."""

import warnings

import numpy as np
from torch.nn.parallel import DistributedDataParallel

from looptrain.batching.collators import collate
from looptrain.data.example import Example
from looptrain.model.policy import Policy
from looptrain.runtime.processes import Processes

_SHORTEST_EXAMPLE = Example(np.zeros(2, np.int32), np.array([False, True]))


def wrap_in_ddp(policy: Policy, processes: Processes, has_unused_weights: bool) -> None:
    """Make the policy use DDP, if there are several ranks and no FSDP. Call it on every rank."""
    if processes.world_size == 1 or processes.is_sharded:
        return
    processes.ddp_options.find_unused_parameters = has_unused_weights
    # DDP would overwrite these with rank 0's, but every rank has loaded the same, and some cannot be written.
    frozen = [
        name for name, each in policy.named_parameters(remove_duplicate=False) if not each.requires_grad
    ]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(policy, frozen)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="`broadcast_buffers`")  # Accelerate lacks its new name
        policy.use_ddp(processes.accelerator.prepare_model(policy))
    # After its first backward pass DDP regroups its buckets, which changes the order of its sums. With that
    # pass made here, the first step after a resume rounds exactly as it would have without the stop.
    policy.cross_entropy(collate([_SHORTEST_EXAMPLE], "padded")).total.backward()
    policy.zero_grad()
