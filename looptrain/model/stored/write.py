"""Write new weights into a copy of a model's folder, a tensor at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from looptrain.model.stored.conversion import Conversion
from looptrain.model.stored.header import lay_out
from looptrain.model.stored.lazy import LazyTensor, loaded
from looptrain.model.stored.model import StoredModel
from looptrain.model.stored.processor import copy_processor_and_code, fetch_processor
from looptrain.storage.files import write_json
from looptrain.terminal import progress

_DTYPE_KEYS = "dtype", "torch_dtype"


@dataclass(frozen=True)
class _Part:
    """Tensors that are made together."""

    file: Path  # the base's file that they belong in
    planned: Mapping[str, Tensor]  # their shapes and types
    make: Callable[[], Mapping[str, Tensor]]


def write_model(
    stored: StoredModel,
    weights: Mapping[str, Tensor],
    trained: PreTrainedConfig,
    dtype: torch.dtype,
    out: Path,
) -> None:
    """Write `weights` under the names that `stored` has for them, and copy every other tensor from there.

    The weights may be lazy, and tied ones are one object. `trained` is the config of the model that has them.
    """
    _write_parts(list(_parts(stored, weights, dtype)), stored.files.paths, out)
    _write_config(stored, trained, dtype, out)
    fetch_processor(stored.base)
    copy_processor_and_code(stored.folder, out)


def _parts(stored: StoredModel, weights: Mapping[str, Tensor], dtype: torch.dtype) -> Iterator[_Part]:
    """All that is written: weights under their stored names, weights that had none, and the other tensors."""
    entries = stored.files.entries
    # The result has no quantization config, so a tower that is stored quantized is unpacked too.
    weights = {
        name: LazyTensor(_placeholder(stored.shapes[name]).to(dtype), partial(stored.read, name))
        for name in stored.packed
    } | dict(weights)
    converted: dict[Conversion, dict[str, Tensor]] = {}
    for name, conversion in stored.conversions.items():
        if name in weights:
            converted.setdefault(conversion, {})[name] = weights[name]
    for conversion, group in converted.items():
        planned = conversion.store({name: _placeholder(weight) for name, weight in group.items()})
        yield _Part(entries[min(conversion.patterns)].file, planned, partial(_store, conversion, group))

    written = {id(weight) for group in converted.values() for weight in group.values()}
    for name, weight in weights.items():
        if id(weight) not in written:  # such as a head that is no longer tied
            written.add(id(weight))
            file = (
                entries[min(stored.packed[name].patterns)].file
                if name in stored.packed
                else stored.files.paths[-1]
            )
            yield _Part(file, {name: weight}, partial(_as_part, name, partial(loaded, weight)))

    replaced = {key for conversion in {*converted, *stored.packed.values()} for key in conversion.patterns}
    for key, entry in entries.items():
        if key not in replaced:
            yield _Part(
                entry.file,
                {key: entry.placeholder()},
                partial(_as_part, key, partial(stored.files.read, key)),
            )


def _placeholder(weight: Tensor) -> Tensor:
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta")


def _store(conversion: Conversion, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return conversion.store({name: loaded(weight).cpu() for name, weight in weights.items()})


def _as_part(key: str, read: Callable[[], Tensor]) -> dict[str, Tensor]:
    return {key: read()}


def _write_parts(parts: list[_Part], base_files: list[Path], out: Path) -> None:
    """Write a safetensors file for each of the base's files. The headers come first, from the plan."""
    planned: dict[Path, dict[str, Tensor]] = {file: {} for file in base_files}
    for part in parts:
        planned[part.file] |= part.planned
    shards = [tensors for tensors in planned.values() if tensors]
    places: dict[str, tuple[str, int]] = {}
    for number, tensors in enumerate(shards, 1):
        name = (
            f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        )
        header, starts = lay_out(tensors, {"format": "pt"})
        (out / name).write_bytes(header)
        places |= {key: (name, start) for key, start in starts.items()}
    total = sum(tensor.nbytes for tensors in shards for tensor in tensors.values())
    with progress("Writing the weights", total, "B") as advance:
        for part in sorted(parts, key=lambda part: min(places[key] for key in part.planned)):
            advance(_write_part(part, places, out))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": total},
            "weight_map": {key: places[key][0] for key in sorted(places)},
        }
        write_json(out / "model.safetensors.index.json", index)


def _write_part(part: _Part, places: Mapping[str, tuple[str, int]], out: Path) -> int:
    """Returns the number of bytes written."""
    tensors = part.make()
    for key, planned in part.planned.items():
        name, start = places[key]
        assert (tensors[key].shape, tensors[key].dtype) == (planned.shape, planned.dtype), key
        if planned.numel():
            with (out / name).open("r+b") as stream:
                stream.seek(start)
                stream.write(tensors[key].cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return sum(planned.nbytes for planned in part.planned.values())


def _write_config(stored: StoredModel, trained: PreTrainedConfig, dtype: torch.dtype, out: Path) -> None:
    """The base's own file, with what training changed.

    `save_pretrained` would write this version's keys, and Transformers 4 would then miss `rope_theta`.
    """
    settings = json.loads((stored.folder / "config.json").read_bytes())
    own, type_name = stored.base.config, str(dtype).removeprefix("torch.")
    text = own.get_text_config()
    key = next((key for key in own.sub_configs if getattr(own, key, None) is text), "")
    of_text = settings.get(key) or settings  # some files have the decoder's settings at the top
    for table, before, after in (settings, own, trained), (of_text, text, trained.get_text_config()):
        for name, value in vars(after).items():
            is_changeable = name.startswith("vocab_size") or name == "tie_word_embeddings"
            if is_changeable and value != getattr(before, name, None):
                table[name] = value
    if settings.keys().isdisjoint(_DTYPE_KEYS):
        settings["dtype"] = type_name
    _set_storage(settings, type_name)
    settings["architectures"] = [stored.class_name]
    if stored.was_saved_by_looptrain:
        add_flat_rope(of_text)
    (out / "config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _set_storage(table: dict[str, Any], type_name: str) -> None:
    """Say in this table, and in those within it, that the weights are unquantized and of this type."""
    table.pop("quantization_config", None)
    table.update({key: type_name for key in _DTYPE_KEYS if key in table})
    for part in table.values():
        if isinstance(part, dict):
            _set_storage(part, type_name)


def add_flat_rope(table: dict[str, Any]) -> None:
    """Repeat Transformers 5's `rope_parameters` under the keys that version 4 reads."""
    rope = dict(table.get("rope_parameters") or {})
    if "rope_theta" in rope:
        table.setdefault("rope_theta", rope.pop("rope_theta"))
        if rope.get("rope_type", "default") != "default":
            table.setdefault("rope_scaling", rope)
