"""How large a pass may be and how many layers are recomputed: the fastest setting that fits."""

import statistics
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from looptrain.autotune.memory_estimate import optimizer_bytes_per_weight
from looptrain.autotune.memory_remedies import (
    listed_remedies,
    remedies_for_weights,
)
from looptrain.batching.collators import collate
from looptrain.batching.layout import DEFAULT_MICRO_BATCH_TOKENS, Layout, Packing
from looptrain.batching.step import Step
from looptrain.batching.tree import input_tokens, sort_by_prefix
from looptrain.config.schema import TrainConfig
from looptrain.data.example import Example
from looptrain.errors import InputError, LooptrainError
from looptrain.kernels.attention.flash import KEYS_PER_NODE
from looptrain.model.policy import FLASH, Policy
from looptrain.runtime.device import Choice, configured, now
from looptrain.runtime.memory import free_bytes, is_out_of_memory, reclaim_memory
from looptrain.runtime.processes import Processes
from looptrain.runtime.sharding import local_shard
from looptrain.storage.files import read_json, write_json
from looptrain.terminal import warn

_USABLE_SHARE = 0.8  # of free memory; the rest is for the loss, temporaries and fragmentation
_DENSE_MASK_TOKENS = 2048  # flat packing has a mask that grows with the square of the pass


@dataclass(frozen=True)
class Budget:
    tokens: int
    recomputed_layers: int


def _leanest(budgets: list[Budget]) -> Budget:
    return Budget(min(each.tokens for each in budgets), max(each.recomputed_layers for each in budgets))


