"""What a method may use of its run, and the passes without gradients that several methods make."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from looptrain.batching.collators import Batch, batches_for_rank, collate_groups
from looptrain.batching.layout import Layout
from looptrain.batching.plan import Group, Step, examples_of
from looptrain.config.schema import Config
from looptrain.data.example import Example
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import Split
from looptrain.model.policy import Policy
from looptrain.rollouts.sampler import Sampler
from looptrain.runtime.processes import Processes, retry_smaller

_REMEDY = "Lower train.micro_batch_tokens, or start a new run with a lower data.max_length."


class Rows(NamedTuple):
    """Rows that go through the model together, such as a step's."""

    split: Split
    indices: Sequence[int]


class Rewarded(NamedTuple):
    totals: list[float | None]  # for each answer, the weighted sum of its rewards; None if none applies
    parts: dict[str, list[float | None]]  # each reward by its name; None where it does not apply
    references: list[str | None]
    metrics: dict[str, float]  # what the functions asked to have logged


@dataclass(frozen=True)
class Context:
    config: Config
    data: PreparedData
    processes: Processes
    # These two are asked for anew each time. They are made after the method, and a layout may shrink.
    sampler: Callable[[], Sampler]
    layout: Callable[[], Layout]
    all_rows: Callable[[], Iterable[Rows]]  # each step's, and then the held-out ones
    reward: Callable[[Sequence[Example], Step], Rewarded]  # of sampled answers; a collective
    # Gives the policy its starting weights. Only `Method.begin` may call it, and only if it needs them.
    load_start: Callable[[], Any] = lambda: None
    # Ends the start, if a stop was asked for or so many more seconds would pass the time limit. A collective.
    stop_before: Callable[[float], None] = lambda _: None
    reference_file: Path | None = None
    is_resumed: bool = False

    @torch.no_grad()
    def log_probs(self, policy: Policy, groups: Sequence[Group]) -> list[NDArray[np.float64]]:
        """For each example, its targets' log-probabilities. The ranks share the work. A collective."""
        layout = self.layout()
        numbers = iter(range(sum(map(len, groups))))
        numbered = [[replace(each, extras={"at": next(numbers)}) for each in group] for group in groups]

        def measure(batch: Batch, part: Sequence[Group]) -> list[tuple[int, NDArray[np.float64]]]:
            batch = batch if part is batch.groups else collate_groups(part, layout.packing)
            by_example = policy.log_probs(batch).cpu().double().split([e.targets for e in batch.examples])
            return [(e.extras["at"], own.numpy()) for e, own in zip(batch.examples, by_example, strict=True)]

        own = []
        for batch in batches_for_rank(numbered, layout, self.processes.rank):
            measured = retry_smaller(partial(measure, batch), batch.groups, self.processes, _REMEDY)
            own += [] if batch.is_filler else measured
        found = dict(pair for of_rank in self.processes.all_gather(own) for pair in of_rank)
        return [found[at] for at in range(len(examples_of(groups)))]
