"""The sizes of a model's weights and layers, read from its skeleton. footprint.py adds them up."""

from typing import Any, NamedTuple

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from looptrain.config.schema import LoraConfig
from looptrain.model.architecture import decoder_of, fused_experts
from looptrain.model.load_shards import can_be_divided
from looptrain.model.lora_targets import linear_layers, target_names
from looptrain.model.quantization import FOUR_BIT, stored_format


class FrozenBytes(NamedTuple):
    by_layer: list[float]  # the matrices, which can be sharded or offloaded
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


def layers_of(model: Any) -> list[nn.Module]:
    decoder = decoder_of(model)
    return [each for each in decoder.modules() if isinstance(each, GradientCheckpointingLayer)] or [decoder]


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def experts_per_token(model: Any) -> int:
    text = model.config.get_text_config()
    return getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 2


def frozen_bytes(model: Any, quantization: str, double_quant: bool, plain_size: int) -> FrozenBytes:
    """The model's weights as they are loaded. `plain_size` is the bytes of one that is not quantized."""
    is_divisible, packs_experts = can_be_divided(model.config, quantization), quantization in FOUR_BIT
    if (kind := stored_format(model.config)) == "mxfp4":  # only its experts can be quantized again
        quantization = "none"
    elif kind not in (None, "fp8"):
        stored = model.config.quantization_config
        quantization = "int8" if stored.get("load_in_8bit") or stored.get("bits") == 8 else "nf4"
    four_bit = 0.5 + (1.02 if double_quant else 4) / 64  # 64 values share a scale
    of_linear = {"none": plain_size, "int8": 1}.get(quantization, four_bit)
    sizes = dict.fromkeys(fused_experts(model).values(), four_bit if packs_experts else plain_size)
    sizes |= {layer.weight: of_linear for layer in linear_layers(model).values()}
    by_layer = [
        sum(each.numel() * sizes.get(each, 0) for each in layer.parameters()) for layer in layers_of(model)
    ]
    total = sum(each.numel() * sizes.get(each, plain_size) for each in model.parameters())
    largest = max((each.numel() for each, size in sizes.items() if size < plain_size), default=0)
    return FrozenBytes(by_layer, total - sum(by_layer), 2 * plain_size * largest, is_divisible)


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
