"""Where an image's features come from: a frozen tower and its cache on the disk, or a tower in training."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from looptrain.data.example import Image
from looptrain.errors import InputError
from looptrain.model.architecture import towers_of
from looptrain.model.vision.tower import Features, Pixels, Tower
from looptrain.runtime.memory import reclaim_memory
from looptrain.storage.files import cache_folder, file_state, write_bytes

_IN_MEMORY = 8  # the latest features that are not on the disk, as of the images in a chat


def bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """What one token of an image's features takes on the disk."""
    further_layers = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    width: int = config.get_text_config().hidden_size
    return width * (1 + len(further_layers)) * frozen_dtype(dtype).itemsize


def frozen_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a frozen tower. Its features are kept, so they must not overflow as in fp16 they may."""
    return torch.float32 if dtype == torch.float16 else dtype


class TrainedFeatures:
    """Features with a gradient. Backward encodes each image again, so only one's activations are held."""

    def __init__(self, tower: Tower) -> None:
        self.tower = tower

    def __call__(self, image: Image) -> Features:
        pixels = self.tower.pixels(image)
        if not torch.is_grad_enabled():
            return self.tower.encode(pixels)
        return Features(*checkpoint(self.tower.encode, pixels, use_reentrant=False))


class FrozenFeatures:
    """Features that never change. Each is a file, named by the image, the tower's weights and the settings.

    Only the images that `reserve` has found space for are written. Any other is encoded when it is needed.
    """

    def __init__(self, load_tower: Callable[[], Tower]) -> None:
        self._load_tower = load_tower
        self._reserved: set[str] = set()
        self._encode = lru_cache(_IN_MEMORY)(lambda image: self._encoded(image, self.tower.pixels(image)))
        key = hashlib.sha256(repr([self.tower.processor.key, transformers.__version__]).encode())
        key.update(self.tower.model.config.to_json_string().encode())
        for tower in towers_of(self.tower.model).values():
            for weight in tower.state_dict().values():
                key.update(_bytes_of(weight))
        self.folder = cache_folder() / "features" / key.hexdigest()[:32]

    @cached_property
    def tower(self) -> Tower:
        return self._load_tower()

    def __call__(self, image: Image) -> Features:
        return self._read(image) or self._encode(image)

    def has(self, image: Image) -> bool:
        return self._path(image).exists()

    def reserve(self, images: Iterable[Image], token_bytes: int, limit: float) -> list[Image]:
        """The first images whose features fit. For their space, the oldest features of others are deleted."""
        files = {path: state for path in self.folder.parent.glob("*/*") if (state := file_state(path))}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            limit = min(
                limit, (shutil.disk_usage(self.folder).free + sum(each[0] for each in files.values())) / 2
            )
        except OSError:  # the cache is read-only
            return []
        fitting = []
        for image in images:
            size = image.tokens * (token_bytes + 3 * 8) + 1024  # with its grid and the file's header
            if size <= limit:
                fitting.append(image)
                files.pop(self._path(image), None)
                limit -= size
        for path, (size, _, _) in sorted(files.items(), key=lambda file: -file[1][1]):
            if (limit := limit - size) < 0:
                with suppress(OSError):
                    path.unlink()
        self._reserved = {image.digest for image in fitting}
        return fitting

    def write(self, images: Sequence[Image]) -> None:
        """Encode those of the reserved images that the cache lacks. Other threads prepare their pixels."""
        if missing := [image for image in images if not self.has(image)]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                for image, pixels in zip(missing, pool.map(self.tower.pixels, missing), strict=True):
                    self._encoded(image, pixels)

    def release_tower(self) -> None:
        """Free the tower's memory. It is loaded again if features turn out to be missing."""
        device = self.tower.device
        del self.tower
        reclaim_memory(device)

    @torch.no_grad()
    def _encoded(self, image: Image, pixels: Pixels) -> Features:
        features = Features(*(each.cpu().contiguous() for each in self.tower.encode(pixels)))
        if not features.values.isfinite().all():
            raise InputError(
                f"The model's tower gives NaN or infinity for {image.path}. Fetch the model again."
            )
        if image.digest in self._reserved:
            with suppress(OSError):  # a full disk only costs time
                write_bytes(self._path(image), save(features._asdict() | {"checksum": _checksum(features)}))
        return features

    def _read(self, image: Image) -> Features | None:
        """The stored features, unless they are missing or damaged."""
        with suppress(OSError, SafetensorError, KeyError):
            stored = load(self._path(image).read_bytes())
            features = Features(stored["values"], stored["grid"])
            if torch.equal(stored["checksum"], _checksum(features)):
                return features
        return None

    def _path(self, image: Image) -> Path:
        return self.folder / f"{image.digest}.safetensors"


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _checksum(features: Features) -> Tensor:
    return torch.tensor([zlib.crc32(_bytes_of(each)) for each in features])
