"""Trial runs that show how much memory a micro-batch needs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import Batch, collate
from looptrain.batching.layout import Layout
from looptrain.batching.tree import input_tokens
from looptrain.data.example import Example
from looptrain.kernels.attention.varlen import KEYS_PER_NODE
from looptrain.kernels.four_bit import FourBitTensor
from looptrain.model.policy import ATTENTION_KERNELS, Policy
from looptrain.runtime.device import now
from looptrain.runtime.memory import is_out_of_memory

# The method's loss on a batch of ungrouped, unprepared examples: a scalar to differentiate.
TrialLoss = Callable[[Policy, Batch], Tensor]


def activation_bytes_per_token(policy: Policy, loss: TrialLoss, sample: Example) -> float:
    """What each token of a forward pass keeps for backward if no layer is recomputed."""
    recomputed, policy.layers.recomputed = policy.layers.recomputed, 0
    try:
        return (_saved_bytes(policy, loss, sample, 32) - _saved_bytes(policy, loss, sample, 16)) / 16
    finally:
        policy.layers.recomputed = recomputed


def _saved_bytes(policy: Policy, loss: TrialLoss, sample: Example, tokens: int) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, FourBitTensor):  # a weight, which has no storage of its own
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    example = Example(np.resize(sample.input_ids, tokens + 1), np.arange(tokens + 1) > 0)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        total = loss(policy, collate([example], policy.packing))
    saved = sum(storage.nbytes() for storage in storages.values())
    total.backward()  # frees the graph; FSDP also expects a backward pass after each forward pass
    policy.zero_grad()
    return saved


def largest_batch(
    policy: Policy, layout: Layout, longest: Example, group_tokens: int, max_step_tokens: int
) -> Batch:
    """The largest micro-batch that the run can have: copies of the longest example that share no prefix."""
    length = len(input_tokens(longest))
    share = min(max_step_tokens, max_step_tokens // (layout.min_micro_batches * layout.world_size) + length)
    copies, rest = divmod(max(length, group_tokens, min(layout.max_tokens, share)), length)
    lengths = [length] * copies + ([rest] if rest and layout.packing != "padded" else [])
    vocabulary = policy.model.get_input_embeddings().weight.shape[0]
    rows = [(longest.input_ids[: n + 1] + index) % vocabulary for index, n in enumerate(lengths)]
    if ATTENTION_KERNELS.keys() & policy.paths:
        # A GPU's kernel copies a prefix's keys for each branch. Add enough branches to reach its limit.
        branches = range(1, KEYS_PER_NODE * sum(lengths) // length + 2)
        rows += [np.r_[rows[0][:-2], (rows[0][-2:] + number) % vocabulary] for number in branches]
    return collate([Example(row, np.arange(len(row)) > 0) for row in rows], layout.packing)


def timed_trial(policy: Policy, loss: TrialLoss, batch: Batch, reserved_bytes: int) -> float | None:
    """The seconds for forward and backward, or None where memory runs out.

    Gradients and `reserved_bytes` more are held meanwhile, as they will be in training.
    """
    try:
        reserved = torch.empty(reserved_bytes, dtype=torch.uint8, device=policy.device)
        for weight in policy.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        started = now(policy.device)
        loss(policy, batch).backward()
        del reserved
        return now(policy.device) - started
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
    finally:
        policy.zero_grad()
