"""Write a safetensors file as a stream.

The library's writer wants every tensor in host memory at once, and the file would be read again for its hash.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_PIECE_BYTES = 2**25


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> str:
    """Write the file, without flushing it, and return its SHA-256."""
    digest = hashlib.sha256()
    with file.open("wb") as stream, ThreadPoolExecutor(1, "looptrain-hash") as hasher:
        for pieces in _in_batches(_pieces(tensors)):
            hashed = hasher.submit(list, map(digest.update, pieces))
            stream.writelines(pieces)
            with suppress(AttributeError, OSError):  # a hint to start writing now, which shortens the flush
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            hashed.result()
    return digest.hexdigest()


def _in_batches(pieces: Iterator[memoryview]) -> Iterator[list[memoryview]]:
    """Group the pieces for fewer writes, since an adapter has thousands of small tensors."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= _PIECE_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _pieces(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    # With the widest types first, and a header padded to 8 bytes, every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    entries, end = {}, 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield memoryview(len(header).to_bytes(8, "little") + header)
    for name in names:
        if tensors[name].numel():
            for piece in tensors[name].contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES):
                yield piece.cpu().numpy().data
