"""What a method may use of its run, once the policy is ready."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from looptrain.batching.layout import Layout
from looptrain.batching.plan import Group
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import Split
from looptrain.model.log_probs import target_log_probs
from looptrain.model.policy import Policy
from looptrain.rollouts.sampled import TokenSampler
from looptrain.runtime.processes import Processes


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

    def log_probs(self, policy: Policy, groups: Sequence[Group]) -> list[NDArray[np.float64]]:
        """Each example's target log-probabilities. The ranks share the work, so call it on every rank."""
        return target_log_probs(policy, groups, self.layout(), self.processes)
