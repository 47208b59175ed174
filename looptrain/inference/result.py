"""Load what a run made, as it was trained."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from looptrain.config.schema import Config
from looptrain.data.prompting import Prompting
from looptrain.errors import InputError
from looptrain.model.base import WEIGHTS, Base, find_base, weights_digest
from looptrain.model.load import grow_vocabulary, load_model, usable_attention
from looptrain.model.lora import load_adapter
from looptrain.runtime.device import choose, detect
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import read_json
from looptrain.terminal import warn

PROMPTING_FILE = "prompting.json"


@dataclass(frozen=True)
class Result:
    model: Any  # a PeftModel or a PreTrainedModel, in eval mode
    tokenizer: Any
    prompting: Prompting
    config: Config
    base: Base


def read_prompting(final: Path) -> Prompting:
    return Prompting(**read_json(final / PROMPTING_FILE))


def load_result(
    folder: RunFolder, *, device: str | None = None, precision: str | None = None, base_only: bool = False
) -> Result:
    """`base_only` gives the model as it was before training, with the trained tokenizer."""
    if not (folder.final / PROMPTING_FILE).exists():
        raise InputError(f"{folder.path} has no final/ yet. Run its training command to the end first.")
    config = folder.read_config()
    whole = config.lora is None and not base_only
    settings = config.model.model_copy(update={"attention": "auto"})
    base = find_base(
        settings.model_copy(update={"name": str(folder.final), "revision": None}) if whole else settings
    )
    # The run may have been trained on another machine, so only fp32 is taken over from it.
    precision = precision or ("fp32" if config.train.precision == "fp32" else "auto")
    # flash-attn runs on a GPU alone, and an export moves the model to the CPU.
    placement = choose(replace(detect(), flash_attention=False), device or "auto", precision)
    attention = usable_attention(base, settings, placement).value
    model = load_model(base, settings, attention, placement.dtype, torch.device(placement.device.value))
    trained_on = folder.read_summary().learning.get("content", {}).get(WEIGHTS)
    if trained_on and not whole and weights_digest(base) not in (trained_on, None):
        warn(
            f"{settings.name} no longer has the weights that {folder.path} was trained on, so what follows "
            f"may be wrong. Set model.name or model.revision in {folder.config} to the original."
        )
    tokenizer = AutoTokenizer.from_pretrained(folder.final, trust_remote_code=settings.trust_remote_code)
    if settings.added_tokens:
        grow_vocabulary(model, len(tokenizer))
    model.generation_config = GenerationConfig.from_pretrained(folder.final)
    if config.lora and not base_only:
        model = load_adapter(model, str(folder.final))
    return Result(model.eval(), tokenizer, read_prompting(folder.final), config, base)
