"""The model card: what a result was made from, how, and how well it did. It quotes no data."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import ModelCardData

from looptrain.config.load import dotted
from looptrain.config.schema import Config
from looptrain.runtime.summary import Summary
from looptrain.storage.files import write_text

_SHOWN_SECTIONS = ("model.", "lora.", "train.")
_SHOWN_DATA_KEYS = ("data.train_on", "data.too_long")
_PATH_KEYS = ("model.name", "model.chat_template", "lora.adapter")
_UNSHOWN_KEYS = ("train.output_dir", "train.peer_timeout", "train.time_limit")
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


def write_card(final: Path, config: Config, summary: Summary, preflight: dict[str, Any]) -> None:
    """Write README.md into `final`, with the header that the Hub reads."""
    base = config.model.name
    sources = [source.path for source in config.data.all_sources()]
    header = ModelCardData(
        base_model=base if _is_hub_id(base) else None,
        datasets=[path for path in sources if _is_hub_id(path)] or None,
        library_name="peft" if config.lora else "transformers",
        pipeline_tag="text-generation",
        tags=["looptrain", *(["lora"] if config.lora else [])],
    )
    method = "A full fine-tune"
    if config.lora:
        method = "A LoRA adapter" if config.model.quantization == "none" else "A QLoRA adapter"
    data = ", ".join(f"`{public_name(path)}`" for path in sources)
    step = summary.step if summary.final_step is None else summary.final_step
    counts = [(name.replace("_", " "), preflight[name]) for name in _COUNTS if name in preflight]
    counts.append(("dropped", sum(preflight.get("dropped", {}).values())))
    loader = ("peft", "AutoPeftModelForCausalLM") if config.lora else ("transformers", "AutoModelForCausalLM")
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {Path(config.train.output_dir).resolve().name}",
        f"{method} of `{public_name(base)}`, trained on {data} with looptrain. These are the weights of "
        f"step {step} of {summary.total_steps}. The terms of the base model and of the data apply.",
        "## Results",
        _results_table(summary, step),
        "## Use",
        "```python\nfrom {0} import {1}\n\nmodel = {1}.from_pretrained(folder_or_hub_id)\n```".format(
            *loader
        ),
        "The tokenizer in this folder has the template that was trained.",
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


def _results_table(summary: Summary, step: int | None) -> str:
    """The held-out metrics before training and at `step`, whose weights were kept."""
    first = summary.first_eval
    evaluations = filter(None, [summary.last_eval, summary.best_eval])
    final = next((line for line in evaluations if line["step"] == step), None)
    if not final:
        return "These weights were not evaluated on held-out rows."
    names = [name for name in final if name.startswith("eval/")]
    rows = [(name.removeprefix("eval/"), (first or {}).get(name), final[name]) for name in names]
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
            yield key, f"`{json.dumps(shown, ensure_ascii=False)}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
        return text.replace("|", "\\|")

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [header, ["---"] * len(header), *rows])
