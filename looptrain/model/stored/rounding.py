"""The values that a quantized weight stands for. An adapter was trained on those, and is added to them."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import get_hf_quantizer

from looptrain.compat import import_bitsandbytes
from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.model.quantization import dequantizing_options, loading_options
from looptrain.model.stored.conversion import Conversion, find_conversions
from looptrain.model.stored.empty import empty_model
from looptrain.model.stored.files import WeightFiles


def is_quantized(base: Base, settings: ModelConfig) -> bool:
    return settings.quantization != "none" or bool(getattr(base.config, "quantization_config", None))


class Rounding:
    """Applies the quantizer that training loaded the base with, to one weight at a time."""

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
            self.conversions = find_conversions(self._model, files.entries, self._quantizer)

    def unpack(self, conversion: Conversion) -> dict[str, Tensor]:
        """Weights that are stored quantized."""
        weights = conversion.load(self._files.read)
        return {name: self._dequantize(name, weight) for name, weight in weights.items()}

    def round(self, name: str, weight: Tensor) -> Tensor:
        """A weight that is stored unquantized, as it was after loading."""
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
        return values.T if getattr(layer, "source_cls", None) is Conv1D else values  # GPT-2 stores them so
