"""A run's memory, from its model's shapes alone. Training, `plan`, `init` and `inspect` all use it.

The terms follow what kernels/ allocates. benchmarks/long_rows.py compares their sum with a run's peak.
"""

import math
from typing import Any

import torch

from looptrain.config.schema import Config
from looptrain.kernels.attention.blocks import BLOCK_QUERIES, KEPT_PROBABILITIES
from looptrain.kernels.attention.varlen import most_keys
from looptrain.kernels.linear import MIN_PACKED_VALUES, copies_that_fit
from looptrain.kernels.loss import CHUNK, SLICE
from looptrain.kernels.tiles import tile_length
from looptrain.methods.distill import find_teacher, has_teacher
from looptrain.model.architecture import skeleton
from looptrain.model.base import Base
from looptrain.model.lora_targets import linear_layers
from looptrain.runtime.offload import is_untied_table
from looptrain.training.tuning.machine import Machine
from looptrain.training.tuning.model_sizes import (
    FrozenBytes,
    Widths,
    adapter_weights,
    count_weights,
    frozen_bytes,
    layers_of,
    widths_of,
)
from looptrain.training.tuning.savings import Savings

_OPTIMIZER_BYTES_PER_WEIGHT = {"adamw": 8, "adamw_8bit": 2, "adafactor": 0, "muon": 4}
_MARGIN = 1.06  # for the many small tensors that are not counted one by one


def optimizer_bytes_per_weight(optimizer: str, device: str) -> int:
    """The optimizer's bytes on the device. Paged state counts as none, since it moves to the host."""
    if optimizer.startswith("paged_") and device == "cuda":
        return 0
    return _OPTIMIZER_BYTES_PER_WEIGHT[optimizer.removeprefix("paged_")]


