"""A run's memory, from its model's shapes alone. Training, `plan`, `init` and `inspect` use it."""

import math
from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Size, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from looptrain.config.schema import Config, LoraConfig, TrainConfig
from looptrain.kernels.attention.blocks import BLOCK_QUERIES, KEPT_PROBABILITIES
from looptrain.kernels.linear import MIN_PACKED_VALUES, copies_that_fit
from looptrain.kernels.loss import CHUNK, SLICE
from looptrain.kernels.tiles import tile_length
from looptrain.methods.distill import find_teacher, has_teacher
from looptrain.model.architecture import decoder_of, fused_experts, skeleton
from looptrain.model.base import Base
from looptrain.model.load_shards import can_be_divided
from looptrain.model.lora_targets import linear_layers, target_names
from looptrain.model.quantization import FOUR_BIT, stored_format
from looptrain.runtime.device import DTYPES, Placement, choose, detect
from looptrain.runtime.memory import free_bytes
from looptrain.runtime.offload import is_untied_table
from looptrain.training.tuning.savings import Savings

GIB = 2**30
_OPTIMIZER_BYTES_PER_WEIGHT = {"adamw": 8, "adamw_8bit": 2, "adafactor": 0, "muon": 4}
_MARGIN = 1.04  # for the many small tensors that are not counted one by one
_LIBRARY_BYTES, _ALLOCATOR_SHARE = GIB, 0.04  # the allowance on a GPU
_HOST_LIBRARY_BYTES = 3 * GIB  # for each process that drives a GPU


@dataclass(frozen=True)
class Machine:
    """What each process of a run has."""

    device: str
    dtype: torch.dtype
    device_bytes: int
    host_bytes: float
    processes: int

    @classmethod
    def here(cls, placement: Placement, processes: int = 1) -> "Machine":
        device = placement.device.value
        on_device, on_host = free_bytes(torch.device(device)), free_bytes(torch.device("cpu"))
        return cls(device, placement.dtype, on_device, on_host, processes)

    @classmethod
    def from_flags(cls, args: Namespace, train: TrainConfig) -> "Machine":
        """The cards that `--gpu` describes, or else this machine."""
        if not args.gpu:
            return cls.here(choose(detect(), train.device, train.precision), args.gpus)
        return replace(
            cls.rented(args.gpu, args.gpus, args.host), dtype=DTYPES.get(train.precision, torch.bfloat16)
        )

    @classmethod
    def rented(cls, gpu_gb: float, gpus: int, host_gb: float | None) -> "Machine":
        """Cards with bf16 and flash attention. Their gigabytes are binary, as on the box."""
        host = (host_gb or math.inf) * GIB / gpus - _HOST_LIBRARY_BYTES
        return cls("cuda", torch.bfloat16, int(gpu_gb * GIB), host, gpus)

    @property
    def allowance(self) -> float:
        """What is set aside for the libraries, and for the allocator's waste."""
        return min(_LIBRARY_BYTES, self.device_bytes / 10) + _ALLOCATOR_SHARE * self.device_bytes


def optimizer_bytes_per_weight(optimizer: str, device: str) -> int:
    """The optimizer's bytes on the device. Paged state counts as none, since it moves to the host."""
    if optimizer.startswith("paged_") and device == "cuda":
        return 0
    return _OPTIMIZER_BYTES_PER_WEIGHT[optimizer.removeprefix("paged_")]


class _Frozen(NamedTuple):
    """The bytes of a model's frozen weights."""

    by_layer: list[float]  # the matrices, which can be sharded or offloaded
    others: float
    unpacked: float  # the most that is dequantized at once
    is_divisible: bool


class _Widths(NamedTuple):
    """A layer's values for each token."""

    projected: int  # the queries, keys and values
    attended: int  # attention's output
    wide: int  # the outputs of the MLP's first layers, or of the chosen experts'
    narrowed: int  # the input of its last
    readers: int  # the linear layers that read a norm's output
    norms: int  # of the model's width
    has_head_norms: bool


