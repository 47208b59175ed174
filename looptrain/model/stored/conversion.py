"""Between the tensors in a model's files and the weights of its class, by Transformers' own conversions.

The two differ in their names, and also in their layout: a class may fuse experts that are stored one by one.
Quantized weights are dequantized, since an adapter was trained on those values and is added to them.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import get_hf_quantizer

from looptrain.compat import import_bitsandbytes
from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError
from looptrain.model.architecture import auto_class
from looptrain.model.base import Base
from looptrain.model.quantization import dequantizing_options, loading_options
from looptrain.model.stored.files import WeightFiles
from looptrain.model.stored.lazy import LazyTensor, loaded, placeholder


@dataclass(eq=False)
class Conversion:
    """Stored tensors that together give one or more weights."""

    model: PreTrainedModel
    name: str  # the first weight's name
    converter: Any  # None where one tensor is only renamed
    patterns: dict[str, str] = field(default_factory=dict)  # for each stored key, the pattern that matched it
    keys: dict[str, str] = field(default_factory=dict)  # the stored keys, by their names after renaming

    def load(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The weights by name. `read` gives the tensor that is stored under a key."""
        if self.converter is None:
            return {self.name: read(next(iter(self.patterns)))}
        converter = deepcopy(self.converter)  # it collects tensors in itself
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, read(key))
        weights = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in weights.items()}

    def store_lazily(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `load`: the tensors by their stored keys, each of which is meant to be read once."""
        unread: dict[str, Tensor] = {}

        def read(key: str) -> Tensor:
            if key not in unread:
                unread.update(self._store({name: loaded(weight).cpu() for name, weight in weights.items()}))
            return unread.pop(key)

        planned = self._store({name: placeholder(weight) for name, weight in weights.items()})
        return {key: LazyTensor(like, partial(read, key)) for key, like in planned.items()}

    def _store(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {next(iter(self.patterns)): weights[self.name]}
        # Renamings are left out and looked up, since some cannot be reversed.
        self.model._weight_conversions = [self.converter]
        prefix = f"{self.model.base_model_prefix}."
        keys = {name.removeprefix(prefix): key for name, key in self.keys.items()}
        tensors = revert_weight_conversion(self.model, weights)
        return {keys.get(name.removeprefix(prefix), name): tensor for name, tensor in tensors.items()}


def find_conversions(
    model: PreTrainedModel, stored_keys: Iterable[str], quantizer: Any = None
) -> Mapping[str, Conversion]:
    """Group the keys as `from_pretrained` does, by the first weight of each. Dropped keys are left out."""
    transforms = get_model_conversion_mapping(model, hf_quantizer=quantizer)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    weights, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, Conversion] = {}
    for key in sorted(stored_keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, weights)
        if name not in weights and key in weights:
            name, pattern = key, None
        if name in weights:
            renamed, _ = rename_source_key(key, renamings, [])
            matching = (each for each in converters if each.rename_source_key(renamed)[1])
            conversion = found.setdefault(name, Conversion(model, name, next(matching) if pattern else None))
            conversion.patterns[key], conversion.keys[renamed] = pattern or key, key
    return found


class Dequantizer:
    """Gives the values that training saw for a quantized base, one weight at a time."""

    def __init__(self, base: Base, settings: ModelConfig, dtype: torch.dtype, files: WeightFiles) -> None:
        """`dtype` is the one that training loaded the base in."""
        import_bitsandbytes()
        options = loading_options(settings, dtype, torch.device("cpu"))
        wanted = (options | dequantizing_options(base.config, settings)).get("quantization_config")
        self._quantizer, *_ = get_hf_quantizer(deepcopy(base.config), wanted, {"": "cpu"}, True, {})
        config = self._quantizer.quantization_config
        if config.quant_method != "bitsandbytes" and not getattr(config, "dequantize", False):
            raise InputError(
                f"model.name: {settings.name} is stored in {config.quant_method.value}, which cannot be "
                "unpacked for a merge. Use the adapter in final/, or train on the unquantized model."
            )
        self._dtype, self._files, self._model = dtype, files, empty_model(base, dtype)
        self._quantizer.preprocess_model(self._model, dtype=dtype, device_map={"": "cpu"})
        # These also collect the scales that are stored with a weight.
        self.conversions: Mapping[str, Conversion] = {}
        if self._quantizer.pre_quantized:
            self.conversions = find_conversions(self._model, files.placeholders, self._quantizer)

    def unpack(self, conversion: Conversion) -> dict[str, Tensor]:
        """Read and dequantize weights that are stored quantized."""
        weights = conversion.load(self._files.read)
        return {name: self._dequantize(name, weight) for name, weight in weights.items()}

    def round(self, name: str, weight: Tensor) -> Tensor:
        """Quantize and dequantize a weight that is stored unquantized, if loading quantized it."""
        if self._quantizer.pre_quantized or not self._quantizer.param_needs_quantization(self._model, name):
            return weight
        quantize = self._quantizer.get_quantize_ops().convert
        packed = quantize({name: [weight.to(self._dtype)]}, full_layer_name=name, model=self._model)
        return self._dequantize(name, packed[name])

    def _dequantize(self, name: str, weight: Any) -> Tensor:
        layer = self._model.get_submodule(name.rpartition(".")[0])
        if getattr(weight, "quant_state", None) is not None:
            from bitsandbytes.functional import dequantize_4bit

            values: Tensor = dequantize_4bit(weight.data, weight.quant_state)
            layer.quant_state = None  # or the scales of all layers would add up in memory
        elif getattr(weight, "SCB", None) is not None:
            values = weight.data * (weight.SCB[:, None] / 127)
        else:
            return torch.as_tensor(weight)
        return values.T if getattr(layer, "source_cls", None) is Conv1D else values  # GPT-2 transposes them


def empty_model(base: Base, dtype: torch.dtype) -> PreTrainedModel:
    """The base's own class, with its parameters on the meta device and its computed buffers on the CPU."""
    config = deepcopy(base.config)
    soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # which SDPA would ignore
    with init_empty_weights(include_buffers=False):
        model = auto_class(config).from_config(
            config,
            dtype=dtype,
            attn_implementation="eager" if soft_cap else None,
            experts_implementation="eager",
            trust_remote_code=base.options.get("trust_remote_code", False),
        )
    return model.eval()
