"""Trained weights and optimizer state in safetensors files that any layout can read."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from looptrain.errors import InputError
from looptrain.model.architecture import causal_names, is_multimodal
from looptrain.model.stored.files import PIECE_BYTES, safetensors_bytes
from looptrain.model.stored.lazy import LazyTensor, placeholder
from looptrain.runs import migrations
from looptrain.runtime.sharding import local_shard, own_rows, sharded_like

Scalars = dict[str, int | float]  # optimizer state that is not a tensor


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def write_shard(file: Path, model: nn.Module, optimizers: Sequence[Optimizer]) -> tuple[str, Scalars]:
    """Write this rank's rows of each trained weight as `name`, and of its optimizer state as `name/key`.

    Returns the file's hash, and the optimizer state that is not tensors.
    """
    values: dict[str, Any] = {}
    for name, weight in trained_weights(model).items():
        values[name] = weight
        for optimizer in optimizers:
            values |= {f"{name}/{key}": value for key, value in optimizer.state.get(weight, {}).items()}
    tensors = {key: local_shard(value.detach()) for key, value in values.items() if isinstance(value, Tensor)}
    return write_tensors(file, tensors), {key: value for key, value in values.items() if key not in tensors}


def stored_names(file: Path) -> list[str]:
    with safe_open(file, "pt") as shard:
        return list(shard.keys())


@torch.no_grad()
def read_shards(
    files: Sequence[Path], model: nn.Module, optimizers: Sequence[Optimizer], scalars: Scalars
) -> None:
    """Load the weights, and the state of any optimizers given, from shards of any number of ranks."""
    weights = trained_weights(model)
    with ExitStack() as stack:
        shards = [stack.enter_context(safe_open(file, "pt")) for file in files]
        keys = list(shards[0].keys())
        names = _names_in_model(keys, model)
        for name in filter(migrations.may_lack_weight, weights.keys() - names.values()):
            del weights[name]
        _refuse_mismatch(files[0].parent, weights, {name: _shape(shards, key) for key, name in names.items()})
        for key, name in names.items():
            local_shard(weights[name]).copy_(_rows(shards, key, weights[name]))
        owners = {
            weight: (each, group)
            for each in optimizers
            for group in each.param_groups
            for weight in group["params"]
        }
        for key in [*keys, *scalars]:
            name, _, part = key.partition("/")
            if part and optimizers and name in names:
                weight = weights[names[name]]
                optimizer, group = owners[weight]
                value = scalars[key] if key in scalars else _state(shards, key, weight, optimizer, group)
                optimizer.state[weight][part] = value


def lazy_weights(files: Sequence[Path], model: nn.Module) -> dict[str, Tensor]:
    """The model's state dict with the stored weights. Each is joined from the shards when it is used."""

    def read(key: str, like: Tensor) -> Tensor:
        with ExitStack() as stack:
            return _rows([stack.enter_context(safe_open(file, "pt")) for file in files], key, like)

    own = model.state_dict(keep_vars=True)
    names = _names_in_model(stored_names(files[0]), model)
    if unknown := [name for name in names.values() if name not in own]:
        raise InputError(
            f"{files[0].parent} holds {unknown[0]}, which the base model lacks. Put the original back."
        )
    # Tied weights are one object, and the checkpoint has only the first of their names.
    lazy = {
        id(own[name]): LazyTensor(own[name], partial(read, key, placeholder(own[name])))
        for key, name in names.items()
    }
    return {name: lazy.get(id(weight), weight) for name, weight in own.items()}


def _state(shards: list[Any], key: str, weight: Tensor, optimizer: Any, group: dict[str, Any]) -> Tensor:
    """One tensor of a weight's optimizer state, on the device and in the form that the optimizer keeps."""
    if _shape(shards, key) != list(weight.shape):
        value: Tensor = shards[0].get_tensor(key).clone()
        counted_on_host = key.endswith("/step") and not group.get("fused")
        return value if counted_on_host else value.to(weight.device)
    rows = _rows(shards, key, weight)
    if getattr(optimizer, "is_paged", False):
        paged: Tensor = optimizer.get_state_buffer(weight, rows.dtype)
        return paged.copy_(rows)
    return sharded_like(weight, rows.to(weight.device))


def _shape(shards: list[Any], key: str) -> list[int]:
    """A tensor's shape before it was sharded."""
    shapes = [shard.get_slice(key).get_shape() for shard in shards]
    return [sum(shape[0] for shape in shapes), *shapes[0][1:]] if shapes[0] else []


def _rows(shards: list[Any], key: str, weight: Tensor) -> Tensor:
    """Collect the rows that this rank holds now, from whichever shards they were saved in."""
    if weight.ndim == 0:
        scalar: Tensor = shards[0].get_tensor(key).clone()
        return scalar
    wanted, parts, start = own_rows(weight), [], 0
    for shard in shards:
        stored = shard.get_tensor(key)  # mapped, so only the rows that are taken are read
        parts.append(stored[max(0, wanted.start - start) : max(0, wanted.stop - start)])
        start += len(stored)
    return torch.cat(parts)


def _names_in_model(keys: list[str], model: Any) -> dict[str, str]:
    """For each stored weight, its name in the model. A key with a slash is optimizer state."""
    weights = [key for key in keys if "/" not in key]
    if not hasattr(model, "config") or not is_multimodal(model.config):
        return {key: key for key in weights}
    inner, prefix = (
        (model.get_base_model(), "base_model.model.") if isinstance(model, PeftModel) else (model, "")
    )
    renaming = causal_names(inner)
    names = {
        key: migrations.multimodal_weight_name(key.removeprefix(prefix), inner, renaming) for key in weights
    }
    return {key: prefix + name for key, name in names.items() if name}


def _refuse_mismatch(folder: Path, weights: dict[str, nn.Parameter], stored: dict[str, list[int]]) -> None:
    wanted = {name: list(weight.shape) for name, weight in weights.items()}
    if differing := sorted(name for name in wanted | stored if wanted.get(name) != stored.get(name)):
        raise InputError(
            f"{folder} does not hold the weights that this run trains: {len(differing)} differ, such as "
            f"{differing[0]}. Use the [model] and [lora] settings that it was trained with."
        )


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> str:
    """Write the file, without flushing it, and return its SHA-256, so that it need not be read again."""
    digest = hashlib.sha256()
    with file.open("wb") as stream, ThreadPoolExecutor(1, "looptrain-hash") as hasher:
        for pieces in _in_batches(safetensors_bytes(tensors)):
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
        if size >= PIECE_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