class Footprint:
    """Bytes for each process, with any of the savings and a micro-batch of any number of tokens."""

    def __init__(self, config: Config, base: Base, machine: Machine) -> None:
        self.config, self.machine, self._size = config, machine, machine.dtype.itemsize
        model = skeleton(base, with_towers=config.images.train_tower)
        self._text: Any = base.config.get_text_config()
        self._vocabulary, self._width = model.get_input_embeddings().weight.shape
        self._table = self._vocabulary * self._width
        self._widths = [_widths_of(layer, self._width, experts_per_token(base)) for layer in _layers(model)]
        self.layers = len(self._widths)
        self.is_divisible = not config.lora or can_be_divided(base.config, config.model.quantization)
        self._frozen: list[_Frozen] = []
        self._movable_table = self._packed_copies = 0
        if config.lora:
            self._trained = _adapter_weights(config.lora, model)
            self._frozen.append(self._frozen_weights(model, base, config.model.quantization))
            is_movable = is_untied_table(model) and not config.model.added_tokens
            is_movable = is_movable and not config.lora.train_modules and not config.method.sampled_tokens
            self._movable_table = self._size * self._table if is_movable else 0
            plain = linear_layers(model).values() if config.model.quantization == "none" else ()
            sizes = [self._table, *(layer.weight.numel() for layer in plain)]
            copy = self._size * sum(size for size in sizes if size >= MIN_PACKED_VALUES)
            self._packed_copies = copy * copies_that_fit(copy, machine.dtype, torch.device(machine.device))
        else:
            self._trained = sum(weight.numel() for weight in model.parameters())
        self._trained_in_layer = max(
            sum(each.numel() for each in layer.parameters()) for layer in _layers(model)
        )
        self._trained_at_ends = 0 if config.lora else self._table * (1 + is_untied_table(model))
        if config.lora:
            self._trained_in_layer = self._trained // self.layers
        if has_teacher(config):
            teacher, quantization = find_teacher(config), config.method.model_dump()["teacher_quantization"]
            self._frozen.append(self._frozen_weights(skeleton(teacher), teacher, quantization))
        self.other_bytes = 0.0  # such as an image tower's
        self.measured: float | None = None  # what a token saves in all layers, where a real pass has shown it

    def device_bytes(self, tokens: int, savings: Savings) -> float:
        """The peak of a run, without the machine's allowance or the attention kernel's scratch memory."""
        return _MARGIN * (self.weight_bytes(savings) + self.pass_bytes(tokens, savings))

    def scratch_bytes(self, tokens: int) -> int:
        """Flash attention's backward pass sums the queries' gradient in fp32, and repeats the keys'."""
        return (
            8 * max(each.attended for each in self._widths) * tokens if self.machine.device == "cuda" else 0
        )

    def needed_bytes(self, tokens: int, savings: Savings) -> int:
        return int(self.device_bytes(tokens, savings) + self.scratch_bytes(tokens) + self.machine.allowance)

    def host_bytes(self, tokens: int, savings: Savings) -> int:
        """What is offloaded."""
        total = 0.0
        if savings.offload:
            total += tokens * self.layers * self._width * self._residual_size(savings) + self._movable_table
        if savings.offload_weights:
            layers = sum(sum(each.by_layer) for each in self._frozen if each.is_divisible)
            total += layers / (self.machine.processes if savings.sharding else 1)
        return int(_MARGIN * total) if self.machine.device == "cuda" else 0

    def machine_host_bytes(self, tokens: int, savings: Savings) -> int:
        """The host memory of all processes together, with their libraries."""
        return (self.host_bytes(tokens, savings) + _HOST_LIBRARY_BYTES) * self.machine.processes

    def fits(self, tokens: int, savings: Savings) -> bool:
        fits_host = self.host_bytes(tokens, savings) <= max(self.machine.host_bytes, 0)
        return fits_host and self.needed_bytes(tokens, savings) <= self.machine.device_bytes

    def weight_bytes(self, savings: Savings) -> float:
        """What stays between steps: the weights, their gradients and the optimizer's state."""
        ranks = self.machine.processes if savings.sharding else 1
        total = self.other_bytes + self._packed_copies - (self._movable_table if savings.offload else 0)
        for frozen in self._frozen:
            held = sum(frozen.by_layer)
            if frozen.is_divisible and (savings.sharding or savings.offload_weights):
                held = (0 if savings.offload_weights else held / ranks) + 2 * max(frozen.by_layer)
            total += held + frozen.others
        each = 8 + optimizer_bytes_per_weight(self.config.train.optimizer, self.machine.device)
        if savings.sharding:  # gathered weights, their gradients, and those in fp32 while they are reduced
            gathered = (2 * self._size + 4) * (self._trained_at_ends + 2 * self._trained_in_layer)
            return total + each * self._trained / ranks + gathered
        each += 4 if self.machine.processes > 1 else 0  # DDP's buckets
        return total + (each + (self._size if self.config.lora else 0)) * self._trained

    def pass_bytes(self, tokens: int, savings: Savings, checkpointed: int | None = None) -> float:
        """The most that a forward and backward pass adds. That is at the loss, or in the last layer."""
        size, width, residual = self._size, self._width, self._residual_size(savings)
        if checkpointed is None:
            checkpointed = self.layers if savings.gradient_checkpointing else 0
        tile = min(tokens, tile_length(tokens, width)) if savings.tiling else tokens
        saved = [tokens * self._saved(each, savings) for each in self._widths]
        kept = sum(saved[checkpointed:]) + (
            0 if savings.offload else tokens * checkpointed * width * residual
        )
        # In a full fine-tune, autocast keeps a 16-bit copy of each weight until forward ends.
        casts = size * self._trained if residual > size else 0
        at_loss = casts + tokens * width * (3 * residual + size) + self._loss_bytes(tile)
        widths = max(self._widths)
        in_mlp = size * tile * (3 * widths.narrowed + (widths.wide + 2 * width if savings.tiling else 0))
        in_mlp += tokens * width * (size + residual)
        in_attention = tokens * self._attention_backward(widths, savings)
        in_layer = max(in_mlp + max((each.unpacked for each in self._frozen), default=0), in_attention)
        if checkpointed == self.layers:  # the layer runs again, and its input is there already or is fetched
            in_layer += max(saved) + tokens * width * residual * (1 if savings.offload else -1)
            in_layer += (size + 4) * self._trained_in_layer if casts else 0
        else:
            in_layer += casts
        # Sampling holds the keys and values of all layers, beside one layer's activations.
        cache = tokens * size * sum(each.projected - each.attended for each in self._widths) + max(saved)
        return max(kept + max(at_loss, in_layer), cache if self.config.method.sampled_tokens else 0)

    def _residual_size(self, savings: Savings) -> int:
        """The bytes of a value that passes from layer to layer. Trained embeddings give fp32."""
        return self._size if self.config.lora or savings.sharding else 4

    def _saved(self, widths: _Widths, savings: Savings) -> float:
        """What a layer saves for backward, for each token."""
        size, width, lora = self._size, self._width, self.config.lora
        of_mlp = size * (widths.wide + (0 if lora else widths.narrowed))
        inputs = 2 if self._residual_size(savings) == size else widths.readers  # autocast casts for each one
        values = inputs * width + widths.projected * (2 if widths.has_head_norms else 1) + widths.attended
        values += lora.rank * (widths.readers + 2) if lora else 0
        if self.machine.device == "cpu" and self.machine.dtype == torch.bfloat16:
            values += KEPT_PROBABILITIES * self._heads
        whole = size * values + widths.norms * width * self._residual_size(savings) + of_mlp
        if self.measured is not None and not savings.tiling:
            return self.measured / self.layers
        return whole - of_mlp if savings.tiling else whole

    def _attention_backward(self, widths: _Widths, savings: Savings) -> float:
        """What attention's backward pass adds for each token, less what the MLP's has freed by then."""
        size, keys = self._size, widths.projected - widths.attended
        freed = size * (self._width + (0 if savings.tiling else widths.wide))
        # The gradients of its inputs and output, and the keys that are copied for the branches of a tree.
        needed = size * (3 * widths.attended + 4 * keys) + 8 * keys
        if getattr(self._text, "attn_logit_softcapping", None):  # a block of scores, several times over
            needed += 20 * self._heads * BLOCK_QUERIES[self.machine.device]
        elif self.machine.device == "cuda" and self.machine.dtype != torch.bfloat16:
            needed += 8 * size * widths.attended  # the efficient kernel repeats the keys for each head
        return needed - freed

    def _loss_bytes(self, tokens: int) -> float:
        """A chunk of logits, a slice of them twice in fp32, and a trained head's gradient."""
        device = self.machine.device
        logits = min(CHUNK[device], tokens * self._vocabulary)
        chunk = self._size * logits + 8 * min(SLICE[device], logits)
        if has_teacher(self.config):
            chunk += 8 * logits + 16 * min(SLICE[device], logits)
        return chunk + (0 if self.config.lora else (4 + self._size) * self._table)

    @property
    def _heads(self) -> int:
        return getattr(self._text, "num_attention_heads", None) or 0

    def _frozen_weights(self, model: Any, base: Base, quantization: str) -> _Frozen:
        stored, size = getattr(base.config, "quantization_config", None) or {}, self._size
        packs_experts = quantization in FOUR_BIT
        if stored_format(base.config) == "mxfp4":
            quantization = "none"
        elif stored_format(base.config) not in (None, "fp8"):
            quantization = "int8" if stored.get("load_in_8bit") or stored.get("bits") == 8 else "nf4"
        # 64 values of 4 bits share a scale of one byte, or of four without double quantization.
        four_bit = 0.5 + (1.02 if self.config.model.double_quant else 4) / 64
        sizes = dict.fromkeys(fused_experts(model).values(), four_bit if packs_experts else size)
        of_linear = {"none": size, "int8": 1}.get(quantization, four_bit)
        sizes |= {layer.weight: of_linear for layer in linear_layers(model).values()}
        by_layer = [
            sum(each.numel() * sizes.get(each, 0) for each in layer.parameters()) for layer in _layers(model)
        ]
        total = sum(each.numel() * sizes.get(each, size) for each in model.parameters())
        unpacked = max(
            (size * each.numel() for each, stored_size in sizes.items() if stored_size < size), default=0
        )
        return _Frozen(
            by_layer, total - sum(by_layer), 2 * unpacked, can_be_divided(base.config, quantization)
        )


