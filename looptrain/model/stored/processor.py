"""The files of a base that are neither weights nor its tokenizer: its processor's, and its own code."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from looptrain.data.render.preamble import preamble_steps, with_preamble_of
from looptrain.model.architecture import is_multimodal
from looptrain.model.base import Base
from looptrain.storage.files import read_json, write_json
from looptrain.storage.hub import fetch_ahead

_WITH_TEMPLATE = "processor_config.json", "chat_template.json"  # a processor prefers these to the tokenizer's
_FILES = (
    *_WITH_TEMPLATE,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def fetch_processor(base: Base) -> None:
    """Download the processor files of a multimodal model, which training does not need."""
    if is_multimodal(base.config):
        fetch_ahead(base.location, base.options.get("revision"), lambda get: list(map(get, _FILES)))


def copy_processor_and_code(source: Path, out: Path) -> None:
    settings = [source / name for name in _FILES if (source / name).is_file()]
    code = {file for each in (source / "config.json", *settings) for file in _code_named_in(each)}
    for file in *settings, *code:
        shutil.copyfile(file, out / file.name)


def save_tokenizer(tokenizer: Any, out: Path) -> None:
    """Save it, and give a template that the processor keeps for itself the same adaptations."""
    tokenizer.save_pretrained(out)
    _use_names_of_both_versions(out / "tokenizer_config.json")
    templates = tokenizer.chat_template
    adapted = (templates.get("default") if isinstance(templates, dict) else templates) or ""
    for file in (out / name for name in _WITH_TEMPLATE):
        settings = read_json(file) if preamble_steps(adapted) and file.exists() else {}
        if isinstance(template := settings.get("chat_template"), str):
            write_json(file, settings | {"chat_template": with_preamble_of(template, adapted)})


def _use_names_of_both_versions(file: Path) -> None:
    """Transformers 4, which many servers have, fails on two names of version 5. That reads the older ones."""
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
