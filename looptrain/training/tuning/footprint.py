"""A run's memory, from its model's shapes alone. Training, `plan`, `init` and `inspect` all use it.

The terms follow what kernels/ allocates. benchmarks/long_rows.py compares their sum with a run's peak.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from looptrain.config.schema import Config, LoraConfig
from looptrain.kernels.attention.blocks import BLOCK_QUERIES, KEPT_PROBABILITIES
from looptrain.kernels.attention.varlen import most_keys
from looptrain.kernels.linear import MIN_PACKED_VALUES, copies_that_fit
from looptrain.kernels.loss import CHUNK, SLICE
from looptrain.kernels.tiles import tile_length
from looptrain.methods.distill import find_teacher, has_teacher
from looptrain.model.architecture import decoder_of, fused_experts, skeleton
from looptrain.model.base import Base
from looptrain.model.load_shards import can_be_divided
from looptrain.model.lora_targets import linear_layers, target_names
from looptrain.model.quantization import FOUR_BIT, stored_format
from looptrain.runtime.offload import is_untied_table
from looptrain.training.tuning.machine import Machine
from looptrain.training.tuning.savings import Savings

_OPTIMIZER_BYTES_PER_WEIGHT = {"adamw": 8, "adamw_8bit": 2, "adafactor": 0, "muon": 4}
_MARGIN = 1.06  # for the many small tensors that are not counted one by one


def optimizer_bytes_per_weight(optimizer: str, device: str) -> int:
    """The optimizer's bytes on the device. Paged state counts as none, since it moves to the host."""
    if optimizer.startswith("paged_") and device == "cuda":
        return 0
    return _OPTIMIZER_BYTES_PER_WEIGHT[optimizer.removeprefix("paged_")]


class FrozenBytes(NamedTuple):
    layers: float  # their matrices, which can be sharded or offloaded
    largest_layer: float
    others: float
    unpacked: float  # the most that is dequantized at once
    is_divisible: bool


class Widths(NamedTuple):
    """A layer's values for each token."""

    projected: int  # the queries, keys and values
    attended: int  # attention's output
    wide: int  # the outputs of the MLP's first layers, or what the chosen experts keep
    narrowed: int  # the input of the MLP's last layer
    readers: int  # the linear layers that read a norm's output
    norms: int  # of the model's width
    has_head_norms: bool

    @property
    def keys_and_values(self) -> int:
        return max(0, self.projected - self.attended)


