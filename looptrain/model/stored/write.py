"""Write a model's folder as its base has it: the weights a tensor at a time, then the other files."""

import json
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import get_relative_import_files

from looptrain.data.render.preamble import preamble_steps, with_preamble_of
from looptrain.model.architecture import is_multimodal
from looptrain.model.base import Base
from looptrain.model.stored.conversion import Conversion
from looptrain.model.stored.files import local_folder, safetensors_bytes
from looptrain.model.stored.lazy import LazyTensor, placeholder
from looptrain.model.stored.model import StoredModel
from looptrain.storage.files import read_json, write_json
from looptrain.storage.hub import fetch_ahead
from looptrain.terminal import progress

_DTYPE_KEYS = "dtype", "torch_dtype"
_WITH_TEMPLATE = "processor_config.json", "chat_template.json"  # a processor prefers these to the tokenizer's
_PROCESSOR_FILES = (
    *_WITH_TEMPLATE,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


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
    _write_shards(_shards(stored, weights, dtype), out)
    _write_config(stored, trained, dtype, out)
    fetch_processor(stored.base)
    copy_processor_and_code(stored.folder, out)


def _shards(
    stored: StoredModel, weights: Mapping[str, Tensor], dtype: torch.dtype
) -> list[dict[str, Tensor]]:
    """The lazy tensors that replace each of the base's files, by their stored keys."""
    files = stored.files
    shards: dict[Path, dict[str, Tensor]] = {file: {} for file in files.paths}
    # The result has no quantization config, so a tower that is stored quantized is unpacked too.
    weights = {
        name: LazyTensor(placeholder(stored.shapes[name], dtype), partial(stored.read, name))
        for name in stored.packed
    } | dict(weights)
    converted: dict[Conversion, dict[str, Tensor]] = {}
    for name, conversion in stored.conversions.items():
        if name in weights:
            converted.setdefault(conversion, {})[name] = weights[name]
    for conversion, group in converted.items():
        shards[files.file_of[min(conversion.patterns)]] |= conversion.store_lazily(group)

    written = {id(weight) for group in converted.values() for weight in group.values()}
    for name, weight in weights.items():
        if id(weight) not in written:  # such as a head that is no longer tied
            written.add(id(weight))
            packed = stored.packed.get(name)
            shards[files.file_of[min(packed.patterns)] if packed else files.paths[-1]][name] = weight

    replaced = {key for conversion in {*converted, *stored.packed.values()} for key in conversion.patterns}
    for key, like in files.placeholders.items():
        if key not in replaced:
            shards[files.file_of[key]][key] = LazyTensor(like, partial(files.read, key))
    return [tensors for tensors in shards.values() if tensors]


def _write_shards(shards: list[dict[str, Tensor]], out: Path) -> None:
    total = sum(tensor.nbytes for tensors in shards for tensor in tensors.values())
    weight_map: dict[str, str] = {}
    with progress("Writing the weights", total, "B") as advance:
        for number, tensors in enumerate(shards, 1):
            position = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            file = out / f"model{position}.safetensors"
            weight_map |= dict.fromkeys(tensors, file.name)
            with file.open("wb") as stream:
                for size in map(stream.write, safetensors_bytes(tensors, {"format": "pt"})):
                    advance(size)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
        write_json(out / "model.safetensors.index.json", index)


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
    if stored.was_saved_by_looptrain:  # an earlier run's result or a converted GGUF file may lack them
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


def fetch_processor(base: Base) -> None:
    """Download the processor files of a multimodal model, which training on text does not need."""
    if is_multimodal(base.config):
        fetch_ahead(base.location, base.options.get("revision"), lambda get: list(map(get, _PROCESSOR_FILES)))


def copy_processor_and_code(source: Path, out: Path) -> None:
    """Copy the processor's files, and the Python files that the model needs to load."""
    settings = [source / name for name in _PROCESSOR_FILES if (source / name).is_file()]
    code = {file for each in (source / "config.json", *settings) for file in _code_named_in(each)}
    for file in *settings, *code:
        shutil.copyfile(file, out / file.name)


def save_processor(base: Base, settings: dict[str, Any] | None, out: Path) -> None:
    """For a run on images, write the base's processor, with these settings and the tokenizer's template."""
    if settings is None:
        return
    fetch_processor(base)
    copy_processor_and_code(local_folder(base), out)
    (out / "chat_template.json").unlink(missing_ok=True)
    if (file := out / "preprocessor_config.json").exists():
        write_json(file, read_json(file) | settings)
    if (file := out / "processor_config.json").exists():
        own = {key: value for key, value in read_json(file).items() if key != "chat_template"}
        write_json(file, own | {key: own[key] | settings for key in own.keys() & {"image_processor"}})


def save_tokenizer(tokenizer: Any, out: Path) -> None:
    """Save it. Where the processor has its own chat template, that gets the same preamble."""
    tokenizer.save_pretrained(out)
    _use_names_of_both_versions(out / "tokenizer_config.json")
    templates = tokenizer.chat_template
    adapted = (templates.get("default") if isinstance(templates, dict) else templates) or ""
    for file in (out / name for name in _WITH_TEMPLATE):
        settings = read_json(file) if preamble_steps(adapted) and file.exists() else {}
        if isinstance(template := settings.get("chat_template"), str):
            write_json(file, settings | {"chat_template": with_preamble_of(template, adapted)})


def _use_names_of_both_versions(file: Path) -> None:
    """Replace two names that Transformers 4, which many servers have, cannot read. Version 5 reads both."""
    settings = read_json(file)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(file, settings)


def _code_named_in(settings: Path) -> Iterator[Path]:
    """The modules of an `auto_map` and those they import. Other Python files there are the user's own."""
    for named in (read_json(settings).get("auto_map") or {}).values():
        for name in filter(None, [named] if isinstance(named, str) else named):
            if (file := settings.with_name(Path(name.rpartition(".")[0]).name + ".py")).is_file():
                yield from (file, *map(Path, get_relative_import_files(file)))
