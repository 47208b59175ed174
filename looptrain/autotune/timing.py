"""`auto` by measurement: time the candidates for `micro_batch_tokens` and `compile`, where that can pay."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from looptrain.autotune.memory_budget import MemoryBudget
from looptrain.batching.collators import Batch, collate
from looptrain.batching.step import Step
from looptrain.config.schema import TrainConfig
from looptrain.errors import LooptrainError, cause_of
from looptrain.kernels.compilation import missing_compiler
from looptrain.model.policy import COMPILED, Policy
from looptrain.runtime.device import Choice, configured, now
from looptrain.runtime.memory import is_out_of_memory
from looptrain.runtime.processes import Processes
from looptrain.runtime.torch_settings import using_random_state
from looptrain.terminal import say

# Sizes of pass to try, as multiples of the first guess. A CPU's was measured, and larger ones cost memory.
SIZE_FACTORS = {"cpu": (), "mps": (0.5, 2), "cuda": (0.25, 0.5, 2, 4)}
_LIKELY_GAIN = 0.1  # of a run's time; a trial is made only where this much would repay it
_COMPILE_SECONDS = 90  # about what compiling a layer takes, before anything is cached
_CLEARLY_FASTER = 0.97  # closer times are noise, and the first guess stays
_TIMED_PASSES, _REPEATS = 2, 2


@dataclass(frozen=True)
class Tuned:
    choices: dict[str, Choice[Any]]
    fallbacks: dict[str, str]


@dataclass
class TimingTrials:
    """Its methods are collectives: every rank makes the same trials, and the slowest one's time counts."""

    policy: Policy
    memory: MemoryBudget
    processes: Processes
    settings: TrainConfig
    step: Step  # the examples that are timed
    steps_left: int
    compilation_fault: Callable[[], str | None]

    def tune(self) -> Tuned:
        """Leave the objective and the memory's budget at the fastest setting."""
        with using_random_state(self.policy.device):
            size = self._choose_size()
            compile, fault = self._choose_compile()
        return Tuned(size | {"compile": compile}, {COMPILED: fault} if fault else {})

    def _choose_size(self) -> dict[str, Choice[Any]]:
        memory, factors = self.memory, SIZE_FACTORS[self.policy.device.type]
        if self.settings.micro_batch_tokens != "auto" or memory.is_recorded or not factors:
            return {}
        first = memory.budget.tokens
        sizes = {len(self._passes(first)): first}  # sizes that give as many passes lay the step out alike
        for tokens in sorted((int(first * factor) for factor in factors), key=lambda each: abs(each - first)):
            sizes.setdefault(len(self._passes(tokens)), tokens)
        step_seconds = self._rough_step_seconds()
        cost = len(sizes) * _REPEATS * step_seconds * min(1, _TIMED_PASSES / len(self._passes(first)))
        if len(sizes) == 1 or not self._repays(cost, step_seconds):
            return {}
        seconds = {
            tokens: self._time(tokens) for tokens in sizes.values() if tokens <= first or memory.fits(tokens)
        }
        best = min(seconds, key=lambda tokens: seconds[tokens] * (_CLEARLY_FASTER if tokens == first else 1))
        memory.keep_measured(tokens=best)
        times = ", ".join(f"{tokens}: {seconds[tokens]:.3g} s" for tokens in sorted(seconds))
        return {"micro_batch_tokens": Choice(best, f"timed for a step at {times}")}

    def _choose_compile(self) -> tuple[Choice[bool], str | None]:
        """Also why compilation failed, where it did."""
        memory, eager_seconds = self.memory, None
        if self.settings.compile is False:
            return configured(False), None
        if self.settings.compile is True:
            choice = configured(True)
        elif memory.is_recorded:
            choice = Choice(memory.compile, "as recorded for this hardware")
        elif self._repays(_COMPILE_SECONDS, self._rough_step_seconds()):
            eager_seconds = self._time(memory.budget.tokens)
            choice = Choice(self._repays(_COMPILE_SECONDS, eager_seconds), "the run is too short to repay it")
        else:
            choice = Choice(False, "the run is too short to repay it")
        if not choice.value:
            return choice, None
        if fault := self._turn_compilation_on():
            return Choice(False, fault), fault
        if eager_seconds is None:
            return choice, None
        compiled_seconds = self._time(memory.budget.tokens)
        pays = compiled_seconds < _CLEARLY_FASTER * eager_seconds
        self._use_compilation(pays)
        memory.keep_measured(compile=pays)
        return Choice(
            pays, f"a step took {compiled_seconds:.3g} s compiled and {eager_seconds:.3g} s eagerly"
        ), None

    def _turn_compilation_on(self) -> str | None:
        """Returns what is wrong, where it is left off."""
        fault = self._on_any_rank(missing_compiler(self.policy.device))
        if not self.policy.layers:
            fault = "this model's layers are not of a kind that looptrain can find"
        if fault:
            return fault
        say("Compiling the layers. This can take a minute or two, and is cached for the next run.")
        torch.compiler.reset()  # an earlier run's graphs would count against the compiler's limit
        self._use_compilation(True)
        try:
            # The compiler tunes its kernels for the first size that it sees, so the largest pass comes first.
            fault = None if self.memory.fits_largest_micro_batch() else "the compiled layers need more memory"
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, LooptrainError):
                raise
            self.policy.abandon_pass()
            fault = f"it raised {cause_of(error)}"
        fault = self._on_any_rank(fault) or self.compilation_fault()
        self._use_compilation(not fault)
        return fault

    def _use_compilation(self, on: bool) -> None:
        self.policy.use_paths([path for path in self.policy.paths if path != COMPILED] + [COMPILED] * on)

    def _on_any_rank(self, fault: str | None) -> str | None:
        return next(filter(None, self.processes.all_gather(fault)), None)

    def _repays(self, cost: float, step_seconds: float) -> bool:
        return _LIKELY_GAIN * step_seconds * self.steps_left > cost

    def _rough_step_seconds(self) -> float:
        """From the trial of the worst pass, so that a short run pays nothing to learn that it is short."""
        tokens = sum(batch.size for batch in self._passes(self.memory.budget.tokens))
        return max(self.processes.all_gather(self.memory.seconds_per_token * tokens))

    def _passes(self, tokens: int) -> list[Batch]:
        layout = replace(self.memory.layout, max_tokens=tokens)
        return [
            collate(each, layout.packing) for each in layout.split(self.step.examples)[self.processes.rank]
        ]

    def _time(self, tokens: int) -> float:
        """The seconds for a step in passes of this size, scaled up from its first few."""
        batches, times = self._passes(tokens), []
        for _ in range(_REPEATS):  # the first also pays for kernels and memory that are new to this size
            started = now(self.policy.device)
            for batch in batches[:_TIMED_PASSES]:
                self.policy(batch.to(self.policy.device)).total.backward()
            times.append(now(self.policy.device) - started)
            self.policy.zero_grad()
        sizes = [batch.size for batch in batches]
        return max(self.processes.all_gather(min(times) * sum(sizes) / sum(sizes[:_TIMED_PASSES])))
