"""What a method may use of its run, once the policy is ready."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from looptrain.batching.collators import Batch, batches_for_rank, collate_groups
from looptrain.batching.layout import Layout
from looptrain.batching.plan import Group, examples_of
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import Split
from looptrain.model.policy import Policy
from looptrain.rollouts.sampled import TokenSampler
from looptrain.runtime.processes import Processes, retry_smaller


class Rows(NamedTuple):
    """Rows that go through the model together, such as a step's."""

    split: Split
    indices: Sequence[int]


@dataclass(frozen=True)
class Context:
    config: Config
    data: PreparedData
    processes: Processes
    sampler: TokenSampler
    layout: Callable[[], Layout]  # a function, since micro-batches shrink if memory runs out
    total_steps: int = 0

    @torch.no_grad()
    def log_probs(self, policy: Policy, groups: Sequence[Group]) -> list[NDArray[np.float64]]:
        """Each example's target log-probabilities. The ranks share the work, so call it on every rank."""
        layout = self.layout()
        numbers = iter(range(sum(map(len, groups))))
        numbered = [[replace(each, extras={"at": next(numbers)}) for each in group] for group in groups]

        def measure(batch: Batch, part: Sequence[Group]) -> list[tuple[int, NDArray[np.float64]]]:
            batch = batch if part is batch.groups else collate_groups(part, layout.packing)
            by_example = policy.log_probs(batch).cpu().double().split([e.targets for e in batch.examples])
            return [(e.extras["at"], own.numpy()) for e, own in zip(batch.examples, by_example, strict=True)]

        own = []
        for batch in batches_for_rank(numbered, layout, self.processes.rank):
            measured = retry_smaller(
                partial(measure, batch), batch.groups, self.processes, policy.memory_remedy(batch)
            )
            if not batch.is_filler:
                own += measured
        found = dict(pair for of_rank in self.processes.all_gather(own) for pair in of_rank)
        return [found[at] for at in range(len(examples_of(groups)))]
