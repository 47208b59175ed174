"""What is published with a result: its model card, and config files without local paths.

The card says what the model was made from, how, and how well it did. It quotes no row.
"""

import html
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import ModelCardData

from looptrain.config.fields import short_name
from looptrain.config.load import dotted
from looptrain.config.schema import Config
from looptrain.data.prompting import PROMPTING_FILE
from looptrain.methods import DEFAULT_METHOD, METHODS
from looptrain.runs.serving import PROMPT_FORM, SYSTEM_PROMPT, Server, client_call, served_name, vllm
from looptrain.runs.summary import Summary
from looptrain.storage.files import read_json, write_text
from looptrain.terminal import printable
from looptrain.user_code import shown_name

CARD_FILE = "README.md"
_SHOWN_KEYS = ("model.", "lora.", "method.", "train.", "data.train_on", "data.too_long")
_HIDDEN_KEYS = ("train.output_dir", "train.peer_timeout", "train.time_limit", "method.rewards")
_NOT_IN_VLLM = {  # keys of adapter_config.json
    "use_dora": "DoRA",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained token rows",
}
_COUNTS = (
    *("rows", "max_length", "train_examples", "eval_examples"),
    *("tokens", "targets", "truncated", "eval_overlap"),
)
_FORM_IS_BUILT_IN = "The template puts each message of the user into it, so send the value alone."
_FORM_IS_IN_CALL = "The model needs each prompt in that form, and the call below fills it in."
_FORM_IS_MANUAL = "Write each prompt in that form yourself."
_MERGE_FIRST, _MERGED_BESIDE = "looptrain export .. --format merged && ", Path("../merged")


def write_card(
    final: Path, config: Config, summary: Summary, preflight: dict[str, Any], multimodal: bool
) -> None:
    """Write README.md into `final`, with the header that the Hub reads."""
    base, sources = config.model.name, [source.path for source in config.data.all_sources()]
    kind, tags = "A full fine-tune", ["looptrain"]
    if config.lora:
        kind = "A LoRA adapter" if config.model.quantization == "none" else "A QLoRA adapter"
        tags.append("lora")
    if config.method.name != DEFAULT_METHOD:
        tags.append(short_name(config.method.name))
    header = ModelCardData(
        base_model=base if _is_hub_id(base) else None,
        datasets=[path for path in sources if _is_hub_id(path)] or None,
        library_name="peft" if config.lora else "transformers",
        pipeline_tag="image-text-to-text" if multimodal else "text-generation",
        tags=tags,
    )
    data = ", ".join(_code(public_name(path)) for path in sources)
    step = summary.step if summary.final_step is None else summary.final_step
    counts = [(name.replace("_", " "), preflight[name]) for name in _COUNTS if name in preflight]
    counts.append(("dropped", sum(preflight.get("dropped", {}).values())))
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_plain(Path(config.train.output_dir).resolve().name)}",
        f"{kind} of {_code(public_name(base))}, trained on {data} with looptrain. These are the weights "
        f"of step {step} of {summary.total_steps}. The terms of the base model and of the data apply.",
        "## Results",
        _results_table(summary, step),
        "## Use",
        _loading_adapter(config, multimodal) if config.lora else _loading_model(multimodal),
        *_how_to_prompt(final, config),
        *_why_not_in_vllm(final),
        *_how_to_serve(_server_of_final(config), final, preflight),
        "## Data",
        _table(("Count", "Value"), counts),
        "## Settings",
        _table(("Key", "Value"), _shown_settings(config, summary.choices)),
    ]
    write_text(final / CARD_FILE, "\n\n".join(parts) + "\n")


def write_export_card(
    folder: Path, format: str, server: Server, config: Config, preflight: dict[str, Any]
) -> None:
    """Write README.md into an export."""
    parts = [
        f"# {_plain(server.model)}",
        f"A fine-tune of {_code(public_name(config.model.name))}, exported as `{format}` with looptrain.",
        *_how_to_prompt(folder, config),
        *_how_to_serve(server, folder, preflight),
    ]
    write_text(folder / CARD_FILE, "\n\n".join(parts) + "\n")