class Footprint:
    """The bytes of each process, for any savings and a micro-batch of any number of tokens."""

    def __init__(self, config: Config, base: Base, machine: Machine) -> None:
        self.config, self.base, self.machine, self._size = config, base, machine, machine.dtype.itemsize
        self.tower_bytes = 0.0
        self.longest_row = math.inf  # where it is known; otherwise a micro-batch counts as one row
        self.measured: float | None = None  # what a token saves in all layers, once a real pass has shown it
        model, lora = skeleton(base, with_towers=config.images.train_tower), config.lora
        self._text = base.config.get_text_config()
        self._heads = getattr(self._text, "num_attention_heads", None) or 0
        self._vocabulary, self._width = model.get_input_embeddings().weight.shape
        self._table = self._vocabulary * self._width
        self._widths = [widths_of(model, layer) for layer in layers_of(model)]
        self.layers = len(self._widths)
        # Such a model's own attention keeps a score for each pair of tokens, and cannot be replaced.
        self._keeps_scores = not (model._supports_attention_backend or model._supports_sdpa)

        self._frozen: list[FrozenBytes] = []
        self.host_table = 0  # the embedding's bytes, if `offload` moves it to the host too
        self._packed_copies = self._trained_tables = 0
        if lora:
            self._trained = adapter_weights(model, lora)
            self._trained_in_layer = self._trained // self.layers
            self._frozen.append(self._frozen_bytes(model, config.model.quantization))
            self._packed_copies = self._bytes_of_packed_copies(model)
            # The table may be trained or saved with these, and CUDA graphs need it on the device to sample.
            is_needed = config.model.added_tokens or lora.train_modules
            if is_untied_table(model) and not is_needed and not config.method.sampled_tokens:
                self.host_table = self._size * self._table
        else:
            self._trained = count_weights(model)
            self._trained_in_layer = max(map(count_weights, layers_of(model)))
            self._trained_tables = self._table * (2 if is_untied_table(model) else 1)
        self.is_divisible = all(each.is_divisible for each in self._frozen)
        if has_teacher(config):
            quantization = config.method.model_dump()["teacher_quantization"]
            self._frozen.append(self._frozen_bytes(skeleton(find_teacher(config)), quantization))

        self.given_savings = Savings.set_in(config, machine.processes)
        is_cuda = machine.device == "cuda"  # a CPU or an Apple GPU has no memory apart from the host's
        self.possible_savings = Savings(
            gradient_checkpointing=True,
            tiling=True,
            offload=is_cuda and config.train.gradient_checkpointing is not False,
            sharding=machine.processes > 1 and config.train.optimizer == "adamw" and self.is_divisible,
            offload_weights=is_cuda and lora is not None and self.is_divisible,
        )

    def more_savings(self, start: Savings, names: tuple[str, ...]) -> list[Savings]:
        """`start`, and then each further step that `auto` may take among these names."""
        steps = [start]
        for name in names:
            is_auto = getattr(self.config.train, name) == "auto"
            if is_auto and name in self.possible_savings.names and name not in start.names:
                steps.append(steps[-1]._replace(**{name: True}))
        return steps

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
            total += tokens * self.layers * self._width * self._residual_size(savings) + self.host_table
        if savings.offload_weights:
            total += sum(each.layers for each in self._frozen if each.is_divisible) / self._ranks(savings)
        return int(_MARGIN * total) if self.machine.device == "cuda" else 0

    def weight_bytes(self, savings: Savings) -> float:
        """The weights, their gradients and the optimizer's state."""
        ranks, total = self._ranks(savings), self.tower_bytes + self._packed_copies
        total -= self.host_table if savings.offload else 0
        for frozen in self._frozen:
            held = frozen.layers
            if frozen.is_divisible and (savings.sharding or savings.offload_weights):
                held = (0 if savings.offload_weights else held / ranks) + 2 * frozen.largest_layer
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

    def _frozen_bytes(self, model: Any, quantization: str) -> FrozenBytes:
        """The model's weights as they are loaded."""
        is_divisible, packs_experts = can_be_divided(model.config, quantization), quantization in FOUR_BIT
        if (kind := stored_format(model.config)) == "mxfp4":  # only its experts can be quantized again
            quantization = "none"
        elif kind not in (None, "fp8"):
            stored = model.config.quantization_config
            quantization = "int8" if stored.get("load_in_8bit") or stored.get("bits") == 8 else "nf4"
        plain = self._size
        four_bit = 0.5 + (1.02 if self.config.model.double_quant else 4) / 64  # 64 values share a scale
        of_linear = {"none": plain, "int8": 1}.get(quantization, four_bit)
        sizes = dict.fromkeys(fused_experts(model).values(), four_bit if packs_experts else plain)
        sizes |= {layer.weight: of_linear for layer in linear_layers(model).values()}
        by_layer = [sum(w.numel() * sizes.get(w, 0) for w in each.parameters()) for each in layers_of(model)]
        others = sum(w.numel() * sizes.get(w, plain) for w in model.parameters()) - sum(by_layer)
        largest = max((each.numel() for each, size in sizes.items() if size < plain), default=0)
        return FrozenBytes(sum(by_layer), max(by_layer), others, 2 * plain * largest, is_divisible)

    def _bytes_of_packed_copies(self, model: Any) -> int:
        plain = linear_layers(model).values() if self.config.model.quantization == "none" else ()
        counts = [self._table, *(layer.weight.numel() for layer in plain)]
        copy = self._size * sum(count for count in counts if count >= MIN_PACKED_VALUES)
        return copy * copies_that_fit(copy, self.machine.dtype, torch.device(self.machine.device))


def layers_of(model: Any) -> list[nn.Module]:
    decoder = decoder_of(model)
    return [each for each in decoder.modules() if isinstance(each, GradientCheckpointingLayer)] or [decoder]


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def experts_per_token(model: Any) -> int:
    text = model.config.get_text_config()
    return getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 2


def widths_of(model: Any, layer: nn.Module) -> Widths:
    width = model.get_input_embeddings().weight.shape[1]
    in_mlp: list[tuple[int, int]] = []  # each linear layer's outputs and inputs
    others: list[tuple[int, int]] = []
    for name, module in layer.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            outputs, inputs = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
            (in_mlp if "mlp" in name or "feed_forward" in name else others).append((outputs, inputs))
    # Experts copy the token for each choice, and keep their inputs and outputs.
    of_experts = sum(sum(weight.shape[1:]) + width for weight in fused_experts(layer).values())
    of_experts *= experts_per_token(model)
    norms = [each for each in layer.modules() if type(each).__name__.endswith("Norm")]
    whole_norms = sum(all(len(weight) == width for weight in each.parameters()) for each in norms)
    return Widths(
        projected=max(0, sum(outputs for outputs, _ in others) - width),
        attended=max((inputs for _, inputs in others), default=0),
        wide=max(0, sum(outputs for outputs, _ in in_mlp) - width) + of_experts,
        narrowed=max((inputs for _, inputs in in_mlp), default=0) + of_experts // 6,
        readers=max(2, len(in_mlp) + len(others) - 2),
        norms=whole_norms,
        has_head_norms=whole_norms < len(norms),
    )


def adapter_weights(model: Any, lora: LoraConfig) -> int:
    targets = target_names(model, lora)
    adapted = [
        layer.weight.shape
        for name, layer in linear_layers(model).items()
        if "all-linear" in targets or name.endswith(tuple(targets))
    ]
    whole = [
        parameter.numel()
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if any(f".{module}." in f".{name}" for module in lora.train_modules)
    ]
    experts = [weight.shape for weight in fused_experts(model).values() if "experts" in targets]
    in_experts = sum(count * (rows + columns) for count, rows, columns in experts)
    return lora.rank * (sum(sum(shape) for shape in adapted) + in_experts) + sum(whole)
