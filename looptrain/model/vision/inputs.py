"""Putting images into a forward pass, wherever a batch's layout has put their placeholders.

The model runs as it does for text, and a hook replaces the placeholders' embeddings on their way to the
decoder. The model's own way would find the placeholders by their id, which a sampled answer can hold too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import Indices, Tree
from looptrain.data.example import Example, Image
from looptrain.kernels.tree_scope import as_tensor, on_device
from looptrain.model.architecture import both_ways_layers, decoder_of
from looptrain.model.vision.features import FrozenFeatures, TrainedFeatures
from looptrain.model.vision.tower import Features


class Shown(NamedTuple):
    """What the forward pass needs for its images."""

    inputs: dict[str, Tensor]  # further keyword arguments of the model
    tree: Tensor | None  # the prefix tree, which knows any tokens that see ahead
    offsets: list[int]  # for each example, how far the positions after it lie from the count of its tokens


@dataclass
class Vision:
    """One model's way to see. `sample` is a short example with an image, for the probes."""

    model: Any
    features: FrozenFeatures | TrainedFeatures
    sample: Example
    device: torch.device

    def __post_init__(self) -> None:
        self._decoder, self._both_ways = decoder_of(self.model), both_ways_layers(self.model.config)

    @contextmanager
    def showing(
        self,
        examples: Sequence[Example],
        paths: Sequence[Indices],
        shape: Sequence[int],
        tree: Tree | None = None,
        skipped: int = 0,
    ) -> Iterator[Shown]:
        """Show the examples' images to the forward pass inside the block.

        `paths` has the places of each example's tokens in the inputs, which have this `shape`. The first
        `skipped` places do not go through the model, since a cache has them.
        """
        size = shape[0] * shape[1]
        encoded: dict[Image, Features] = {}
        at_place: dict[int, tuple[Indices, Features]] = {}  # by the first place, as examples share images
        positions, offsets = np.zeros((4, size), np.int64), []
        for example, path in zip(examples, paths, strict=True):
            own = np.tile(np.arange(len(path)), (4, 1))  # a plain count, then Qwen's time, height and width
            offsets.append(0)
            for each in (each for each in example.images if each.end <= len(path)):
                if each.image not in encoded:
                    encoded[each.image] = self.features(each.image)
                features, places = encoded[each.image], each.placeholders(example.input_ids)
                at_place[path[each.start]] = path[places], features
                if len(grid := features.grid.numpy()):  # the text goes on after the grid's longer side
                    own[1:, places] = own[1, each.start] + grid
                    shift = int(grid.max()) + 1 - len(places)
                    own[1:, each.end :] += shift
                    offsets[-1] += shift
            positions[:, path] = own
        placed = [at_place[first] for first in sorted(at_place)]
        is_image = np.zeros(size, bool)
        for places, _ in placed:
            is_image[places] = True

        inputs = {}
        if any(len(features.grid) for _, features in placed):
            inputs["position_ids"] = on_device(
                positions[:, skipped:].reshape(4, shape[0], -1).copy(), self.device
            )
        if self._both_ways and tree is None:
            name = "token_type_ids" if self._both_ways == "all" else "mm_token_type_ids"
            inputs[name] = on_device(is_image.reshape(shape).astype(np.int64), self.device)
        elif self._both_ways and tree is not None:
            tree = replace(tree, ahead=_rest_of_run(is_image))
        values = [
            to_device(f.values, self.device) if f.values.is_cpu else f.values
            for p, f in placed
            if p[0] >= skipped
        ]
        with self._replacing_embeddings(is_image[skipped:].reshape(shape[0], -1), values):
            tensor = as_tensor(tree, self._both_ways == "all", slice(skipped)) if tree else None
            yield Shown(inputs, tensor, offsets)

    @contextmanager
    def _replacing_embeddings(self, is_image: np.ndarray, values: list[Tensor]) -> Iterator[None]:
        def replace_them(_: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if not values:
                return args, options
            embeddings = options["inputs_embeds"]
            first, *further = torch.cat(values, 1).to(embeddings.dtype)
            places = on_device(np.flatnonzero(is_image), self.device)
            changed = {
                "inputs_embeds": embeddings.flatten(0, 1).index_copy(0, places, first).view_as(embeddings)
            }
            if further:
                changed |= {
                    "visual_pos_masks": on_device(is_image, self.device),
                    "deepstack_visual_embeds": further,
                }
            return args, options | changed

        with self._decoder.register_forward_pre_hook(replace_them, with_kwargs=True):
            yield


def _rest_of_run(is_image: np.ndarray) -> Indices:
    """For each placeholder, how many more follow it directly. For any other token, 0."""
    ends = np.flatnonzero(np.r_[~is_image, True])
    places = np.arange(len(is_image))
    return np.where(is_image, ends[ends.searchsorted(places)] - 1 - places, 0)
