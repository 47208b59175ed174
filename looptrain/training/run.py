"""Everything that the loop works with, including the user's callbacks. start.py builds it."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
from torch.nn import Parameter
from torch.optim import Optimizer

from looptrain.batching.plan import Plan
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.evaluation.evaluate import Evaluator
from looptrain.methods.method import Method
from looptrain.model.policy import Policy
from looptrain.reporting.reporter import Reporter
from looptrain.runs.checkpoints.save import CheckpointWriter
from looptrain.runs.checkpoints.state import TrainingState
from looptrain.runs.history import Line
from looptrain.runtime.processes import Processes
from looptrain.runtime.stopping import StopRequests
from looptrain.storage.files import replace_non_finite
from looptrain.training.tuning.memory_budget import MemoryBudget
from looptrain.user_code import UserFunction, load_function, shown_name


class Callbacks:
    """The functions of `train.callbacks`. Only rank 0 loads and calls them."""

    def __init__(self, names: list[str], processes: Processes) -> None:
        self._names, self._processes = names, processes
        self._functions: list[UserFunction] = []
        modules: dict[str, ModuleType] = {}  # callbacks from one file share its state
        loaded = (load_function(name, "train.callbacks", modules) for name in names)
        processes.on_main(lambda: self._functions.extend(loaded))

    def call(self, line: Line) -> str | None:
        """Pass a line of metrics.jsonl to each, and name any that ends the run. Call it on every rank."""
        return self._processes.on_main(lambda: self._call(line)) if self._names else None

    def _call(self, line: Line) -> str | None:
        ended_by = None
        for function in self._functions:
            try:
                result = function(replace_non_finite(line))
            except Exception as error:
                raise InputError(
                    f"train.callbacks: at step {line['step']}, {shown_name(function.name)} raised "
                    f"{function.explain(error)}. That line has the keys {', '.join(line)}. Correct the "
                    "function, and run the same command again."
                ) from error
            # Only True counts, since a function that logs may return a count of bytes, or a response.
            if result is True or result is np.True_:
                ended_by = ended_by or shown_name(function.name)
        return ended_by


@dataclass
class Run:
    config: Config
    processes: Processes
    stop: StopRequests
    data: PreparedData
    plan: Plan
    method: Method
    policy: Policy
    weights: list[Parameter]  # the trained ones, listed once since a walk over the model is slow
    optimizers: list[Optimizer]
    learning_rate: float  # the peak rate
    evaluator: Evaluator
    memory: MemoryBudget
    checkpoints: CheckpointWriter
    reporter: Reporter
    callbacks: Callbacks
    state: TrainingState
    is_mid_update: bool = False  # some weights may be updated and others not, so they must not be saved

    def save(self, wait: bool = True) -> None:
        """Save a checkpoint. Without `wait`, training goes on while it is flushed to the disk."""
        self.reporter.flush()  # first, so that no checkpoint on the disk is ahead of metrics.jsonl
        self.checkpoints.begin(self.state, self.policy.model, self.optimizers)
        if wait:
            self.checkpoints.wait_until_durable()

    def raise_if_stop_requested(self) -> None:
        """Raise `Stopped` on every rank if any has a reason to stop. Call it on every rank."""
        self.stop.raise_if_requested(self.checkpoints.save_seconds)