class MemoryBudget:
    def __init__(
        self,
        policy: Policy,
        settings: TrainConfig,
        processes: Processes,
        packing: Packing,
        longest: Example,
        most_step_tokens: int,
        record: Path,
    ) -> None:
        self._policy, self._settings, self._processes = policy, settings, processes
        self._packing, self._longest, self._record = packing, longest, record
        self._layers = len(policy.layers)
        self._longest_tokens = len(input_tokens(longest))
        self._most_step_tokens = most_step_tokens
        self.budget = Budget(0, 0)
        self.is_recorded = False  # whether the choice comes from an earlier start on this hardware
        self.compile = False  # whether compiling was timed, and paid
        self.seconds_per_token = 0.0  # in the latest trial of the worst pass
        self._measured = False

    @property
    def layout(self) -> Layout:
        passes = self._settings.gradient_accumulation_steps
        return Layout(
            self._packing, self.budget.tokens, 1 if passes == "auto" else passes, self._processes.world_size
        )

    def choose(self, first_step: Step, resuming: bool) -> dict[str, Choice[Any]]:
        """Settle on a budget that has survived the worst pass that the run can have."""
        if self._settings.gradient_checkpointing is True and not self._layers:
            raise InputError(
                'train.gradient_checkpointing: this model does not support it. Set it to "auto".'
            )
        # Where machines share no folder, only the one that ran out of memory has the smaller figure.
        records = [each for each in self._processes.all_gather(self._recorded(resuming)) if each]
        recorded = _leanest([Budget(**each["budget"]) for each in records]) if records else None
        self.is_recorded, self.compile = bool(records), any(each.get("compile") for each in records)
        self._measured = any(each.get("measured") for each in records)
        fastest = self._fastest(first_step)
        self._agree_on(recorded or self._estimated(fastest))
        while not self.fits_largest_micro_batch():
            self._use(self._smaller(at_start=True))
        self._agree_on(self.budget)
        reason = "as recorded for this hardware" if recorded == self.budget else None
        tokens_reason = reason or (
            "the usual size for this device" if self.budget.tokens == fastest.tokens else "the most that fits"
        )
        layers_reason = reason or (
            "memory demands it" if self.budget.recomputed_layers else "memory allows it"
        )
        tokens, layers = self.budget.tokens, f"{self.budget.recomputed_layers} of {self._layers} layers"
        return {
            "micro_batch_tokens": Choice(tokens, tokens_reason)
            if self._settings.micro_batch_tokens == "auto"
            else configured(tokens),
            "gradient_checkpointing": Choice(layers, layers_reason)
            if self._settings.gradient_checkpointing == "auto"
            else configured(layers),
        }

    def fits(self, tokens: int) -> bool:
        """A collective: whether larger passes would fit too, with no more layers recomputed."""
        before, larger = self.budget, replace(self.budget, tokens=tokens)
        # A sharded rank that ran out of memory in a trial would leave the others waiting.
        if self._is_sharded or self._processes.any_rank(self._estimated(larger) != larger):
            return False
        self._use(larger)
        fails = self._processes.any_rank(not self.fits_largest_micro_batch())
        self._use(before)
        return not fails

    def keep_measured(self, tokens: int | None = None, compile: bool = False) -> None:
        """Take over what trials have found, so that it is recorded for the next start."""
        self._use(replace(self.budget, tokens=tokens or self.budget.tokens))
        self.compile, self._measured = compile, True

    def shrink(self, largest_pass: int) -> None:
        """After running out of memory. Alone, the step can be repeated; other ranks cannot be called back."""
        self._policy.zero_grad()
        reclaim_memory(self._policy.device)
        # A budget far above the pass that failed could shrink many times, and leave that pass as it was.
        tokens = min(self.budget.tokens, max(largest_pass, self._longest_tokens))
        self.budget = replace(self.budget, tokens=tokens)
        self._use(self._smaller(at_start=False))
        self.write_record(after_failure=True)
        setting = (
            f"passes of {self.budget.tokens} tokens, with {self.budget.recomputed_layers} layers recomputed"
        )
        if self._processes.world_size > 1:
            raise LooptrainError(
                f"Rank {self._processes.rank} ran out of memory. Start it again: it will use {setting}."
            )
        warn(f"out of memory: the step is repeated in {setting}.")

    def write_record(self, after_failure: bool = False) -> None:
        self._record.parent.mkdir(parents=True, exist_ok=True)
        choice = {"budget": asdict(self.budget), "compile": self.compile, "measured": self._measured}
        write_json(self._record, {"for": self._situation(), **choice, "after_failure": after_failure})

    @property
    def _is_sharded(self) -> bool:
        return self._settings.sharding == "fsdp" and self._processes.world_size > 1

    def _situation(self) -> list[Any]:
        device, train = self._policy.device, self._settings
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        weights = sum(weight.numel() * weight.element_size() for weight in self._policy.parameters())
        layout = [self._processes.world_size, train.sharding, self._packing, self._longest_tokens]
        return [
            name,
            str(self._policy.dtype),
            weights,
            *layout,
            train.micro_batch_tokens,
            train.gradient_checkpointing,
        ]

    def _recorded(self, resuming: bool) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = read_json(self._record)
            if record["for"] == self._situation() and (
                resuming or record["after_failure"] or record.get("measured")
            ):
                return dict(record, budget=asdict(Budget(**record["budget"])))
        return None

    def _fastest(self, step: Step) -> Budget:
        layers = self._layers if self._settings.gradient_checkpointing is True else 0
        if self._settings.micro_batch_tokens != "auto":
            return Budget(self._settings.micro_batch_tokens, layers)
        tokens = DEFAULT_MICRO_BATCH_TOKENS[self._policy.device.type]
        if self._packing == "tree":
            # Each pass computes the common prefix again, so a long one calls for longer passes.
            tokens = max(tokens, 4 * int(statistics.median(sort_by_prefix(step.examples)[1])))
        elif self._packing == "flat" and self._policy.own_attention != "flash_attention_2":
            tokens = min(tokens, _DENSE_MASK_TOKENS)
        return Budget(tokens, layers)

    def _estimated(self, budget: Budget) -> Budget:
        """A trial alone would not do: on a CPU, the system kills a process instead of refusing it."""
        per_token = (self._kept_bytes(32) - self._kept_bytes(16)) / 16
        room = _USABLE_SHARE * free_bytes(self._policy.device) - self._later_bytes(with_gradients=True)
        while True:
            kept_share = min(1, (self._layers - budget.recomputed_layers + 2) / (self._layers or 1))
            fits = max(budget.tokens, self._longest_tokens) * per_token * kept_share <= room
            if fits or (smaller := self._next_smaller(budget, at_start=True)) is None:
                return budget
            budget = smaller

    def _kept_bytes(self, tokens: int) -> int:
        """What a forward pass keeps for backward."""
        storages = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        example = Example(np.resize(self._longest.input_ids, tokens + 1), np.arange(tokens + 1) > 0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            result = self._policy(collate([example], self._packing).to(self._policy.device))
        kept = sum(storage.nbytes() for storage in storages.values())
        result.total.backward()  # which lets go of the graph, and which FSDP expects
        self._policy.zero_grad()
        return kept

    def _later_bytes(self, with_gradients: bool) -> int:
        """What training allocates besides a pass: the optimizer's state, and DDP's buckets."""
        trained = sum(
            local_shard(weight).numel() for weight in self._policy.parameters() if weight.requires_grad
        )
        buckets = self._processes.world_size > 1 and self._settings.sharding == "none"
        state = optimizer_bytes_per_weight(self._settings.optimizer, self._policy.device.type)
        return trained * (state + 4 * buckets + 4 * with_gradients)

    def fits_largest_micro_batch(self) -> bool:
        policy, examples = self._policy, self._largest_micro_batch()
        try:
            ballast = torch.empty(
                self._later_bytes(with_gradients=False), dtype=torch.uint8, device=policy.device
            )
            for weight in policy.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            batch = collate(examples, self._packing)
            started = now(policy.device)
            policy(batch.to(policy.device)).total.backward()
            self.seconds_per_token = (now(policy.device) - started) / batch.size
            del ballast
            return True
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        finally:
            policy.zero_grad()
        if self._is_sharded:
            self.shrink(sum(len(input_tokens(example)) for example in examples))  # others are in a collective
        reclaim_memory(policy.device)
        return False

    def _largest_micro_batch(self) -> list[Example]:
        """Copies of the longest example that share nothing, as many as a pass can come to hold."""
        layout, length, most_step_tokens = self.layout, self._longest_tokens, self._most_step_tokens
        share = min(
            most_step_tokens, most_step_tokens // (layout.min_micro_batches * layout.world_size) + length
        )
        copies, rest = divmod(max(length, min(layout.max_tokens, share)), length)
        lengths = [length] * copies + ([rest] if rest and self._packing != "padded" else [])
        vocabulary = self._policy.model.get_input_embeddings().weight.shape[0]
        ids = self._longest.input_ids
        rows = [(ids[: n + 1] + index) % vocabulary for index, n in enumerate(lengths)]
        if FLASH in self._policy.paths:
            # Its kernel gets a copy of the ancestors' keys for each branch: add enough to fill one call.
            branches = range(1, KEYS_PER_NODE * sum(lengths) // length + 2)
            rows += [np.r_[rows[0][:-2], (rows[0][-2:] + number) % vocabulary] for number in branches]
        return [Example(row, np.arange(len(row)) > 0) for row in rows]

    def _next_smaller(self, budget: Budget, at_start: bool) -> Budget | None:
        """Shorter passes cost little, so they come before recomputing."""
        may_shorten = self._settings.micro_batch_tokens == "auto" or not at_start
        if may_shorten and budget.tokens > self._longest_tokens:
            return replace(budget, tokens=max(self._longest_tokens, budget.tokens * 2 // 3))
        if self._settings.gradient_checkpointing == "auto" and budget.recomputed_layers < self._layers:
            more = budget.recomputed_layers + max(1, self._layers // 6)
            return replace(budget, recomputed_layers=min(self._layers, more))
        return None

    def _smaller(self, at_start: bool) -> Budget:
        if smaller := self._next_smaller(self.budget, at_start):
            return smaller
        remedies = {
            'set train.micro_batch_tokens = "auto"': self.budget.tokens > self._longest_tokens,
            'set train.gradient_checkpointing = "auto"': self.budget.recomputed_layers < self._layers,
            "lower data.max_length": True,
        } | remedies_for_weights(
            getattr(self._policy.model, "is_quantized", False), self._settings, self._policy.device
        )
        tokens = max(self.budget.tokens, self._longest_tokens)
        raise InputError(
            f"A pass of {tokens} tokens does not fit on {self._policy.device}. {listed_remedies(remedies)}"
        )

    def _agree_on(self, budget: Budget) -> None:
        self._use(_leanest(self._processes.all_gather(budget)))

    def _use(self, budget: Budget) -> None:
        self.budget = budget
        self._policy.layers.recomputed = budget.recomputed_layers