def experts_per_token(base: Base) -> int:
    text = base.config.get_text_config()
    return getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 2


def _layers(model: Any) -> list[nn.Module]:
    decoder = decoder_of(model)
    return [each for each in decoder.modules() if isinstance(each, GradientCheckpointingLayer)] or [decoder]


def _widths_of(layer: nn.Module, width: int, chosen_experts: int) -> _Widths:
    in_mlp: list[tuple[int, int]] = []  # each has the outputs and the inputs
    others: list[tuple[int, int]] = []
    for name, module in layer.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
            (in_mlp if "mlp" in name or "feed_forward" in name else others).append((outputs, inputs))
    # Experts copy the token for each choice, and keep what they compute for it.
    of_experts = chosen_experts * sum(sum(weight.shape[1:]) for weight in fused_experts(layer).values())
    norms = [each for each in layer.modules() if type(each).__name__.endswith("Norm")]
    whole_norms = sum(any(len(weight) == width for weight in each.parameters()) for each in norms)
    return _Widths(
        projected=max(0, sum(outputs for outputs, _ in others) - width),
        attended=max((inputs for _, inputs in others), default=0),
        wide=max(0, sum(outputs for outputs, _ in in_mlp) - width) + of_experts,
        narrowed=max((inputs for _, inputs in in_mlp), default=0) + of_experts // 3,
        readers=max(2, len(in_mlp) + len(others) - 2),
        norms=whole_norms,
        has_head_norms=whole_norms < len(norms),
    )


def _adapter_weights(lora: LoraConfig, model: nn.Module) -> int:
    targets = target_names(model, lora)
    adapted: list[Size] = [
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
