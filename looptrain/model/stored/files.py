"""The weight files of a Transformers folder: finding them, reading a tensor, and the bytes of a new one."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from looptrain.errors import InputError
from looptrain.model.base import WEIGHT_FILES, Base
from looptrain.model.stored.lazy import loaded, placeholder
from looptrain.storage.files import read_json

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
PIECE_BYTES = 2**25  # the most that is copied from a GPU at once
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def local_folder(base: Base) -> Path:
    """The model's folder, or its snapshot in the Hub's cache."""
    return Path(cached_file(base.location, "config.json", revision=base.options.get("revision"))).parent


def weight_paths(folder: Path) -> list[Path]:
    """The files that Transformers would load. Empty unless all of them are there."""
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                paths = [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]
            except (ValueError, KeyError):
                return []
            return paths if all(path.is_file() for path in paths) else []
    return []


class WeightFiles:
    """Reads single tensors. It keeps no file mapped, since pages that were read count as process memory."""

    def __init__(self, folder: Path) -> None:
        self.paths = weight_paths(folder)
        if not self.paths:
            raise InputError(f"{folder} lacks some or all of its weight files. Put them back.")
        self._load_whole = lru_cache(1)(lambda file: torch.load(file, "cpu", weights_only=True))
        self.placeholders: dict[str, Tensor] = {}  # each key's shape and type
        self.file_of: dict[str, Path] = {}
        for file in self.paths:
            try:
                found = self._placeholders_in(file)
            except (SafetensorError, RuntimeError) as error:
                raise InputError(f"{file} cannot be read: {error}. Put a complete copy there.") from None
            self.placeholders |= found
            self.file_of |= dict.fromkeys(found, file)

    def read(self, key: str) -> Tensor:
        file = self.file_of[key]
        if file.suffix != ".safetensors":
            return torch.as_tensor(self._unpickled(file)[key]).detach().clone()
        with safe_open(file, "pt", backend="pread") as opened:
            return torch.as_tensor(opened.get_tensor(key))

    def _placeholders_in(self, file: Path) -> dict[str, Tensor]:
        if file.suffix != ".safetensors":
            return {key: placeholder(tensor) for key, tensor in self._unpickled(file).items()}
        with safe_open(file, "pt", backend="pread") as opened:
            slices = {key: opened.get_slice(key) for key in list(opened.keys())}
            return {
                key: torch.empty(each.get_shape(), dtype=DTYPES[each.get_dtype()], device="meta")
                for key, each in slices.items()
            }

    def _unpickled(self, file: Path) -> Any:
        """The tensors of a .bin file. Some on the Hub predate the zip format, and cannot be mapped."""
        if zipfile.is_zipfile(file):
            return torch.load(file, "cpu", weights_only=True, mmap=True)
        return self._load_whole(file)


def safetensors_bytes(
    tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> Iterator[memoryview]:
    """A safetensors file, in pieces. The library's own writer needs all tensors in memory at once."""
    # With the widest types first, and a header padded to 8 bytes, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield memoryview(len(header).to_bytes(8, "little") + header)
    for _, tensor in ordered:
        if tensor.numel():
            yield from _bytes_of(tensor)


def _bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    """A function of its own, so that a lazy tensor's data is freed before the next one is read."""
    data = loaded(tensor)
    assert data.shape == tensor.shape
    for piece in data.contiguous().view(-1).view(torch.uint8).split(PIECE_BYTES):
        yield piece.cpu().numpy().data
