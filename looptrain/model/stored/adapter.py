"""Add an adapter to its base by PEFT's own merge, one layer at a time."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from looptrain.model.architecture import token_embeddings
from looptrain.model.load import grow_vocabulary
from looptrain.model.lora import load_adapter
from looptrain.model.stored.lazy import LazyTensor, loaded


def grow_streamed(model: PreTrainedModel, size: int) -> None:
    """Grow the vocabulary to `size` tokens. The embeddings and the head then stay in memory."""
    if size <= model.get_input_embeddings().weight.shape[0]:
        return
    copies: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    for layer in *token_embeddings(model), model.get_output_embeddings():
        if layer.weight not in copies:
            copies[layer.weight] = nn.Parameter(loaded(layer.weight), requires_grad=False)
        layer.weight = copies[layer.weight]
    grow_vocabulary(model, size)


def adapt(model: PreTrainedModel, final: Path) -> tuple[Any, dict[str, Tensor]]:
    """Load the adapter onto a streamed model. Returns that, and each merged weight as a lazy tensor.

    Tied weights stay one object while they are equal. Otherwise the model's config is set to untied.
    """
    places = {}
    for name in model.state_dict():
        owner, _, attribute = name.rpartition(".")
        places[name] = model.get_submodule(owner), attribute
    originals = {name: getattr(*place) for name, place in places.items()}
    adapted = load_adapter(model, str(final)).eval()

    tuners: dict[nn.Module, list[Any]] = defaultdict(list)
    replacements: dict[nn.Module, nn.Module] = {}
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            tuners[module.get_base_layer()].append(module)
        elif isinstance(module, ModulesToSaveWrapper):
            trained = module.modules_to_save[adapted.active_adapter]
            for path, original in module.original_module.named_modules():
                replacements[original] = trained.get_submodule(path)

    weights: dict[str, Tensor] = {}
    for name, (layer, attribute) in places.items():
        layer = replacements.get(layer, layer)
        if isinstance(layer, BaseTunerLayer):
            layer = layer.get_base_layer()
        # Fused experts have one tuner for each of their parameters.
        own = [each for each in tuners[layer] if getattr(each, "parameter_name", attribute) == attribute]
        weight = getattr(layer, attribute)
        weights[name] = LazyTensor(weight, partial(_merge, layer, attribute, own)) if own else weight
    if not _tie_again(weights, originals):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        weights = {name: weight.detach() for name, weight in weights.items()}
    return adapted, weights


@torch.no_grad()
def _merge(layer: nn.Module, attribute: str, tuners: list[Any]) -> Tensor:
    """Merge into copies of the layer's parameters, and leave the layer as it was."""
    before = dict(layer.named_parameters(recurse=False))
    try:
        for name in [attribute] if hasattr(tuners[0], "parameter_name") else before:
            setattr(layer, name, nn.Parameter(before[name].clone(), requires_grad=False))
        for tuner in tuners:
            tuner.merge()
        merged: Tensor = getattr(layer, attribute).detach()
        return merged
    finally:
        for name, weight in before.items():
            setattr(layer, name, weight)
        for tuner in tuners:
            tuner.merged_adapters.clear()


def _tie_again(weights: dict[str, Tensor], originals: Mapping[str, Tensor]) -> bool:
    """Make weights that were tied, and are still equal, one object. Returns whether all of them are."""
    first_names: dict[int, str] = {}
    for name, original in originals.items():
        first = weights[first_names.setdefault(id(original), name)]
        if weights[name] is not first and not torch.equal(weights[name], first):
            return False
        weights[name] = first
    return True
