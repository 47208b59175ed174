"""Finds the micro-batch size and the savings with which a step fits, by estimates and trial passes.

The result is kept in the run folder's memory.json, so that a later start uses the same.
"""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import Batch, collate
from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS, Layout
from looptrain.batching.plan import Step
from looptrain.batching.tree import input_tokens, sort_by_prefix
from looptrain.config.schema import TrainConfig
from looptrain.data.example import Example, PlacedImages, images_within
from looptrain.errors import InputError, LooptrainError
from looptrain.kernels.attention.varlen import most_keys
from looptrain.kernels.four_bit import FourBitTensor
from looptrain.model.policy import ATTENTION_KERNELS, Policy
from looptrain.model.probes import use_savings
from looptrain.rollouts.sampler import CacheBudget
from looptrain.runtime.device import Choice, configured, now
from looptrain.runtime.memory import free_bytes, reclaim_memory, unless_out_of_memory
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import local_shard
from looptrain.storage.files import read_json, write_json
from looptrain.terminal import warn
from looptrain.training.tuning.advice import advice
from looptrain.training.tuning.footprint import Footprint, optimizer_bytes_per_weight
from looptrain.training.tuning.savings import OF_ACTIVATIONS, Savings

# The method's loss on a batch of ungrouped, unprepared examples: a scalar to differentiate.
TrialLoss = Callable[[Policy, Batch], Tensor]
RECORDED = "as recorded for this hardware"
_RECORDED_KEYS = "tokens", "recomputed_layers", "tiling", "offload"
_USABLE_SHARE = 0.8  # the share of free memory for activations; the rest is headroom
_DENSE_MASK_TOKENS = 2048  # the limit for flat packing, whose mask grows with the square of the length


class Budget(NamedTuple):
    tokens: int  # the most tokens in one micro-batch
    checkpointed_layers: int
    tiling: bool = False
    offload: bool = False

    def __str__(self) -> str:
        layers = f"gradient checkpointing in {self.checkpointed_layers} layers"
        others = [name for name in ("tiling", "offload") if getattr(self, name)]
        return f"micro-batches of {self.tokens} tokens, with {' and '.join([layers, *others])}"


