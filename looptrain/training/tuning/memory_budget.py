"""Finding the fastest settings that fit in memory, and keeping them in memory.json for a later start."""

import statistics
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS, Layout
from looptrain.batching.plan import Step
from looptrain.batching.tree import input_tokens, sort_by_prefix
from looptrain.config.schema import TrainConfig
from looptrain.data.example import Example
from looptrain.errors import InputError, LooptrainError
from looptrain.model.policy import Policy
from looptrain.rollouts.cache_budget import CacheBudget
from looptrain.runtime.device import Choice, configured
from looptrain.runtime.memory import free_bytes, reclaim_memory
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import local_shard
from looptrain.storage.files import read_json, write_json
from looptrain.terminal import warn
from looptrain.training.tuning.estimates import optimizer_bytes_per_weight
from looptrain.training.tuning.memory_remedies import listed_remedies, remedies_for_weights
from looptrain.training.tuning.memory_trials import (
    TrialLoss,
    activation_bytes_per_token,
    largest_batch,
    timed_trial,
)


@dataclass(frozen=True)
class Budget:
    tokens: int  # in one micro-batch
    recomputed_layers: int


@dataclass(frozen=True)
class MemoryRecord:
    budget: Budget
    compile: bool | None = None  # whether compiling was faster; None unless it was timed
    measured: bool = False  # the settings come from timing trials
    after_failure: bool = False  # memory ran out with a larger budget
    cache_bytes: int | None = None  # the most that the sampler's cache may take


