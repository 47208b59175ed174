"""The model card: what a result was made from, how, and how well it did. It quotes no row."""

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
from looptrain.methods import DEFAULT_METHOD
from looptrain.model.architecture import is_multimodal
from looptrain.model.base import Base
from looptrain.runs.stored import StoredRun
from looptrain.runs.summary import Summary
from looptrain.storage.files import read_json, write_text
from looptrain.terminal import printable

_SHOWN_SECTIONS = ("model.", "lora.", "method.", "train.")
_SHOWN_DATA_KEYS = ("data.train_on", "data.too_long")
_PATH_KEYS = ("model.name", "model.chat_template", "lora.adapter", "train.init_from", "method.teacher")
_UNSHOWN_KEYS = ("train.output_dir", "train.peer_timeout", "train.time_limit", "method.rewards")
_NOT_IN_VLLM = {  # keys of adapter_config.json
    "use_dora": "DoRA",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained token rows",
}
_COUNTS = (
    "rows",
    "max_length",
    "train_examples",
    "eval_examples",
    "tokens",
    "targets",
    "truncated",
    "eval_overlap",
)


def write_card_of(
    final: Path, config: Config, summary: Summary, run: StoredRun, base: Base, model: Any
) -> None:
    size = model.config.get_text_config().vocab_size
    grown_to = size if size > base.config.get_text_config().vocab_size else None
    preflight, multimodal = run.preflight, is_multimodal(base.config)
    write_card(final, config, summary, preflight, multimodal=multimodal, grown_to=grown_to)


def write_card(
    final: Path,
    config: Config,
    summary: Summary,
    preflight: dict[str, Any],
    *,
    multimodal: bool = False,
    grown_to: int | None = None,
) -> None:
    """Write README.md into `final`, with the header that the Hub reads.

    `grown_to` is the size of the vocabulary, where added tokens have enlarged the base's.
    """
    base = config.model.name
    sources = [source.path for source in config.data.all_sources()]
    header = ModelCardData(
        base_model=base if _is_hub_id(base) else None,
        datasets=[path for path in sources if _is_hub_id(path)] or None,
        library_name="peft" if config.lora else "transformers",
        pipeline_tag="image-text-to-text" if multimodal else "text-generation",
        tags=[
            "looptrain",
            *(["lora"] if config.lora else []),
            *{short_name(config.method.name)} - {DEFAULT_METHOD},
        ],
    )
    method = "A full fine-tune"
    if config.lora:
        method = "A LoRA adapter" if config.model.quantization == "none" else "A QLoRA adapter"
    data = ", ".join(_code(public_name(path)) for path in sources)
    step = summary.step if summary.final_step is None else summary.final_step
    counts = [(name.replace("_", " "), preflight[name]) for name in _COUNTS if name in preflight]
    counts.append(("dropped", sum(preflight.get("dropped", {}).values())))
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_plain(Path(config.train.output_dir).resolve().name)}",
        f"{method} of {_code(public_name(base))}, trained on {data} with looptrain. These are the weights "
        f"of step {step} of {summary.total_steps}. The terms of the base model and of the data apply.",
        "## Results",
        _results_table(summary, step),
        "## Use",
        f"```python\n{_usage(config.lora is not None, multimodal, grown_to)}\n```",
        *_how_to_prompt(final, config),
        *_how_to_serve(final),
        "## Data",
        _table(("Count", "Value"), counts),
        "## Settings",
        _table(("Key", "Value"), _shown_settings(config, summary.choices)),
    ]
    write_text(final / "README.md", "\n\n".join(parts) + "\n")


def public_name(location: str) -> str:
    """A name that reveals no local folder: a Hub id or Ollama name as it is, or a path's last part."""
    is_public = _is_hub_id(location) or location.startswith("ollama:")
    return location if is_public else PureWindowsPath(location).name  # splits at either kind of slash


