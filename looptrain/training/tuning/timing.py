"""Chooses `micro_batch_tokens` and `compile` by timing them, if the run is long enough to gain from it."""

from collections.abc import Callable
from dataclasses import replace

import torch

from looptrain.batching.collators import Batch, batches_for_rank
from looptrain.batching.plan import Step
from looptrain.kernels.compilation import missing_compiler
from looptrain.model.policy import COMPILED
from looptrain.runtime.device import Choice, configured, now
from looptrain.runtime.torch_settings import using_random_state
from looptrain.terminal import say
from looptrain.training.tuning.memory_budget import RECORDED, MemoryBudget

# The micro-batch sizes to try, as multiples of the default. On a CPU the default is already the fastest.
SIZE_FACTORS = {"cpu": (), "mps": (0.5, 2), "cuda": (0.25, 0.5, 2, 4)}
_LIKELY_GAIN = 0.1  # a trial runs only if it costs less than this share of the run's remaining time
_COMPILE_SECONDS = 90  # about what compiling takes when nothing is cached
_CLEARLY_FASTER = 0.97  # a candidate must beat the default by this factor, or the difference may be noise
_COMPILED_GROWTH = 1.3  # compiled layers keep up to this many times the activations of the fused ones
_TIMED_MICRO_BATCHES, _REPEATS = 2, 2
_TOO_SHORT = "the run is too short to gain from it"
_TILED = "layers that run in tiles, to save memory, are not compiled"


class TimingTrials:
    """Every rank runs the same trials on the step's examples, and the slowest rank's time counts."""

    def __init__(self, memory: MemoryBudget, step: Step, steps_left: int) -> None:
        self.memory, self.policy, self.processes = memory, memory.policy, memory.processes
        self.step, self.steps_left = step, steps_left
        self.fault: str | None = None  # the cause, if compiling was tried and failed

    def tune(self, probe: Callable[[], str | None]) -> Choice[bool]:
        """Switch to the fastest settings, and return whether those compile. `probe` gives their fault."""
        with using_random_state(self.policy.device):
            self._choose_size()
            eager_budget = self.memory.budget
            compile = self._choose_compile(probe)
        if not compile.value:
            self.memory.use(eager_budget)
        elif self.memory.budget != eager_budget:
            self.memory.why_tokens = "the most that fits with compiled layers"
        return compile

    def _choose_size(self) -> None:
        memory, factors = self.memory, SIZE_FACTORS[self.policy.device.type]
        if memory.settings.micro_batch_tokens != "auto" or memory.is_recorded or not factors:
            return
        default = memory.budget.tokens
        count = len(self._batches(default))
        sizes = {count: default}  # by number of micro-batches, since equal numbers give equal layouts
        for tokens in sorted((int(default * each) for each in factors), key=lambda size: abs(size - default)):
            sizes.setdefault(len(self._batches(tokens)), tokens)
        step_seconds = self._rough_step_seconds()
        cost = len(sizes) * _REPEATS * step_seconds * min(1, _TIMED_MICRO_BATCHES / count)
        if len(sizes) == 1 or not self._is_worth(cost, step_seconds):
            return
        seconds = {size: self._time(size) for size in sizes.values() if size <= default or memory.fits(size)}
        best = min(seconds, key=lambda size: seconds[size] * (_CLEARLY_FASTER if size == default else 1))
        memory.use(memory.budget._replace(tokens=best))
        times = ", ".join(f"{size}: {seconds[size]:.3g} s" for size in sorted(seconds))
        memory.why_tokens, memory.is_timed = f"timed for a step at {times}", True

    def _choose_compile(self, probe: Callable[[], str | None]) -> Choice[bool]:
        memory, eager_seconds = self.memory, None
        if memory.settings.compile != "auto":
            choice = configured(memory.settings.compile)
        elif memory.budget.tiling:
            choice = Choice(False, _TILED)
        elif memory.compile is not None:
            choice = Choice(memory.compile, RECORDED)
        elif self._is_worth(_COMPILE_SECONDS, self._rough_step_seconds()):
            eager_seconds = self._time(memory.budget.tokens)
            choice = Choice(self._is_worth(_COMPILE_SECONDS, eager_seconds), _TOO_SHORT)
        else:
            choice = Choice(False, _TOO_SHORT)
        if choice.value and (fault := self._turn_compilation_on(probe)):
            self.fault = fault
            return Choice(False, fault)
        if not choice.value or eager_seconds is None:
            return choice
        compiled_seconds = self._time(memory.budget.tokens)
        is_faster = compiled_seconds < _CLEARLY_FASTER * eager_seconds
        self._use_compilation(is_faster)
        memory.compile, memory.is_timed = is_faster, True
        times = f"a step took {compiled_seconds:.3g} s compiled and {eager_seconds:.3g} s eagerly"
        return Choice(is_faster, times)

    def _turn_compilation_on(self, probe: Callable[[], str | None]) -> str | None:
        """Compile and probe the layers. If that fails, leave compilation off and return the cause."""
        fault = self._first_of_any_rank(missing_compiler(self.policy.device))
        if not self.policy.layers:
            fault = "looptrain cannot find this model's decoder layers"
        if fault:
            return fault
        self.memory.allow_growth(_COMPILED_GROWTH)
        if self.memory.budget.tiling:
            return _TILED
        say("Compiling the layers. This can take a minute or two, and is cached for the next run.")
        torch.compiler.reset()  # graphs from an earlier run in this process would count against its limit
        self._use_compilation(True)
        # The compiler tunes its kernels for the first size that it sees, so the largest comes first.
        fault = self.policy.fault_of(
            lambda: None if self.memory.fits_largest_micro_batch() else "the compiled layers need more memory"
        )
        fault = self._first_of_any_rank(fault) or probe()
        self._use_compilation(not fault)
        return fault

    def _use_compilation(self, on: bool) -> None:
        others = [path for path in self.policy.paths if path != COMPILED]
        self.policy.use_paths([*others, COMPILED] if on else others)

    def _first_of_any_rank(self, fault: str | None) -> str | None:
        return next(filter(None, self.processes.all_gather(fault)), None)

    def _is_worth(self, cost: float, step_seconds: float) -> bool:
        return _LIKELY_GAIN * step_seconds * self.steps_left > cost

    def _rough_step_seconds(self) -> float:
        """A step's time, estimated from the memory trial so that a short run needs no trial of its own."""
        tokens = sum(batch.size for batch in self._batches(self.memory.budget.tokens))
        return max(self.processes.all_gather(self.memory.seconds_per_token * tokens))

    def _batches(self, tokens: int) -> list[Batch]:
        layout = replace(self.memory.layout, max_tokens=tokens)
        return batches_for_rank(self.step.groups, layout, self.processes.rank)

    def _time(self, tokens: int) -> float:
        """The seconds for a step in micro-batches of this size, scaled up from its first few."""
        batches, times = self._batches(tokens), []
        for _ in range(_REPEATS):  # the first time is slower, since this size's kernels and memory are new
            started = now(self.policy.device)
            for batch in batches[:_TIMED_MICRO_BATCHES]:
                self.memory.trial_loss(self.policy, batch).backward()
            times.append(now(self.policy.device) - started)
            self.policy.zero_grad()
        sizes = [batch.size for batch in batches]
        return max(self.processes.all_gather(min(times) * sum(sizes) / sum(sizes[:_TIMED_MICRO_BATCHES])))
