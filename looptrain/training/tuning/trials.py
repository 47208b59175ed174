"""Made-up micro-batches for the memory trials, and measuring what a pass saves for backward."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import Batch, collate
from looptrain.batching.layout import Layout
from looptrain.batching.tree import input_tokens
from looptrain.data.example import Example, PlacedImages, images_within
from looptrain.kernels.attention.varlen import most_keys
from looptrain.kernels.four_bit import FourBitTensor
from looptrain.model.policy import ATTENTION_KERNELS, Policy

# The method's loss on a batch of ungrouped, unprepared examples: a scalar to differentiate.
TrialLoss = Callable[[Policy, Batch], Tensor]


def largest_batch(
    policy: Policy, layout: Layout, longest: Example, min_tokens: int, step_tokens: int
) -> Batch:
    """The largest micro-batch that the run can have: variants of the longest example, sharing nothing."""
    length, vocabulary = len(input_tokens(longest)), policy.vocabulary_size
    share = min(step_tokens, step_tokens // (layout.min_micro_batches * layout.world_size) + length)
    copies, rest = divmod(max(min_tokens, min(layout.max_tokens, share)), length)
    lengths = [length] * copies + ([rest] if rest and layout.packing != "padded" else [])
    rows = [(longest.input_ids[: n + 1] + index) % vocabulary for index, n in enumerate(lengths)]
    if ATTENTION_KERNELS.keys() & policy.paths:
        # A GPU's kernel copies a prefix's keys for each branch. Add enough branches to reach its limit.
        branches = range(1, most_keys(sum(lengths)) // length + 2)
        rows += [np.r_[rows[0][:-2], (rows[0][-2:] + number) % vocabulary] for number in branches]
    # The variants that still begin as the longest example does have its images too.
    images = [longest.images if np.array_equal(row[:-2], rows[0][:-2]) else () for row in rows]
    return collate(list(map(trial_example, rows, images)), layout.packing)


def trial_example(input_ids: np.ndarray, images: PlacedImages = ()) -> Example:
    """An example in which every token but the first is a target, as that takes the most memory."""
    return Example(input_ids, np.arange(len(input_ids)) > 0, images=images_within(images, len(input_ids) - 2))


def activation_bytes_per_token(policy: Policy, loss: TrialLoss, sample: Example) -> float:
    """What each token of a forward pass saves for backward, without gradient checkpointing."""
    checkpointed, policy.layers.checkpointed = policy.layers.checkpointed, 0
    try:
        return (_saved_bytes(policy, loss, sample, 32) - _saved_bytes(policy, loss, sample, 16)) / 16
    finally:
        policy.layers.checkpointed = checkpointed


def _saved_bytes(policy: Policy, loss: TrialLoss, sample: Example, tokens: int) -> int:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, FourBitTensor):  # a weight, which has no storage of its own
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    batch = collate([trial_example(np.resize(sample.input_ids, tokens + 1))], policy.packing)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        total = loss(policy, batch)
    saved = sum(storage.nbytes() for storage in storages.values())
    total.backward()  # frees the graph; FSDP also expects a backward pass after each forward pass
    policy.zero_grad()
    return saved