class Footprint:
    """The bytes of each process, for any savings and a micro-batch of any number of tokens."""

    def __init__(self, config: Config, base: Base, machine: Machine) -> None:
        self.config, self.base, self.machine, self._size = config, base, machine, machine.dtype.itemsize
        self.tower_bytes = 0.0
        self.longest_row = math.inf  # where it is known; otherwise a micro-batch counts as one row
        self.measured: float | None = None  # what a token saves in all layers, once a real pass has shown it
        model, lora = skeleton(base, with_towers=config.images.train_tower), config.lora
        self._text = base.config.get_text_config()
        self._vocabulary, self._width = model.get_input_embeddings().weight.shape
        self._table = self._vocabulary * self._width
        self._widths = [widths_of(model, layer) for layer in layers_of(model)]
        self.layers = len(self._widths)
        # Such a model's own attention keeps a score for each pair of tokens, and cannot be replaced.
        self._keeps_scores = not (model._supports_attention_backend or model._supports_sdpa)

        self._frozen: list[FrozenBytes] = []
        self._host_table = self._packed_copies = self._trained_tables = 0
        if lora:
            self._trained = adapter_weights(model, lora)
            self._trained_in_layer = self._trained // self.layers
            self._add_frozen(model, config.model.quantization)
            self._packed_copies = self._bytes_of_packed_copies(model)
            # The table may be trained or saved with these, and CUDA graphs need it on the device to sample.
            is_needed = config.model.added_tokens or lora.train_modules
            if is_untied_table(model) and not is_needed and not config.method.sampled_tokens:
                self._host_table = self._size * self._table
        else:
            self._trained = count_weights(model)
            self._trained_in_layer = max(map(count_weights, layers_of(model)))
            self._trained_tables = self._table * (2 if is_untied_table(model) else 1)
        self.is_divisible = all(each.is_divisible for each in self._frozen)
        if has_teacher(config):
            self._add_frozen(
                skeleton(find_teacher(config)), config.method.model_dump()["teacher_quantization"]
            )

    @property
    def offloads_embedding(self) -> bool:
        """Whether `offload` moves the embedding to the host too."""
        return self._host_table > 0

    @property
    def possible_savings(self) -> Savings:
        """Those that could help this run. A CPU or an Apple GPU has no memory apart from the host's."""
        train, is_cuda = self.config.train, self.machine.device == "cuda"
        return Savings(
            gradient_checkpointing=True,
            tiling=True,
            offload=is_cuda and train.gradient_checkpointing is not False,
            sharding=self.machine.processes > 1 and train.optimizer == "adamw" and self.is_divisible,
            offload_weights=is_cuda and self.config.lora is not None and self.is_divisible,
        )

    def fits(self, tokens: int, savings: Savings) -> bool:
        fits_host = self.host_bytes(tokens, savings) <= self.machine.host_bytes
        return fits_host and self.needed_bytes(tokens, savings) <= self.machine.device_bytes

    def needed_bytes(self, tokens: int, savings: Savings) -> int:
        return self.machine.with_allowance(self.tensor_bytes(tokens, savings) + self.scratch_bytes(tokens))

    def tensor_bytes(self, tokens: int, savings: Savings) -> int:
        """The peak of the run's own tensors on the device."""
        return int(_MARGIN * (self.weight_bytes(savings) + self.pass_bytes(tokens, savings)))

    def scratch_bytes(self, tokens: int) -> int:
        """Flash attention's backward pass has the queries' gradient in fp32, and repeats the keys'."""
        if self.machine.device != "cuda":
            return 0
        return max(self._widths).attended * (4 * tokens + 2 * self._size * most_keys(tokens))

    def host_bytes(self, tokens: int, savings: Savings) -> int:
        """What a GPU offloads."""
        total = 0.0
        if savings.offload:
            total += tokens * self.layers * self._width * self._residual_size(savings) + self._host_table
        if savings.offload_weights:
            total += sum(sum(each.by_layer) for each in self._frozen if each.is_divisible) / self._ranks(
                savings
            )
        return int(_MARGIN * total) if self.machine.device == "cuda" else 0

    def weight_bytes(self, savings: Savings) -> float:
        """The weights, their gradients and the optimizer's state."""
        ranks, total = self._ranks(savings), self.tower_bytes + self._packed_copies
        total -= self._host_table if savings.offload else 0
        for frozen in self._frozen:
            held = sum(frozen.by_layer)
            if frozen.is_divisible and (savings.sharding or savings.offload_weights):
                held = (0 if savings.offload_weights else held / ranks) + 2 * max(frozen.by_layer)
            total += held + frozen.others
        each = 8 + optimizer_bytes_per_weight(self.config.train.optimizer, self.machine.device)
        if savings.sharding:  # FSDP keeps the embedding and head gathered, and gathers a layer ahead
            gathered = self._size * (self._trained_tables + 2 * self._trained_in_layer)
            return total + each * self._trained / ranks + gathered
        each += 4 if self.machine.processes > 1 else 0  # DDP's buckets
        each += self._size if self.config.lora else 0  # the adapter's copies
        return total + each * self._trained

    def pass_bytes(self, tokens: int, savings: Savings, checkpointed: int | None = None) -> float:
        """The most that a forward and backward pass adds: at the loss, or in the last layer's backward."""
        size, residual = self._size, self._residual_size(savings)
        hidden, widths = tokens * self._width, max(self._widths)
        tile = min(tokens, tile_length(tokens, self._width)) if savings.tiling else tokens
        if checkpointed is None:
            checkpointed = self.layers if savings.gradient_checkpointing else 0
        scores = (size + 4) * self._heads * min(tokens, self.longest_row) if self._keeps_scores else 0
        saved = [tokens * (self._saved(each, savings) + scores) for each in self._widths]
        kept = sum(saved[checkpointed:]) + (0 if savings.offload else checkpointed * hidden * residual)
        casts = size * self._trained if residual > size else 0  # autocast's copies of weights in fp32
        at_loss = casts + hidden * (3 * residual + size) + self._loss_bytes(tile)

        in_mlp = (
            size * tile * (3 * widths.narrowed + (widths.wide + 2 * self._width if savings.tiling else 0))
        )
        in_mlp += hidden * residual + max((each.unpacked for each in self._frozen), default=0)
        # Its weights' gradients. With autocast, each tile has its own casts and gradients too.
        in_mlp += self._trained_in_layer * (size + 4) * (2 if savings.tiling and casts else 1)
        in_layer = (
            hidden * residual
            + 2 * tokens * scores
            + max(in_mlp, self._attention_backward(tokens, widths, savings))
        )
        at_end = 0.0
        if savings.sharding:  # gradients wait in 16 bits, and are then reduced from a copy in fp32
            in_layer += size * self._trained_tables / 2 + 4 * self._trained_in_layer
            at_end = (size + 4 + 4 / self._ranks(savings)) * self._trained_tables
        if checkpointed < self.layers:
            in_layer += casts
        elif savings.offload:  # the layer runs again, while the next one's input arrives
            in_layer += max(saved) + hidden * residual
        else:  # its input is among those that are kept
            in_layer += max(saved) - hidden * residual

        # Sampling holds the keys and values of all layers, beside one layer's activations.
        sampling = tokens * size * sum(each.keys_and_values for each in self._widths) + max(saved)
        return max(
            kept + max(at_loss, in_layer), at_end, sampling if self.config.method.sampled_tokens else 0
        )

    def _saved(self, widths: Widths, savings: Savings) -> float:
        """What a layer saves for backward, for each token."""
        if self.measured is not None and not savings.tiling:
            return self.measured / self.layers
        residual, lora = self._residual_size(savings), self.config.lora
        inputs = 2 if residual == self._size else widths.readers  # autocast casts the input for each reader
        values = inputs * self._width + widths.projected + widths.attended
        if widths.has_head_norms:
            values += widths.projected * residual // self._size
        if not savings.tiling:
            values += widths.wide + (lora.rank * (widths.readers + 2) if lora else widths.narrowed)
        if self.machine.device == "cpu" and self.machine.dtype == torch.bfloat16:
            values += KEPT_PROBABILITIES * self._heads
        return self._size * values + residual * widths.norms * self._width

    def _attention_backward(self, tokens: int, widths: Widths, savings: Savings) -> float:
        """What attention's backward pass adds, less what the MLP's has freed by then."""
        size, keys = self._size, most_keys(tokens)
        of_mlp = self._saved(widths, savings) - self._saved(widths, savings._replace(tiling=True))
        each = 2 * size * widths.attended - of_mlp - (size + self._residual_size(savings)) * self._width
        # The keys that are copied for the branches of a tree, their gradients, and the sums of those in fp32.
        of_keys = widths.keys_and_values * ((2 * size + 2) * keys + 4 * tokens)
        if getattr(self._text, "attn_logit_softcapping", None):  # a block of scores, several times over
            each += 20 * self._heads * min(tokens, BLOCK_QUERIES[self.machine.device])
        elif self.machine.device == "cuda" and self.machine.dtype != torch.bfloat16:
            of_keys += 4 * size * widths.attended * keys  # without flash attention, each head gets a copy
        return tokens * (each + size * self._width) + of_keys

    def _loss_bytes(self, tokens: int) -> float:
        """A chunk of logits, some copies of a slice of it in fp32, and a trained head's gradient."""

        def evenly(rows: float, most_logits: int) -> float:
            return rows / math.ceil(rows / max(1, most_logits // self._vocabulary))

        chunk = evenly(tokens, CHUNK[self.machine.device])
        per_logit, copies = self._size, 4 if getattr(self._text, "final_logit_softcapping", None) else 2
        if has_teacher(self.config):
            per_logit, copies = 2 * self._size + 4, 8
        logits = per_logit * chunk + 4 * copies * evenly(chunk, SLICE[self.machine.device])
        return logits * self._vocabulary + (0 if self.config.lora else 4 * self._table)

    def _residual_size(self, savings: Savings) -> int:
        """The bytes of a value that passes from layer to layer. A trained embedding gives fp32."""
        return self._size if self.config.lora or savings.sharding else 4

    def _ranks(self, savings: Savings) -> int:
        return self.machine.processes if savings.sharding else 1

    @property
    def _heads(self) -> int:
        return getattr(self._text, "num_attention_heads", None) or 0

    def _add_frozen(self, model: Any, quantization: str) -> None:
        self._frozen.append(frozen_bytes(model, quantization, self.config.model.double_quant, self._size))

    def _bytes_of_packed_copies(self, model: Any) -> int:
        plain = linear_layers(model).values() if self.config.model.quantization == "none" else ()
        counts = [self._table, *(layer.weight.numel() for layer in plain)]
        copy = self._size * sum(count for count in counts if count >= MIN_PACKED_VALUES)
        return copy * copies_that_fit(copy, self.machine.dtype, torch.device(self.machine.device))
