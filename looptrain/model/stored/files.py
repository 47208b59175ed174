"""The weight files of a Transformers folder: finding them, and reading single tensors."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from looptrain.errors import InputError
from looptrain.model.base import Base
from looptrain.model.stored.header import DTYPES
from looptrain.storage.files import read_json

_SINGLE_FILES = "model.safetensors", "pytorch_model.bin"  # in Transformers' order of preference


def local_folder(base: Base) -> Path:
    """The model's folder, or its snapshot in the Hub's cache."""
    return Path(cached_file(base.location, "config.json", revision=base.options.get("revision"))).parent


def weight_paths(folder: Path) -> list[Path]:
    """The files that Transformers would load. Empty unless all of them are there."""
    for name in _SINGLE_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                paths = [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]
            except (ValueError, KeyError):
                return []
            return paths if all(path.is_file() for path in paths) else []
    return []


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype

    def placeholder(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class WeightFiles:
    """Keeps no file open or mapped, since the pages of a map that were read count as the process's memory."""

    def __init__(self, folder: Path) -> None:
        self.paths = weight_paths(folder)
        if not self.paths:
            raise InputError(f"{folder} lacks some or all of its weight files. Put them back.")
        self._read_unmappable = lru_cache(1)(lambda file: torch.load(file, "cpu", weights_only=True))
        self.entries: dict[str, Entry] = {}
        for file in self.paths:
            try:
                self.entries |= self._entries_of(file)
            except (SafetensorError, RuntimeError) as error:
                raise InputError(f"{file} cannot be read: {error}. Put a complete copy there.") from None

    def read(self, key: str) -> Tensor:
        file = self.entries[key].file
        if file.suffix != ".safetensors":
            return self._unpickled(file)[key].detach().clone()
        with safe_open(file, "pt", backend="pread") as opened:
            tensor: Tensor = opened.get_tensor(key)
        return tensor

    def _entries_of(self, file: Path) -> dict[str, Entry]:
        if file.suffix != ".safetensors":
            tensors = self._unpickled(file).items()
            return {key: Entry(file, tuple(tensor.shape), tensor.dtype) for key, tensor in tensors}
        with safe_open(file, "pt", backend="pread") as opened:
            slices = ((key, opened.get_slice(key)) for key in list(opened.keys()))
            return {
                key: Entry(file, tuple(each.get_shape()), DTYPES[each.get_dtype()]) for key, each in slices
            }

    def _unpickled(self, file: Path) -> Mapping[str, Tensor]:
        """The tensors of a .bin file. One from before PyTorch 1.6 cannot be mapped, and is read whole."""
        tensors: Mapping[str, Tensor] = (
            torch.load(file, "cpu", weights_only=True, mmap=True)
            if zipfile.is_zipfile(file)
            else self._read_unmappable(file)
        )
        return tensors
