"""Read and write the tensors of a GGUF file one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from looptrain.terminal import progress

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter


@dataclass(frozen=True)
class GgufTensor:
    """A tensor of a GGUF file, whose data is read or computed only when it is needed."""

    name: str
    shape: tuple[int, ...]  # in torch's order
    kind: "GGMLQuantizationType"
    data: Callable[[], np.ndarray]  # as the file stores it

    @property
    def nbytes(self) -> int:
        from gguf import GGML_QUANT_SIZES

        block_size, block_bytes = GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // block_size * block_bytes


def write_file(writer: "GGUFWriter", tensors: Sequence[GgufTensor]) -> None:
    """Write the writer's metadata and then the tensors, with a progress bar."""
    for tensor in tensors:
        # With `raw_dtype`, any dtype but uint8 means that the shape counts weights and not bytes.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("float32"), tensor.nbytes, tensor.kind)
    total = sum(tensor.nbytes for tensor in tensors)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("Writing GGUF", total, "B") as advance:
            for tensor in tensors:
                writer.write_tensor_data(tensor.data())
                advance(tensor.nbytes)
    finally:
        writer.close()


def tensors_of(reader: "GGUFReader", file: Path) -> list[GgufTensor]:
    """The file's tensors. They bypass the reader's memory map, which would keep every page that was read."""

    def read(dtype: np.dtype, shape: tuple[int, ...], offset: int) -> np.ndarray:
        return np.fromfile(file, dtype, prod(shape), offset=offset).reshape(shape)

    return [
        GgufTensor(
            tensor.name,
            tuple(reversed(tensor.shape.tolist())),
            tensor.tensor_type,
            partial(read, tensor.data.dtype, tensor.data.shape, tensor.data_offset),
        )
        for tensor in reader.tensors
    ]
