"""Everything that the loop works with. start.py builds it."""

from dataclasses import dataclass

from torch.nn import Parameter
from torch.optim import Optimizer

from looptrain.batching.collators import Prefetcher
from looptrain.batching.plan import Plan
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.evaluation.evaluate import Evaluator
from looptrain.methods.method import Method
from looptrain.model.policy import Policy
from looptrain.reporting.reporter import Reporter
from looptrain.runs.checkpoints.save import CheckpointWriter
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runtime.processes import Processes
from looptrain.runtime.stopping import StopRequests
from looptrain.training.tuning.memory_budget import MemoryBudget


@dataclass
class Run:
    config: Config
    processes: Processes
    stop: StopRequests
    data: PreparedData
    plan: Plan
    prefetcher: Prefetcher
    method: Method
    policy: Policy
    weights: list[Parameter]  # the trained ones, listed once since a walk over the model is slow
    optimizers: list[Optimizer]
    learning_rate: float  # the peak
    evaluator: Evaluator
    memory: MemoryBudget
    checkpoints: CheckpointWriter
    reporter: Reporter
    state: TrainingState
    is_mid_update: bool = False  # some weights may be updated and others not, so they must not be saved

    def save(self, wait: bool = True) -> None:
        """Save a checkpoint. Without `wait`, training goes on while it is flushed to the disk."""
        self.reporter.flush()  # first, so that no checkpoint on the disk is ahead of metrics.jsonl
        self.checkpoints.begin(self.state, self.policy.model, self.optimizers)
        if wait:
            self.checkpoints.wait_until_durable()

    def raise_if_stop_requested(self) -> None:
        """Raise `Stopped` on every rank if any has a reason to stop. A collective."""
        self.stop.raise_if_requested(self.checkpoints.save_seconds)
