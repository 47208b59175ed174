"""The tower: the image encoder and its projector, which turn pixels into embeddings for the decoder."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from looptrain.config.schema import ModelConfig
from looptrain.data.example import Image, PlacedImages, Tokens
from looptrain.data.render.processor import ImageProcessor
from looptrain.errors import InputError
from looptrain.kernels.tree_scope import swapped
from looptrain.model.architecture import place_of, towers_of, unwrapped
from looptrain.model.base import Base
from looptrain.model.stored.lazy import loaded
from looptrain.model.stored.model import StoredModel
from looptrain.storage.images import ImageError, Picture, decode, digest_of, read_content

TYPE_IDS = ("token_type_ids", "mm_token_type_ids")  # the families' names for "1 at an image's tokens"
Pixels = dict[str, Any]  # the processor's output for one image


class Features(NamedTuple):
    values: Tensor  # [layers, tokens, width]: the embeddings, then what Qwen3-VL adds to its first layers
    grid: Tensor  # [3, tokens] on the host: Qwen's positions within the image; [0, tokens] in other models


def load_towers(base: Base, dtype: torch.dtype, device: torch.device) -> Any:
    """The base model with only its towers in memory. They are never quantized."""
    model = StoredModel(base, ModelConfig(name=base.location), dtype).streamed(dtype, with_towers=True)
    towers = list(towers_of(model).values())
    for module in model.base_model, *(each for tower in towers for each in tower.modules()):
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(loaded(weight).to(device), weight.is_floating_point()))
    for tower in towers:
        tower.to(device)
    return model


def attach_towers(model: Any, base: Base, dtype: torch.dtype, device: torch.device) -> None:
    """Give a model that was loaded without them its towers, as parts that are trained and saved with it."""
    if not (towers := towers_of(load_towers(base, dtype, device))):
        raise InputError(f"images.train_tower: {base.config.model_type} has no image tower. Remove it.")
    for path, tower in towers.items():
        setattr(*place_of(model, path), tower)


def picture_of(image: Image) -> Picture:
    """Read an image again. It must be the one that its tokens were made for."""
    try:
        content = read_content(Path(image.path))
        if digest_of(content) != image.digest:
            raise ImageError("has changed since it was read. Put it back")
        return decode(content)
    except ImageError as error:
        raise InputError(f"The image {image.path} {error}.") from None


def pixel_inputs(
    model: Any, processor: ImageProcessor, input_ids: Tokens, images: PlacedImages
) -> dict[str, Any]:
    """All but the tokens that the model's own forward pass takes for one row, as its processor gives it."""
    if not images:
        return {}
    inputs = processor.inputs([picture_of(each.image) for each in images])
    types = torch.zeros(1, len(input_ids), dtype=torch.long)
    for each in images:
        types[0, each.placeholders(input_ids)] = 1
    inputs |= {name: types for name in TYPE_IDS if name in inputs}
    del inputs["input_ids"], inputs["attention_mask"]
    return for_function(unwrapped(model).base_model.forward, inputs, model.device)


def for_function(function: Any, inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The inputs that the function names, on the device."""
    names = inspect.signature(function).parameters
    return {name: torch.as_tensor(value).to(device) for name, value in inputs.items() if name in names}


@dataclass(frozen=True)
class Tower:
    """A model's towers with their processor. Each image goes through alone, so no batch changes it."""

    model: Any  # the multimodal model, with its towers
    processor: ImageProcessor
    dtype: torch.dtype
    device: torch.device

    @property
    def inner(self) -> Any:
        """The model without its head. It has the methods for images."""
        return unwrapped(self.model).base_model

    def pixels(self, image: Image) -> Pixels:
        return self.processor.inputs([picture_of(image)])

    def encode(self, pixels: Pixels) -> Features:
        inner = self.inner
        output = self._run(**for_function(inner.get_image_features, pixels, self.device), return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        values = torch.stack(list(map(_by_token, layers)))
        ones = torch.ones(1, values.shape[1], dtype=torch.long)
        if not hasattr(inner, "get_rope_index"):
            return Features(values.to(self.dtype), ones[:0])
        grid, _ = inner.get_rope_index(ones, mm_token_type_ids=ones, image_grid_thw=pixels["image_grid_thw"])
        return Features(values.to(self.dtype), grid[:, 0])

    @contextmanager
    def lent_to(self, model: Any) -> Iterator[None]:
        """Inside the block, the model's own forward pass takes pixels, though it may have no towers."""
        inner = unwrapped(model).base_model
        run = wraps(inner.get_image_features)(lambda *args, **options: self._run(*args, **options))
        with swapped({} if inner is self.inner else {(inner, "get_image_features"): run}):
            yield

    def _run(self, *args: Any, **options: Any) -> Any:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.inner.get_image_features(*args, **options)


def _by_token(layer: Any) -> Tensor:
    """Features as [tokens, width]. Depending on the family, they come as a tensor or as a list of them."""
    return torch.cat(
        [each.reshape(-1, each.shape[-1]) for each in ([layer] if torch.is_tensor(layer) else layer)]
    )
