"""Log-probabilities without gradients, with the work shared among the ranks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from looptrain.batching.collators import Batch, batches_for_rank, collate_groups
from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS, Layout
from looptrain.batching.plan import Group, examples_of
from looptrain.data.example import Example
from looptrain.errors import NotFiniteError
from looptrain.kernels.tree_scope import swapped
from looptrain.model.policy import Policy
from looptrain.runtime.processes import Processes, retry_smaller

LEAST_CLASS_MASS = 0.5  # if all labels together have less probability, a free answer is likely none of them
_LABELS_IN_A_TREE = 1024  # more are scored in several passes, which bounds the memory
_TOKENS_AT_ONCE = 2**23  # on the host, where each label has its own copy of the prompt


def inference_layout(policy: Policy, processes: Processes) -> Layout:
    tokens = min(2048, DEFAULT_MICRO_BATCH_TOKENS[policy.device.type])
    return Layout(policy.packing, tokens, world_size=processes.world_size)


@torch.no_grad()
def target_log_probs(
    policy: Policy, groups: Sequence[Group], layout: Layout, processes: Processes
) -> list[NDArray[np.float64]]:
    """Each example's target log-probabilities. Call it on every rank."""
    numbers = iter(range(sum(map(len, groups))))
    numbered = [[replace(each, extras={"at": next(numbers)}) for each in group] for group in groups]

    def measure(batch: Batch, part: Sequence[Group]) -> list[tuple[int, NDArray[np.float64]]]:
        batch = batch if part is batch.groups else collate_groups(part, layout.packing)
        by_example = policy.log_probs(batch).cpu().double().split([e.targets for e in batch.examples])
        return [(e.extras["at"], own.numpy()) for e, own in zip(batch.examples, by_example, strict=True)]

    own = []
    for batch in batches_for_rank(numbered, layout, processes.rank):
        measured = retry_smaller(
            partial(measure, batch), batch.groups, processes, policy.memory_remedy(batch)
        )
        if not batch.is_filler:
            own += measured
    found = dict(pair for of_rank in processes.all_gather(own) for pair in of_rank)
    return [found[at] for at in range(len(examples_of(groups)))]


def class_probabilities(
    policy: Policy,
    prompts: Sequence[Example],
    labels: Sequence[list[int]],
    layout: Layout,
    processes: Processes,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A softmax over the whole labels' log-probabilities, as [prompts, labels]. Call it on every rank.

    Also returns each prompt's total before the softmax: the chance that a free answer is one of the labels.
    A prompt and its labels are one tree, so the prompt and what labels begin with are computed once.
    """
    together = _LABELS_IN_A_TREE if layout.packing == "tree" else 1
    at_once = max(_TOKENS_AT_ONCE // (len(labels) * max(map(len, prompts), default=1)), processes.world_size)
    sums: list[float] = []
    for start in range(0, len(prompts), at_once):
        groups = [
            [prompt.with_answer(label) for label in labels[first : first + together]]
            for prompt in prompts[start : start + at_once]
            for first in range(0, len(labels), together)
        ]
        with swapped({(policy, "temperature"): 1.0}):  # distillation may train at another
            sums += [each.sum() for each in target_log_probs(policy, groups, layout, processes)]
    if not np.isfinite(sums).all():
        error = NotFiniteError("The model's logits are NaN or infinite. Its weights may be damaged.")
        error.on_every_rank = True
        raise error
    log_probs = np.reshape(sums, (len(prompts), len(labels)))
    totals = np.logaddexp.reduce(log_probs, axis=1)
    return np.exp(log_probs - totals[:, None]), np.exp(totals)