def _is_hub_id(name: str) -> bool:
    owner, _, rest = name.partition("/")
    looks_like_one = bool(rest) and owner[:1].isalnum() and "/" not in rest and not set(name) & set("*?:\\")
    return looks_like_one and not Path(owner).exists()


def _usage(is_adapter: bool, multimodal: bool, grown_to: int | None) -> str:
    """The lines that load the result with stock libraries."""
    auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
    if not is_adapter:
        return f"from transformers import {auto}\n\nmodel = {auto}.from_pretrained(folder_or_hub_id)"
    if not multimodal:
        auto = "AutoPeftModelForCausalLM"
        return f"from peft import {auto}\n\nmodel = {auto}.from_pretrained(folder_or_hub_id)"
    # PEFT's automatic class would load the causal class, whose weights may have other names.
    lines = [
        f"from peft import PeftConfig, PeftModel\nfrom transformers import {auto}\n",
        "config = PeftConfig.from_pretrained(folder_or_hub_id)",
        f"base = {auto}.from_pretrained(config.base_model_name_or_path, revision=config.revision)",
        *([f"base.resize_token_embeddings({grown_to})"] if grown_to else []),
        "model = PeftModel.from_pretrained(base, folder_or_hub_id)",
    ]
    return "\n".join(lines)


def prompt_forms(config: Config) -> list[str]:
    return list(dict.fromkeys(source.prompt for source in config.data.all_sources() if source.prompt))


def _how_to_prompt(final: Path, config: Config) -> Iterator[str]:
    prompting = _settings_in(final / PROMPTING_FILE)
    is_chat = prompting.get("style", "chat") == "chat"
    if is_chat:
        yield "The tokenizer in this folder has the template that was trained."
    if prompting.get("system"):
        yield "Training had a system prompt, which the template does not add. Send it with each request."
    if forms := prompt_forms(config):
        yield "The trained prompts have this form, with a row's values in the braces:"
        for form in map(printable, forms):
            fence = "`" * max(_backticks_in_a_row(form) + 1, 3)
            yield f"{fence}text\n{form}\n{fence}"
        if is_chat and prompting.get("form"):
            yield "The template puts each message of the user into it, so send the value alone."
        else:
            yield "Write each prompt in that form yourself."


def _how_to_serve(final: Path) -> Iterator[str]:
    adapter = _settings_in(final / "adapter_config.json")
    if refused := [name for key, name in _NOT_IN_VLLM.items() if adapter.get(key)]:
        yield (
            f"vLLM refuses an adapter with {' or '.join(refused)}, as this one has. Serve the merged model "
            "there: `looptrain export RUN --format merged` writes it, and "
            "`looptrain push RUN --format merged --repo USER/NAME` uploads it."
        )


def _settings_in(file: Path) -> dict[str, Any]:
    return dict(read_json(file)) if file.exists() else {}


def _backticks_in_a_row(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _plain(text: str) -> str:
    """Markdown that shows this text as it is. An underscore inside a word has no meaning, and stays."""
    return re.sub(r"[\\`*\[\]#~$]|\b_|_\b", r"\\\g<0>", html.escape(_one_line(text), quote=False))


def _code(text: str) -> str:
    """A code span, fenced by more backticks than the text has in a row."""
    longest = _backticks_in_a_row(text)
    fence, space = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{space}{_one_line(text)}{space}{fence}"


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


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
    for key, value in (dotted(config) | {"train.learning_rate": config.learning_rate}).items():
        if value is None or key in _UNSHOWN_KEYS:
            continue
        if key.startswith(_SHOWN_SECTIONS) or key in _SHOWN_DATA_KEYS:
            if value == "auto":
                value = choices.get(key.partition(".")[2], {}).get("value", value)
            shown = public_name(str(value)) if key in _PATH_KEYS else value
            yield key, _code(json.dumps(shown, ensure_ascii=False))


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
        return text.replace("|", "\\|")

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [header, ["---"] * len(header), *rows])
