"""Load a frozen model of which each rank reads, quantizes and keeps only its part of the layers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer

from looptrain.compat import import_bitsandbytes
from looptrain.config.schema import ModelConfig
from looptrain.kernels.four_bit import FourBitTensor
from looptrain.kernels.linear import is_four_bit
from looptrain.model.base import Base, fetch_weights
from looptrain.model.load import load_model
from looptrain.model.quantization import (
    DEQUANTIZED_ON_LOAD,
    FOUR_BIT,
    dequantizing_options,
    keep_trainable_layout,
    loading_options,
    replacing_experts,
    stored_format,
)
from looptrain.model.stored.conversion import empty_model
from looptrain.model.stored.files import WeightFiles, local_folder
from looptrain.model.stored.model import StoredModel, loaded_types
from looptrain.runtime.frozen_shards import FrozenShards
from looptrain.runtime.offload import stand_in
from looptrain.runtime.processes import Processes

_BLOCK = 64  # the 4-bit values that share a scale
_BLOCK_OF_SCALES = 256  # under double quantization


def can_be_divided(config: PreTrainedConfig, quantization: str) -> bool:
    """Whether the frozen weights are plain or bitsandbytes' 4-bit ones. Other kernels hold on to theirs."""
    is_plain = stored_format(config) in (None, *DEQUANTIZED_ON_LOAD)
    return quantization != "int8" if is_plain else bool(config.quantization_config.get("load_in_4bit"))


def frozen_shards(processes: Processes) -> FrozenShards | None:
    """An empty place for a model's frozen weights. None if this job keeps them whole on the device."""
    if not (processes.is_sharded or processes.offloads_weights):
        return None
    rank, ranks = (processes.rank, processes.world_size) if processes.is_sharded else (0, 1)
    return FrozenShards(processes.device, rank, ranks, processes.offloads_weights)


def load_frozen(
    base: Base,
    settings: ModelConfig,
    attention: str,
    dtype: torch.dtype,
    device: torch.device,
    shards: FrozenShards | None,
    pack_experts: bool = True,
) -> PreTrainedModel:
    """Like `load_model`. With `shards`, the layers' matrices go there, and every rank must call it."""
    if shards is None:
        return load_model(base, settings, attention, dtype, device, pack_experts=pack_experts)
    dequantizing_options(base.config, settings)  # refuses a base that cannot be quantized
    in_four_bits = settings.quantization in FOUR_BIT
    if in_four_bits:
        import_bitsandbytes()
    quantize = partial(_quantized, shards, settings, dtype)

    def divide_experts(weight: Tensor) -> Tensor:  # at once, since fusing them has read them into memory
        if in_four_bits and pack_experts:
            return FourBitTensor.of_slices(stand_in(weight.shape, dtype, shards.device), weight, quantize)
        shards.keep(weight, shards.own_part(weight, dtype))
        return weight

    with replacing_experts(divide_experts):
        mapped = settings.model_copy(update={"quantization": "none"})
        model = load_mapped(base, mapped, attention, dtype).requires_grad_(False)
    if in_four_bits and not stored_format(base.config):
        _quantize_linear_layers(model, loading_options(settings, dtype, shards.device), quantize)

    types = loaded_types(empty_model(base, dtype), dtype)
    types_by_id = {id(each): types.get(name, dtype) for name, each in model.named_parameters()}
    layers = {layer: list(_large_tensors(layer)) for layer in _outermost_layers(model)}
    for tensor in (each for tensors in layers.values() for each in tensors if each not in shards):
        is_plain = id(tensor) in types_by_id and not hasattr(tensor, "quant_state")
        shards.keep(tensor, shards.own_part(tensor, types_by_id[id(tensor)] if is_plain else tensor.dtype))
    for tensor in *model.parameters(), *model.buffers():
        if tensor not in shards and not isinstance(tensor, FourBitTensor):
            wanted = types_by_id.get(id(tensor)) if tensor.is_floating_point() else None
            tensor.data = tensor.data.to(shards.device, wanted, copy=True)  # so that the files are unmapped
        if state := getattr(tensor, "quant_state", None):
            state.to(shards.device)
    shards.attach(layers)
    return model


