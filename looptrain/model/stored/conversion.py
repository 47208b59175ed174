"""Between the tensors in a model's files and the weights of its class, by Transformers' own conversions.

The two differ in their names, and also in their layout: a class may fuse experts that are stored one by one.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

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


@dataclass(eq=False)
class Conversion:
    """Stored tensors that together give one or more weights."""

    model: PreTrainedModel
    name: str  # of the first weight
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

    def store(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `load`: the tensors by their stored keys."""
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
