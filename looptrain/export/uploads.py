"""What `push` uploads: a result's files without local paths, and without its prompts' text if so asked."""

import json
import re
from pathlib import Path
from typing import Any

from looptrain.config.schema import Config
from looptrain.data.prompting import PROMPTING_FILE
from looptrain.errors import InputError
from looptrain.export.destination import RECORD_FILE
from looptrain.model.stored.write import add_flat_rope
from looptrain.runs.card import prompt_forms
from looptrain.runs.result import read_format
from looptrain.runs.stored import StoredRun
from looptrain.storage.files import entries_of, read_json
from looptrain.storage.local_paths import without_local_paths
from looptrain.terminal import printable

Files = dict[str, Path | bytes]  # by their names in the repository
_CARD = "README.md"
_SHOWN_CHARACTERS = 2000  # of each text


def files_to_upload(source: Path, final: Path, base: str) -> Files:
    """The files of `source`, which is final/ or its merged export, but no hidden ones."""
    files: Files = {}
    for path in filter(Path.is_file, entries_of(source, "**/*")):
        name = path.relative_to(source)
        if path.name != RECORD_FILE and not any(part.startswith(".") for part in name.parts):
            files[name.as_posix()] = without_local_paths(path, base) or path
    if source != final and (final / _CARD).exists():
        card = (final / _CARD).read_text(encoding="utf-8")
        files[_CARD] = (_card_of_merged(card) if (final / "adapter_config.json").exists() else card).encode()
    return files


def mended_files(folder: StoredRun) -> Files:
    """What a final/ of format 1 lacks for a server: its prompt's form, and rope for Transformers 4."""
    files: Files = {}
    if not folder.has_final_of_format_1:
        return files
    if folder.prompting.form and isinstance(template := read_format(folder).tokenizer.chat_template, str):
        files["chat_template.jinja"] = template.encode()
    if (file := folder.final / "config.json").exists():
        settings = json.loads(without_local_paths(file) or file.read_bytes())
        add_flat_rope(settings.get("text_config") or settings)
        files[file.name] = json.dumps(settings, indent=2).encode()
    return files


def _card_of_merged(card: str) -> str:
    """An adapter's card, with the user's edits, for the model that the adapter is merged into."""
    auto = "AutoModelForImageTextToText" if "image-text-to-text" in card else "AutoModelForCausalLM"
    usage = (
        "The adapter is merged into these weights.\n\n"
        f"```python\nfrom transformers import {auto}\n\nmodel = {auto}.from_pretrained(folder_or_hub_id)\n```"
    )
    card = card.replace("\nlibrary_name: peft\n", "\nlibrary_name: transformers\n", 1)
    card = re.sub(r"```python\nfrom peft import .*?```", usage, card, count=1, flags=re.DOTALL)
    return re.sub(r"\nvLLM refuses an adapter .*\n", "", card)


def refuse_prompt_text(final: Path, config: Config) -> None:
    """Refuse to publish text of the training prompts, and show it."""
    prompting = read_json(final / PROMPTING_FILE)
    texts = {
        "the system prompt": prompting.get("system"),
        "the tools": prompting.get("tools"),
        "the template's variables": _text_variables(prompting, config),
        "data.prompt": prompt_forms(config),
    }
    shown = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items() if text}
    if shown:
        listed = "".join(
            f"\n  {name}: {text[:_SHOWN_CHARACTERS]}{' ...' if text[_SHOWN_CHARACTERS:] else ''}"
            for name, text in shown.items()
        )
        raise InputError(
            f"Nothing was pushed. The files in {final} hold this text of the training prompts:{listed}\n"
            "To publish it, add --prompt-text keep. To leave it out, add --prompt-text drop: whoever runs "
            "the model must then supply it."
        )


def without_prompt_text(files: Files, config: Config) -> Files:
    """Take it out of prompting.json, the card, and the preamble of each chat template."""

    def text_of(name: str) -> str:
        content = files[name]
        return content.decode() if isinstance(content, bytes) else content.read_text(encoding="utf-8")

    prompting = json.loads(text_of(PROMPTING_FILE))
    secret = _text_variables(prompting, config)

    def cleaned(template: str) -> str:
        for name in secret:
            template = re.sub(rf"\{{%- if {name} is not defined -%\}}\{{%- set .*\n", "", template, count=1)
        return re.sub(
            r"\{#- step: form -#\}.*?\{%- set messages = looptrain.chat -%\}\n", "", template, flags=re.S
        )

    kept = {name: value for name, value in prompting.get("template_kwargs", {}).items() if name not in secret}
    rest = {key: value for key, value in prompting.items() if key not in ("system", "tools", "form")}
    changed = {PROMPTING_FILE: json.dumps(rest | {"template_kwargs": kept}, indent=2)}
    for name in files:
        if name.endswith(".jinja"):
            changed[name] = cleaned(text_of(name))
        elif name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
            settings = json.loads(text_of(name))
            if isinstance(template := settings.get("chat_template"), str):
                changed[name] = json.dumps(settings | {"chat_template": cleaned(template)}, indent=2)
    if _CARD in files:
        card = re.sub(r"\n\| model.template_kwargs \|.*", "", text_of(_CARD)) if secret else text_of(_CARD)
        for form in prompt_forms(config):
            card = card.replace(f"\n{printable(form)}\n", "\n(not published)\n")
        changed[_CARD] = re.sub(r"\nThe template puts each message .*\n", "", card)
    return files | {name: text.encode() for name, text in changed.items()}


def _text_variables(prompting: dict[str, Any], config: Config) -> dict[str, Any]:
    """The template's variables, other than flags and numbers. The card also has those that it never reads."""
    variables = config.model.template_kwargs | prompting.get("template_kwargs", {})
    return {
        name: value for name, value in variables.items() if value and isinstance(value, str | list | dict)
    }