def card_for_merged(card: str, final: Path, config: Config, multimodal: bool) -> str:
    """An adapter's card for its merged model. Only parts that are as `write_card` wrote them are replaced."""
    adapter = _loading_adapter(config, multimodal)
    merged = f"The adapter is merged into these weights.\n\n{_loading_model(multimodal)}"
    card = card.replace(adapter, merged) if adapter in card else f"{card}\n## Merged weights\n\n{merged}\n"
    for advice in _why_not_in_vllm(final):
        card = card.replace(f"\n{advice}\n", "")
    card = card.replace(f"{_MERGE_FIRST}vllm serve {_MERGED_BESIDE} ", "vllm serve . ")
    return card.replace("\nlibrary_name: peft\n", "\nlibrary_name: transformers\n", 1)


def card_without_prompt_text(card: str, config: Config) -> str:
    """The card without the parts in which `write_card` shows `data.prompt` and the template's variables."""
    for form in prompt_forms(config):
        card = card.replace(_code_block(form), "(not published)")
    card = card.replace(SYSTEM_PROMPT, '"The system prompt, which is not published"')
    card = card.replace(f"text.join({PROMPT_FORM})", "text")
    card = card.replace(_FORM_IS_IN_CALL, _FORM_IS_MANUAL)
    variables = _table_row(("model.template_kwargs", _setting(config.model.template_kwargs)))
    return card.replace(f"\n{variables}", "").replace(_FORM_IS_BUILT_IN, _FORM_IS_MANUAL)


def prompt_forms(config: Config) -> list[str]:
    return list(dict.fromkeys(source.prompt for source in config.data.all_sources() if source.prompt))


def without_local_paths(file: Path, base_name: str | None = None) -> bytes | None:
    """The file's content with each path cut to its last part. None if it has no such path.

    `base_name` stands in for the path of an adapter's base.
    """

    def cleaned(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(name, each) for name, each in value.items()}
        names_a_file = key.endswith(("_path", "_file", "_dir")) and isinstance(value, str)
        if not names_a_file or not _is_path(value):
            return value
        return base_name if base_name and key == "base_model_name_or_path" else PureWindowsPath(value).name

    settings = read_json(file) if file.name.endswith("config.json") else None
    public = cleaned("", settings)
    return None if public == settings else json.dumps(public, indent=2).encode()


def _is_path(name: str) -> bool:
    """Whether it is more than a file's name or a Hub id. PureWindowsPath splits at either kind of slash."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or len(path.parts) > 2 or name.startswith(("~", "."))


def public_name(location: str) -> str:
    """A name that reveals no local folder: a Hub id or Ollama name as it is, or a path's last part."""
    is_public = _is_hub_id(location) or location.startswith("ollama:")
    return location if is_public else PureWindowsPath(location).name  # splits at either kind of slash


def _is_hub_id(name: str) -> bool:
    owner, _, rest = name.partition("/")
    looks_like_one = bool(rest) and owner[:1].isalnum() and "/" not in rest and not set(name) & set("*?:\\")
    return looks_like_one and not Path(owner).exists()


def _loading_model(multimodal: bool) -> str:
    auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
    code = f"from transformers import {auto}\n\nmodel = {auto}.from_pretrained(folder_or_hub_id)"
    return _code_block(code, "python")


def _loading_adapter(config: Config, multimodal: bool) -> str:
    if not multimodal:
        auto = "AutoPeftModelForCausalLM"
        code = f"from peft import {auto}\n\nmodel = {auto}.from_pretrained(folder_or_hub_id)"
        return _code_block(code, "python")
    # PEFT's automatic class would load the causal class, whose weights may have other names.
    auto = "AutoModelForImageTextToText"
    code = f"""from peft import PeftConfig, PeftModel
from transformers import {auto}, AutoTokenizer

config = PeftConfig.from_pretrained(folder_or_hub_id)
base = {auto}.from_pretrained(config.base_model_name_or_path, revision=config.revision)
"""
    if config.model.added_tokens:
        code += "tokens = len(AutoTokenizer.from_pretrained(folder_or_hub_id))\n"
        code += "base.resize_token_embeddings(max(tokens, base.get_input_embeddings().num_embeddings))\n"
    return _code_block(f"{code}model = PeftModel.from_pretrained(base, folder_or_hub_id)", "python")


