"""Write a safetensors file as a stream.

The library's writer wants every tensor in host memory at once, and the file would be read again for its hash.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from looptrain.model.stored.header import lay_out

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
    header, starts = lay_out(tensors)
    yield memoryview(header)
    for name in starts:
        if tensors[name].numel():
            for piece in tensors[name].contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES):
                yield piece.cpu().numpy().data