def read_record(path: Path, conditions: list[Any]) -> MemoryRecord | None:
    """The record, if it can be read and was made under the same conditions."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = read_json(path)
        if stored["for"] == conditions:
            names = "compile", "measured", "after_failure", "cache_bytes"
            flags = {name: stored[name] for name in names if name in stored}
            # A run from a release that never compiled by itself goes on as it began.
            return MemoryRecord(Budget(**stored["budget"]), **{"compile": False} | flags)
    return None


def write_record(path: Path, conditions: list[Any], record: MemoryRecord) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"for": conditions, **asdict(record)})


_USABLE_SHARE = 0.8  # of free memory; the rest is for the loss, temporaries and fragmentation
_DENSE_MASK_TOKENS = 2048  # the limit for flat packing, whose mask grows with the square of the length


class MemoryBudget:
    def __init__(
        self,
        policy: Policy,
        trial_loss: TrialLoss,
        settings: TrainConfig,
        processes: Processes,
        longest: Example,
        group_tokens: int,
        max_step_tokens: int,
        record_path: Path,
    ) -> None:
        self._policy, self._settings, self._processes = policy, settings, processes
        self.trial_loss = trial_loss
        self._longest, self._longest_tokens = longest, max(len(input_tokens(longest)), group_tokens)
        self._max_step_tokens, self._record_path = max_step_tokens, record_path
        self._layers = len(policy.layers)
        self._measured = False
        self.budget = Budget(0, 0)
        self.is_recorded = False  # the budget comes from an earlier start on this hardware
        self.compile: bool | None = None  # whether compiling was faster; None unless it was timed
        self._cache: CacheBudget | None = None
        self._recorded_cache_bytes: int | None = None
        self.seconds_per_token = 0.0  # in the latest trial of the largest micro-batch

    @property
    def layout(self) -> Layout:
        steps = self._settings.gradient_accumulation_steps
        at_least = 1 if steps == "auto" else steps
        return Layout(self._policy.packing, self.budget.tokens, at_least, self._processes.world_size)

    def choose(self, first_step: Step, resuming: bool) -> dict[str, Choice[Any]]:
        """Find a budget with which the largest possible micro-batch fits on every rank. A collective."""
        if self._settings.gradient_checkpointing is True and not self._layers:
            raise InputError(
                'train.gradient_checkpointing: this model does not support it. Set it to "auto".'
            )
        recorded, fastest = self._adopt_records(resuming), self._fastest(first_step)
        self._agree_on(recorded or self._estimated_to_fit(fastest))
        while not self.fits_largest_micro_batch():
            self.use(self._smaller(at_start=True))
        self._agree_on(self.budget)

        if recorded == self.budget:
            return self.choices("as recorded for this hardware", "as recorded for this hardware")
        is_usual = self.budget.tokens == fastest.tokens
        return self.choices("the usual size for this device" if is_usual else "the most that fits")

    def choices(self, why_tokens: str, why_layers: str | None = None) -> dict[str, Choice[Any]]:
        """The budget as the two settings that it decides, with a reason for each."""
        recomputed = self.budget.recomputed_layers
        why_layers = why_layers or ("memory demands it" if recomputed else "memory allows it")
        found = {
            "micro_batch_tokens": Choice[Any](self.budget.tokens, why_tokens),
            "gradient_checkpointing": Choice[Any](f"{recomputed} of {self._layers} layers", why_layers),
        }
        return {
            key: choice if getattr(self._settings, key) == "auto" else configured(choice.value)
            for key, choice in found.items()
        }

    def cache_budget(self) -> CacheBudget:
        """The sampler's share. Its cache stays between steps only in memory that training leaves unused."""
        policy, training = self._policy, self._training_bytes(with_gradients=True)
        self._cache = cache = CacheBudget.for_device(policy.device, self._processes.is_sharded, training)
        cache.limit = self._recorded_cache_bytes or cache.limit
        cache.on_shrink = partial(self.write_record, after_failure=True)
        if cache.spare and not self._processes.is_sharded:
            per_token = activation_bytes_per_token(policy, self.trial_loss, self._longest)
            cache.spare = int(self._room() - self._activation_bytes(self.budget, per_token))
        return cache

    def make_room(self, growth: float) -> None:
        """Lower the budget if activations this many times as large would not fit. A collective."""
        self._agree_on(self._estimated_to_fit(self.budget, growth))

    def fits(self, tokens: int) -> bool:
        """Whether larger micro-batches would fit too, without recomputing more layers. A collective."""
        before, larger = self.budget, replace(self.budget, tokens=tokens)
        # Under FSDP, a rank that ran out of memory in a trial would leave the others waiting.
        if self._processes.is_sharded or self._processes.any_rank(self._estimated_to_fit(larger) != larger):
            return False
        self.use(larger)
        fails = self._processes.any_rank(not self.fits_largest_micro_batch())
        self.use(before)
        return not fails

    def fits_largest_micro_batch(self) -> bool:
        """Run forward and backward on the largest micro-batch that the current budget allows."""
        batch = largest_batch(
            self._policy, self.layout, self._longest, self._longest_tokens, self._max_step_tokens
        )
        seconds = timed_trial(
            self._policy, self.trial_loss, batch, self._training_bytes(with_gradients=False)
        )
        if seconds is not None:
            self.seconds_per_token = seconds / batch.size
            return True
        if self._processes.is_sharded:  # the other ranks are waiting in a collective, so this raises
            self.shrink(batch.size)
        reclaim_memory(self._policy.device)
        return False

    def keep_measured(self, tokens: int | None = None, compile: bool | None = None) -> None:
        """Use what the timing trials found, and record it for the next start."""
        self.use(replace(self.budget, tokens=tokens or self.budget.tokens))
        self.compile, self._measured = compile, True

    def shrink(self, failed_tokens: int) -> None:
        """Lower the budget after running out of memory. With other ranks no retry can work: it raises."""
        self._policy.zero_grad()
        if self._cache:
            self._cache.spare = 0
            self._cache.release()
        reclaim_memory(self._policy.device)
        # Start from the size that failed. The budget may be far above it, and would take many steps down.
        tokens = min(self.budget.tokens, max(failed_tokens, self._longest_tokens))
        self.budget = replace(self.budget, tokens=tokens)
        self.use(self._smaller(at_start=False))
        self.write_record(after_failure=True)
        tokens, layers = self.budget.tokens, self.budget.recomputed_layers
        setting = f"micro-batches of {tokens} tokens, with {layers} layers recomputed"
        if self._processes.world_size > 1:
            raise LooptrainError(
                f"Rank {self._processes.rank} ran out of memory. Start it again: it will use {setting}."
            )
        warn(f"out of memory: the step is repeated in {setting}.")

    def write_record(self, after_failure: bool = False) -> None:
        cache_bytes = self._cache.limit if self._cache else self._recorded_cache_bytes
        record = MemoryRecord(self.budget, self.compile, self._measured, after_failure, cache_bytes)
        write_record(self._record_path, self._conditions(), record)

    def _adopt_records(self, resuming: bool) -> Budget | None:
        """Take over what an earlier start found. Returns its budget, if there was one. A collective."""
        own = read_record(self._record_path, self._conditions())
        if own and not (resuming or own.after_failure or own.measured):
            own = None  # a new run chooses again, since more memory may be free now
        # Machines without a shared folder have a record each, and only one may know that memory ran out.
        records = [record for record in self._processes.all_gather(own) if record]
        self.is_recorded = bool(records)
        self.compile = next((record.compile for record in records if record.compile is not None), None)
        self._recorded_cache_bytes = own.cache_bytes if own else None
        self._measured = any(record.measured for record in records)
        return _smallest([record.budget for record in records]) if records else None

    def _conditions(self) -> list[Any]:
        """All that the budget depends on. A record that was made under other conditions is ignored."""
        policy, settings = self._policy, self._settings
        return [
            torch.cuda.get_device_name(policy.device) if policy.device.type == "cuda" else policy.device.type,
            str(policy.dtype),
            sum(weight.numel() * weight.element_size() for weight in policy.parameters()),
            self._processes.world_size,
            settings.sharding,
            policy.packing,
            self._longest_tokens,
            settings.micro_batch_tokens,
            settings.gradient_checkpointing,
        ]

    def _fastest(self, step: Step) -> Budget:
        """The budget to use if memory were no limit."""
        policy = self._policy
        layers = self._layers if self._settings.gradient_checkpointing is True else 0
        if self._settings.micro_batch_tokens != "auto":
            return Budget(self._settings.micro_batch_tokens, layers)
        tokens = DEFAULT_MICRO_BATCH_TOKENS[policy.device.type]
        if policy.packing == "tree":
            # Each micro-batch computes the shared prefix again, so a long prefix calls for larger ones.
            tokens = max(tokens, 4 * int(statistics.median(sort_by_prefix(step.examples)[1])))
        elif policy.packing == "flat" and policy.model.config._attn_implementation != "flash_attention_2":
            tokens = min(tokens, _DENSE_MASK_TOKENS)
        return Budget(tokens, layers)

    def _estimated_to_fit(self, budget: Budget, growth: float = 1) -> Budget:
        """Lower a budget until it should fit. A trial is not enough: a CPU process is killed, not refused."""
        per_token = growth * activation_bytes_per_token(self._policy, self.trial_loss, self._longest)
        room = self._room()
        while True:
            fits = self._activation_bytes(budget, per_token) <= room
            if fits or (smaller := self._next_smaller(budget, at_start=True)) is None:
                return budget
            budget = smaller

    def _room(self) -> float:
        """The bytes that activations may take."""
        return _USABLE_SHARE * free_bytes(self._policy.device) - self._training_bytes(with_gradients=True)

    def _activation_bytes(self, budget: Budget, per_token: float) -> float:
        # Two layers more than are kept: one is being recomputed, and the inputs of all are stored.
        kept_share = min(1, (self._layers - budget.recomputed_layers + 2) / (self._layers or 1))
        return max(budget.tokens, self._longest_tokens) * per_token * kept_share

    def _training_bytes(self, with_gradients: bool) -> int:
        """What training will allocate besides activations: the optimizer's state, and DDP's buckets."""
        trained = sum(local_shard(each).numel() for each in self._policy.parameters() if each.requires_grad)
        has_buckets = self._processes.world_size > 1 and not self._processes.is_sharded
        state = optimizer_bytes_per_weight(self._settings.optimizer, self._policy.device.type)
        return trained * (state + 4 * has_buckets + 4 * with_gradients)

    def _next_smaller(self, budget: Budget, at_start: bool) -> Budget | None:
        """The next budget to try. Smaller micro-batches come first, since recomputing costs more time."""
        may_shorten = self._settings.micro_batch_tokens == "auto" or not at_start
        if may_shorten and budget.tokens > self._longest_tokens:
            return replace(budget, tokens=max(self._longest_tokens, budget.tokens * 2 // 3))
        if self._settings.gradient_checkpointing == "auto" and budget.recomputed_layers < self._layers:
            more = budget.recomputed_layers + max(1, self._layers // 6)
            return replace(budget, recomputed_layers=min(self._layers, more))
        return None

    def _smaller(self, at_start: bool) -> Budget:
        """The next budget to try. Where none is left, raises an InputError with the remedies."""
        if smaller := self._next_smaller(self.budget, at_start):
            return smaller
        device, is_quantized = self._policy.device, getattr(self._policy.model, "is_quantized", False)
        has_lora = hasattr(self._policy.model, "peft_config")
        remedies = {
            'set train.micro_batch_tokens = "auto"': self.budget.tokens > self._longest_tokens,
            'set train.gradient_checkpointing = "auto"': self.budget.recomputed_layers < self._layers,
            "lower data.max_length": True,
        } | remedies_for_weights(has_lora, is_quantized, self._settings, device)
        tokens = max(self.budget.tokens, self._longest_tokens)
        raise InputError(
            f"A micro-batch of {tokens} tokens does not fit on {device}. {listed_remedies(remedies)}"
        )

    def _agree_on(self, budget: Budget) -> None:
        self.use(_smallest(self._processes.all_gather(budget)))

    def use(self, budget: Budget) -> None:
        self.budget = budget
        self._policy.layers.recomputed = budget.recomputed_layers


def _smallest(budgets: list[Budget]) -> Budget:
    """The budget that needs no more memory than any of these."""
    return Budget(min(each.tokens for each in budgets), max(each.recomputed_layers for each in budgets))