@dataclass
class MemoryBudget:
    """The budget in use, and the search for one that fits."""

    policy: Policy
    trial_loss: TrialLoss
    footprint: Footprint
    processes: Processes
    longest: Example
    min_tokens: int  # the size of the largest example or pair, which cannot be split
    max_step_tokens: int
    record_path: Path

    budget: Budget = Budget(0, 0)
    why_tokens: str = "the usual size for this device, or else the most that fits"
    is_recorded: bool = False  # the budget comes from an earlier start on this hardware
    is_timed: bool = False  # the settings come from timing trials
    compile: bool | None = None  # whether compiling was faster; None unless it was timed
    seconds_per_token: float = 0.0  # in the latest trial of the largest micro-batch
    _cache: CacheBudget | None = None
    _recorded_cache_bytes: int | None = None

    @property
    def settings(self) -> TrainConfig:
        return self.footprint.config.train

    @property
    def layout(self) -> Layout:
        steps = self.settings.gradient_accumulation_steps
        at_least = 1 if steps == "auto" else steps
        return Layout(self.policy.packing, self.budget.tokens, at_least, self.processes.world_size)

    def use(self, budget: Budget) -> None:
        """Under FSDP, call it on every rank."""
        self.budget = budget
        self.policy.layers.checkpointed = budget.checkpointed_layers
        embedding = budget.offload and self.footprint.host_table > 0
        any_rank = self.processes.any_rank if self.processes.is_sharded else bool
        use_savings(self.policy, budget.tiling, budget.offload, embedding, self.longest, any_rank)

    def choose(self, first_step: Step, resuming: bool) -> None:
        """Find a budget with which the largest micro-batch fits on every rank. Call it on every rank."""
        given = self.footprint.given_savings.names
        if not self.policy.layers and given and given[0] in OF_ACTIVATIONS:
            raise InputError(f'train.{given[0]}: this model cannot use it. Set it to "auto".')
        recorded = self._adopt_records(resuming)
        self._agree_on(recorded or self._estimated_to_fit(self._fastest(first_step)))
        while not self.fits_largest_micro_batch():
            self.use(self._smaller(at_start=True))
        self._agree_on(self.budget)
        if recorded == self.budget:
            self.why_tokens = RECORDED

    def choices(self) -> dict[str, Choice[Any]]:
        """The budget as the settings that it decides, with a reason for each."""
        (tokens, layers, _, offload), why = self.budget, "only as far as memory and the other settings demand"
        found: dict[str, Choice[Any]] = {
            "micro_batch_tokens": Choice(tokens, self.why_tokens),
            "gradient_checkpointing": Choice(f"{layers} of {len(self.policy.layers)} layers", why),
            "tiling": Choice(self.policy.layers.tiles.is_on, why),
            "offload": Choice(offload, why),
        }
        return {
            key: choice if getattr(self.settings, key) == "auto" else configured(choice.value)
            for key, choice in found.items()
        }

    def cache_budget(self) -> CacheBudget:
        """The memory for the sampler's cache. It is kept between steps only if training leaves space."""
        training = self._training_bytes(with_gradients=True)
        is_divided = self.processes.is_sharded or self.processes.offloads_weights
        self._cache = cache = CacheBudget.for_device(self.policy.device, is_divided, training)
        # If memory is short and only evaluations generate, they must not raise the run's peak.
        samples = self.footprint.config.method.sampled_tokens
        if cache.spare and self.budget.checkpointed_layers and not samples:
            cache.spare = 0
            if self.budget.offload:
                cache.limit = min(cache.limit, int(self._pass_bytes(self.budget)) // 2)
        cache.limit = self._recorded_cache_bytes or cache.limit
        cache.on_shrink = partial(self.write_record, after_failure=True)
        if cache.spare and not is_divided:
            cache.spare = int(self._bytes_for_passes() - self._pass_bytes(self.budget))
        return cache

    def allow_growth(self, factor: float) -> None:
        """Lower the budget until activations `factor` times as large would fit. Call it on every rank."""
        self._agree_on(self._estimated_to_fit(self.budget, factor))

    def fits(self, tokens: int) -> bool:
        """Whether larger micro-batches fit too, without more checkpointing. Call it on every rank."""
        before, larger = self.budget, self.budget._replace(tokens=tokens)
        # Under FSDP, a rank that ran out of memory in a trial would leave the others waiting.
        if self.processes.is_sharded or self.processes.any_rank(self._estimated_to_fit(larger) != larger):
            return False
        self.use(larger)
        fails = self.processes.any_rank(not self.fits_largest_micro_batch())
        self.use(before)
        return not fails

    def fits_largest_micro_batch(self) -> bool:
        """Run forward and backward on the largest micro-batch that the current budget allows."""
        batch = self._largest_batch()
        seconds = unless_out_of_memory(partial(self._time_trial, batch))
        self.policy.zero_grad()
        if seconds is not None:
            self.seconds_per_token = seconds / batch.size
            return True
        if self.processes.is_sharded:  # the other ranks are waiting for this one, so this raises
            self.shrink(batch.size)
        reclaim_memory(self.policy.device)
        return False

    def shrink(self, failed_tokens: int) -> None:
        """Lower the budget after running out of memory. With several ranks, record it and raise."""
        self.policy.zero_grad()
        if self._cache:
            self._cache.spare = 0
            self._cache.release()
        reclaim_memory(self.policy.device)
        # Start from the size that failed. The budget may be far above it, and would take many steps down.
        tokens = min(self.budget.tokens, max(failed_tokens, self.min_tokens))
        self.budget = self.budget._replace(tokens=tokens)
        self.budget = self._smaller(at_start=False)
        self.write_record(after_failure=True)
        if self.processes.world_size > 1:
            rank = self.processes.rank
            raise LooptrainError(f"Rank {rank} ran out of memory. Start it again: it will use {self.budget}.")
        self.use(self.budget)
        warn(f"out of memory: the step is repeated in {self.budget}.")

    def write_record(self, after_failure: bool = False) -> None:
        record = {
            "for": self._conditions(),
            "budget": dict(zip(_RECORDED_KEYS, self.budget, strict=True)),
            "compile": self.compile,
            "measured": self.is_timed,
            "after_failure": after_failure,  # memory ran out with a larger budget
            "cache_bytes": self._cache.limit if self._cache else self._recorded_cache_bytes,
        }
        self.record_path.parent.mkdir(parents=True, exist_ok=True)
        write_json(self.record_path, record)

    def _adopt_records(self, resuming: bool) -> Budget | None:
        """Take over what an earlier start found, if it still applies. Returns its budget."""
        own = None
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = read_json(self.record_path)
            budget = Budget(*(record["budget"][key] for key in _RECORDED_KEYS if key in record["budget"]))
            # Otherwise a new run chooses again, since more memory may be free now.
            is_wanted = resuming or record.get("after_failure") or record.get("measured")
            if is_wanted and record["for"] == self._conditions():
                # A record without `compile` is of a run that began uncompiled, and so it stays.
                own = budget, record.get("measured"), record.get("compile", False)
                self._recorded_cache_bytes = record.get("cache_bytes")
        # Without a shared folder each machine has its own record, and maybe just one ran out of memory.
        if not (records := list(filter(None, self.processes.all_gather(own)))):
            return None
        budgets, timed, compiled = zip(*records, strict=True)
        self.is_recorded, self.is_timed = True, any(timed)
        self.compile = next((each for each in compiled if each is not None), None)
        return _smallest(budgets)

    def _conditions(self) -> list[Any]:
        """All that the budget depends on. A record that was made under other conditions is ignored."""
        policy, settings = self.policy, self.settings
        return [
            torch.cuda.get_device_name(policy.device) if policy.device.type == "cuda" else policy.device.type,
            str(policy.dtype),
            sum(weight.numel() * weight.element_size() for weight in policy.parameters()),
            self.processes.world_size,
            "fsdp" if self.processes.is_sharded else "none",
            policy.packing,
            self.min_tokens,
            settings.micro_batch_tokens,
            settings.gradient_checkpointing,
            *([key, value] for key in ("tiling", "offload") if (value := getattr(settings, key)) != "auto"),
            *(["offload_weights"] if self.processes.offloads_weights else []),
        ]

    def _fastest(self, step: Step) -> Budget:
        """The budget to use if memory were no limit."""
        policy, given = self.policy, self.footprint.given_savings
        saving = len(policy.layers) if given.gradient_checkpointing else 0, given.tiling, given.offload
        if self.settings.micro_batch_tokens != "auto":
            return Budget(self.settings.micro_batch_tokens, *saving)
        tokens = DEFAULT_MICRO_BATCH_TOKENS[policy.device.type]
        if policy.packing == "tree":
            # Each micro-batch computes the shared prefix again, so a long prefix calls for larger ones.
            tokens = max(tokens, 4 * int(statistics.median(sort_by_prefix(step.examples)[1])))
        elif policy.packing == "flat" and policy.model.config._attn_implementation != "flash_attention_2":
            tokens = min(tokens, _DENSE_MASK_TOKENS)
        return Budget(tokens, *saving)

    def _savings(self, budget: Budget) -> Savings:
        is_checkpointed = budget.checkpointed_layers == len(self.policy.layers)
        of_weights = self.processes.is_sharded, self.processes.offloads_weights
        return Savings(is_checkpointed, budget.tiling, budget.offload, *of_weights)

    def _estimated_to_fit(self, budget: Budget, growth: float = 1) -> Budget:
        """Lower a budget until it should fit. A trial is not enough, since a CPU process is just killed."""
        available = self._bytes_for_passes()
        while True:
            fits = growth * self._pass_bytes(budget) <= available
            if fits or (smaller := self._next_smaller(budget, at_start=True)) is None:
                return budget
            # Where a trial can fail safely, only that calls for the slowest savings.
            can_try = self.policy.device.type == "cuda" and not self.processes.is_sharded
            if can_try and (smaller.tiling, smaller.offload) != (budget.tiling, budget.offload):
                return budget
            budget = smaller

    def _bytes_for_passes(self) -> float:
        """The memory for activations. From here on, their estimate rests on what a real pass saves."""
        if self.footprint.measured is None:
            self.footprint.measured = activation_bytes_per_token(self.policy, self.trial_loss, self.longest)
        return _USABLE_SHARE * (free_bytes(self.policy.device) - self._training_bytes(with_gradients=True))

    def _pass_bytes(self, budget: Budget) -> float:
        footprint, tokens = self.footprint, max(budget.tokens, self.min_tokens)
        layers = min(budget.checkpointed_layers, footprint.layers)
        return footprint.pass_bytes(tokens, self._savings(budget), layers) + footprint.scratch_bytes(tokens)

    def _training_bytes(self, with_gradients: bool) -> int:
        """What training will allocate besides activations: the optimizer's state, and DDP's buckets."""
        per_weight = optimizer_bytes_per_weight(self.settings.optimizer, self.policy.device.type)
        if self.processes.world_size > 1 and not self.processes.is_sharded:
            per_weight += 4
        if with_gradients:
            per_weight += 4
        return per_weight * sum(
            local_shard(each).numel() for each in self.policy.parameters() if each.requires_grad
        )

    def _next_smaller(self, budget: Budget, at_start: bool) -> Budget | None:
        """The next budget to try. Smaller micro-batches come first, since checkpointing costs more time."""
        tokens, checkpointed, layers = budget.tokens, budget.checkpointed_layers, len(self.policy.layers)
        may_shorten = self.settings.micro_batch_tokens == "auto" or not at_start
        if may_shorten and tokens > self.min_tokens:
            return budget._replace(tokens=max(self.min_tokens, tokens * 2 // 3))
        if self.settings.gradient_checkpointing == "auto" and checkpointed < layers:
            return budget._replace(checkpointed_layers=min(layers, checkpointed + max(1, layers // 6)))
        footprint = self.footprint
        _, *steps = footprint.more_savings(self._savings(budget), ("tiling", "offload"))
        if not (steps and layers):
            return None
        # The weights that are offloaded have taken their memory already.
        on_host = footprint.host_bytes(max(tokens, self.min_tokens), steps[0]._replace(offload_weights=False))
        has_host_memory = on_host <= free_bytes(torch.device("cpu"))
        return budget._replace(tiling=steps[0].tiling, offload=steps[0].offload) if has_host_memory else None

    def _smaller(self, at_start: bool) -> Budget:
        """The next budget to try. If none is left, raises an InputError with the remedies."""
        if smaller := self._next_smaller(self.budget, at_start):
            return smaller
        tokens = max(self.budget.tokens, self.min_tokens)
        remedies = advice(self.footprint, self._savings(self.budget), tokens, self.min_tokens)
        raise InputError(f"A micro-batch of {tokens} tokens does not fit on {self.policy.device}. {remedies}")

    def _agree_on(self, budget: Budget) -> None:
        self.use(_smallest(self.processes.all_gather(budget)))

    def _largest_batch(self) -> Batch:
        """The largest micro-batch that the run can have: variants of the longest example, sharing nothing."""
        layout, longest, step_tokens = self.layout, self.longest, self.max_step_tokens
        length, vocabulary = len(input_tokens(longest)), self.policy.vocabulary_size
        share = min(step_tokens, step_tokens // (layout.min_micro_batches * layout.world_size) + length)
        copies, rest = divmod(max(self.min_tokens, min(layout.max_tokens, share)), length)
        lengths = [length] * copies + ([rest] if rest and layout.packing != "padded" else [])
        rows = [(longest.input_ids[: n + 1] + index) % vocabulary for index, n in enumerate(lengths)]
        if ATTENTION_KERNELS.keys() & self.policy.paths:
            # A GPU's kernel copies a prefix's keys for each branch. Add enough branches to reach its limit.
            branches = range(1, most_keys(sum(lengths)) // length + 2)
            rows += [np.r_[rows[0][:-2], (rows[0][-2:] + number) % vocabulary] for number in branches]
        # The variants that still begin as the longest example does have its images too.
        images = [longest.images if np.array_equal(row[:-2], rows[0][:-2]) else () for row in rows]
        return collate(list(map(trial_example, rows, images)), layout.packing)

    def _time_trial(self, batch: Batch) -> float:
        """The seconds for forward and backward, while gradients and the optimizer's memory are held too."""
        policy, device = self.policy, self.policy.device
        reserved = torch.empty(self._training_bytes(with_gradients=False), dtype=torch.uint8, device=device)
        for weight in policy.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        started = now(device)
        self.trial_loss(policy, batch).backward()
        del reserved
        return now(device) - started


def _smallest(budgets: Sequence[Budget]) -> Budget:
    """The budget that needs no more memory than any of these."""
    tokens, *savings = zip(*budgets, strict=True)
    return Budget(min(tokens), *map(max, savings))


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