def _how_to_prompt(folder: Path, config: Config) -> Iterator[str]:
    prompting = _settings_in(folder / PROMPTING_FILE)
    is_chat = prompting.get("style", "chat") == "chat"
    has_modelfile = (folder / "Modelfile").exists()
    if is_chat:
        yield "The chat template in this folder is the one that was trained."
    if prompting.get("image_settings") is not None:
        if any(folder.glob("*processor_config.json")):
            yield "Load `AutoProcessor` from this folder, since it sizes images as training did."
        yield "Send each image to a server as an `image_url` part of the user's message."
    if config.method.is_agent and prompting.get("tools"):
        yield f"It was trained with the tools in {PROMPTING_FILE}. Send them with each request."
    if prompting.get("system") and not has_modelfile:
        yield "Training had a system prompt, which the template does not add. Send it with each request."
    if forms := prompt_forms(config):
        yield "The trained prompts have this form, with a row's values in the braces:"
        yield from map(_code_block, forms)
        if not prompting.get("form"):
            yield _FORM_IS_MANUAL
        else:
            yield _FORM_IS_BUILT_IN if is_chat or has_modelfile else _FORM_IS_IN_CALL


def _server_of_final(config: Config) -> Server:
    """An adapter is served merged, since that is checked against training, and vLLM refuses some adapters."""
    name = served_name(Path(config.train.output_dir).resolve().name)
    if config.lora is None:
        return vllm(Path(), name, config)
    server = vllm(_MERGED_BESIDE, name, config)
    return server._replace(command=_MERGE_FIRST + server.command)


def _how_to_serve(server: Server, folder: Path, preflight: dict[str, Any]) -> Iterator[str]:
    yield "## Serve"
    yield "In this folder, serve the model:"
    yield _code_block(server.command, "sh")
    yield "Then call it from the same folder, after `pip install openai`:"
    yield _code_block(client_call(server, folder, _settings_in(folder / PROMPTING_FILE), preflight), "python")


def _why_not_in_vllm(final: Path) -> Iterator[str]:
    adapter = _settings_in(final / "adapter_config.json")
    if refused := [name for key, name in _NOT_IN_VLLM.items() if adapter.get(key)]:
        yield (
            f"vLLM refuses an adapter with {' or '.join(refused)}, as this one has. Serve the merged model "
            "there: `looptrain export RUN --format merged` writes it, and "
            "`looptrain push RUN --format merged --repo USER/NAME` uploads it."
        )


def _settings_in(file: Path) -> dict[str, Any]:
    return dict(read_json(file)) if file.exists() else {}


def _results_table(summary: Summary, step: int | None) -> str:
    """The held-out metrics before training and at `step`, whose weights were kept."""
    first = summary.first_eval
    evaluations = filter(None, [summary.last_eval, summary.best_eval])
    final = next((line for line in evaluations if line["step"] == step), None)
    if not final:
        return "These weights were not evaluated on held-out rows."
    names = [name for name in final if name.startswith("eval/")]
    rows = [(_plain(name.removeprefix("eval/")), (first or {}).get(name), final[name]) for name in names]
    return _table(("On held-out rows", "Before", "After"), rows)


def _shown_settings(config: Config, choices: dict[str, Any]) -> Iterable[tuple[str, str]]:
    """The settings that shape the result, each "auto" replaced by what was chosen."""
    public = config.with_pointers(lambda pointer: public_name(shown_name(pointer.value)))
    for key, value in (dotted(public) | {"train.learning_rate": config.learning_rate}).items():
        table, _, name = key.partition(".")
        # The text in a user's own settings may be anything, such as a local path or an API key.
        is_users_own = table == "method" and name != "name" and config.method.name not in METHODS
        is_private = key in _HIDDEN_KEYS or (is_users_own and not isinstance(value, int | float))
        if key.startswith(_SHOWN_KEYS) and value not in (None, []) and not is_private:
            yield key, _setting(choices.get(name, {}).get("value", value) if value == "auto" else value)


def _setting(value: Any) -> str:
    return _code(json.dumps(value, ensure_ascii=False))


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(map(_table_row, [header, ["---"] * len(header), *rows]))


def _table_row(values: Sequence[Any]) -> str:
    def cell(value: Any) -> str:
        text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
        return text.replace("|", "\\|")

    return f"| {' | '.join(map(cell, values))} |"


def _code_block(text: str, language: str = "text") -> str:
    fence = "`" * max(_backticks_in_a_row(text) + 1, 3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _backticks_in_a_row(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _plain(text: str) -> str:
    """Markdown that shows this text as it is. An underscore inside a word has no meaning, and stays."""
    return re.sub(r"[\\`*\[\]#~$]|\b_|_\b", r"\\\g<0>", html.escape(_one_line(text), quote=False))


def _code(text: str) -> str:
    """A code span, fenced by more backticks than the text has in a row."""
    longest = _backticks_in_a_row(text)
    fence, space = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{space}{_one_line(text)}{space}{fence}"


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
