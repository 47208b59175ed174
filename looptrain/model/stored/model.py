"""A model that stays in its files, and reads each weight as it is used."""

from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import build_glob_alternation

from looptrain.config.schema import ModelConfig
from looptrain.data.prompting import PROMPTING_FILE
from looptrain.errors import InputError
from looptrain.model.architecture import fused_experts, remove_towers, towers_of
from looptrain.model.base import Base, fetch_weights, find_base
from looptrain.model.gguf.base import is_gguf
from looptrain.model.quantization import FOUR_BIT, as_trained
from looptrain.model.stored.conversion import (
    Conversion,
    Dequantizer,
    empty_model,
    find_conversions,
)
from looptrain.model.stored.files import WeightFiles, local_folder
from looptrain.model.stored.lazy import LazyTensor, placeholder


def streamed_model(
    folder: Path, trust_remote_code: bool = False, dtype: torch.dtype | None = None, with_towers: bool = False
) -> PreTrainedModel:
    """Any Transformers folder as a model for forward passes on the CPU, by default in its config's type."""
    settings = ModelConfig(name=str(folder), trust_remote_code=trust_remote_code)
    base = find_base(settings)
    return StoredModel(base, settings).streamed(dtype or base.config.dtype or torch.float32, with_towers)


class StoredModel:
    """A model's files, read under the names and in the layout that its own class uses."""

    def __init__(
        self,
        base: Base,
        settings: ModelConfig,
        trained_in: torch.dtype = torch.float32,
        pack_experts: bool = True,
    ) -> None:
        """Weights are rounded as `load_model` rounds them with these settings, in the type `trained_in`."""
        fetch_weights(base)
        self.base, self.folder = base, local_folder(base)
        self.was_saved_by_looptrain = is_gguf(settings.name) or (self.folder / PROMPTING_FILE).exists()
        self.files = WeightFiles(self.folder)
        model = empty_model(base, torch.float32)
        self.class_name = type(model).__name__
        self._towers = tuple(f"{path}." for path in towers_of(model))
        self.shapes: Mapping[str, Tensor] = model.state_dict()
        self.conversions: dict[str, Conversion] = {}  # by weight; they read and write unquantized tensors
        self.packed: dict[str, Conversion] = {}  # by weight, for those that are stored quantized
        is_quantized = settings.quantization != "none" or getattr(base.config, "quantization_config", None)
        self._dequantizer = Dequantizer(base, settings, trained_in, self.files) if is_quantized else None
        self._settings, self._trained_in = settings, trained_in
        self._rounded_experts = set(
            fused_experts(model) if pack_experts and settings.quantization in FOUR_BIT else ()
        )

        plain = find_conversions(model, self.files.placeholders)
        for conversion in plain.values():
            names = conversion.load(self.files.placeholders.__getitem__)
            self.conversions |= dict.fromkeys(names, conversion)
        # A quantized weight is stored under other keys than a plain one, or with more keys for its scales.
        for first, conversion in (self._dequantizer.conversions if self._dequantizer else {}).items():
            if first not in plain:
                self.packed[first] = conversion
            elif conversion.patterns.keys() != plain[first].patterns.keys():
                self.packed |= {
                    name: conversion for name, each in self.conversions.items() if each is plain[first]
                }

    def read(self, name: str) -> Tensor:
        if self._dequantizer and name in self.packed:
            weight = self._dequantizer.unpack(self.packed[name])[name]
        else:
            weight = self.conversions[name].load(self.files.read)[name]
        if weight.shape != self.shapes[name].shape:
            raise InputError(
                f"{self.folder} stores {name} as {list(weight.shape)}, and its config.json asks for "
                f"{list(self.shapes[name].shape)}. Put back the files that belong together."
            )
        if name in self._rounded_experts:
            return as_trained(weight.to(self._trained_in), self._settings)
        if self._dequantizer and not name.startswith(self._towers):  # training never quantizes a tower
            return self._dequantizer.round(name, weight)
        return weight

    def streamed(self, dtype: torch.dtype, with_towers: bool = False) -> PreTrainedModel:
        """The model with a lazy tensor for each matrix. The rest is read at once."""
        model = empty_model(self.base, dtype)
        types, ties = loaded_types(model, dtype), model.get_expanded_tied_weights_keys(all_submodels=True)
        remove_towers(model, keep_images=with_towers)
        # A layer indexes its fused experts once for each expert, so the last two that were read are cached.
        read_experts = lru_cache(2)(lambda name: self.read(name).to(types[name]).contiguous())
        weights: dict[str, Tensor] = {}
        wanted = model.state_dict(keep_vars=True)
        for name, empty in wanted.items():
            if name in self.conversions or name in self.packed:
                read = partial(read_experts if empty.ndim == 3 else self.read, name)
                lazy = LazyTensor(placeholder(empty, types[name]), read)
                is_parameter = isinstance(empty, nn.Parameter)
                weight = lazy if is_parameter and empty.ndim > 1 else lazy.load()
                weights[name] = nn.Parameter(weight, requires_grad=False) if is_parameter else weight
        for target, source in ties.items():
            if target in weights:
                weights.setdefault(source, weights[target])
        for target, source in ties.items():
            # Transformers leaves two weights untied where both are stored, and differ.
            if source in weights and (target not in weights or torch.equal(weights[target], weights[source])):
                weights[target] = weights[source]
        for name, empty in wanted.items():
            owner, _, attribute = name.rpartition(".")
            if name in weights:
                setattr(model.get_submodule(owner), attribute, weights[name])
            elif empty.is_meta:
                raise InputError(f"{self.folder} lacks the weight {name}. Put a complete copy there.")
        return model


def loaded_types(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The type of each weight in a model of `dtype`. A class may keep some in float32, such as a router's."""
    kept = list(model._get_dtype_plan(dtype))
    pattern = build_glob_alternation(kept)[0] if kept else None
    return {
        name: torch.float32 if pattern and pattern.search(name) else weight.dtype
        for name, weight in model.state_dict().items()
    }