def load_mapped(
    base: Base, settings: ModelConfig, attention: str, dtype: torch.dtype, with_towers: bool = False
) -> PreTrainedModel:
    """The model on the CPU, in its files' own types. Its weights take no memory until they are read.

    A base that is stored quantized has few plain weights, and those are cast to `dtype`.
    """
    fetch_weights(base)
    tensors = [
        each for each in WeightFiles(local_folder(base)).placeholders.values() if each.is_floating_point()
    ]
    if not stored_format(base.config):
        dtype = max(tensors, key=Tensor.numel).dtype  # config.json may name another
    model = load_model(base, settings, attention, dtype, torch.device("cpu"), with_towers=with_towers)
    if not stored_format(base.config) and any(each.dtype != dtype for each in tensors):
        stored = StoredModel(base, settings)  # loading has rounded the few weights of another type
        for name, weight in model.named_parameters():
            keys = stored.conversions[name].patterns if name in stored.conversions else ()
            if any(stored.files.placeholders[key].dtype != dtype for key in keys) and weight.ndim < 3:
                weight.data = stored.read(name)
    return model


def _quantize_linear_layers(model: Any, options: dict[str, Any], quantize: Any) -> None:
    """Replace the layers that Transformers would quantize while it loads them."""
    before = dict(model.named_modules())
    model.hf_quantizer = AutoHfQuantizer.from_config(options["quantization_config"], pre_quantized=False)
    model.hf_quantizer.preprocess_model(model, device_map=options["device_map"])
    for path, layer in model.named_modules():
        if is_four_bit(layer):
            plain = before[path]
            codes, state = quantize(plain.weight.T if isinstance(plain, Conv1D) else plain.weight, layer)
            codes.quant_state = layer.quant_state = state
            layer.weight, layer.bias = codes, plain.bias
    model.hf_quantizer.postprocess_model(model)
    keep_trainable_layout(model)


def _quantized(
    shards: FrozenShards, settings: ModelConfig, dtype: torch.dtype, values: Tensor, layer: Any = None
) -> tuple[Any, Any]:
    """Quantize this rank's part of the values. The codes and scales are those of `quantize_4bit` on all."""
    from bitsandbytes.functional import QuantState, quantize_4bit, quantize_blockwise
    from bitsandbytes.nn import Params4bit

    kind, count = settings.quantization, values.numel()
    own_codes, own = quantize_4bit(shards.own_part(values, dtype, _BLOCK), blocksize=_BLOCK, quant_type=kind)
    scales = own.absmax.repeat(shards.ranks)
    shards.all_gather(scales)
    state = QuantState(scales[: -(-count // _BLOCK)], values.shape, own.code, _BLOCK, kind, dtype)
    if settings.double_quant:  # it needs the mean of all ranks' scales
        offset = state.absmax.mean()
        packed, of_scales = quantize_blockwise(state.absmax - offset, blocksize=_BLOCK_OF_SCALES)
        state = QuantState(packed, values.shape, own.code, _BLOCK, kind, dtype, offset, of_scales)
    codes: Any = stand_in(torch.Size([-(-count // 2), 1]), torch.uint8, shards.device)
    if layer is not None:
        options = {"compress_statistics": settings.double_quant, "quant_type": kind, "bnb_quantized": True}
        codes = Params4bit(codes, module=layer, **options)
    shards.keep(codes, own_codes)
    shards.keep(state.absmax, shards.own_part(state.absmax, state.absmax.dtype))
    return codes, state


def _outermost_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(child, GradientCheckpointingLayer) else _outermost_layers(child)


def _large_tensors(layer: nn.Module) -> Iterator[Tensor]:
    """The layer's matrices, or their codes and scales. Every rank holds the whole of its norms and biases."""
    for weight in layer.parameters():
        if isinstance(weight, FourBitTensor):
            yield from (each for codes, state in weight.slices for each in (codes, state.absmax))
        elif state := getattr(weight, "quant_state", None):
            yield from (weight, state.absmax)
        elif weight.ndim > 1:
            yield weight
