"""Load a finished run's model, with the tokenizer and the prompt format that it was trained with."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from looptrain.config.schema import Config, ModelConfig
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
    """A finished run, loaded for inference."""

    model: Any  # a PeftModel or a PreTrainedModel, in eval mode
    tokenizer: Any
    prompting: Prompting
    config: Config
    base: Base


def read_prompting(final: Path) -> Prompting:
    return Prompting(**read_json(final / PROMPTING_FILE))


def final_as_model(settings: ModelConfig, final: Path) -> ModelConfig:
    """The settings that load a full fine-tune's own weights in place of its base model's."""
    return settings.model_copy(update={"name": str(final), "revision": None})


def load_result(
    folder: RunFolder, *, device: str | None = None, precision: str | None = None, base_only: bool = False
) -> Result:
    """Load the run's final/. With `base_only`, load the model before training, with the trained tokenizer."""
    if not (folder.final / PROMPTING_FILE).exists():
        raise InputError(f"{folder.path} has no final/ yet. Run its training command to the end first.")
    config = folder.read_config()
    has_own_weights = config.lora is None and not base_only
    settings = config.model.model_copy(update={"attention": "auto"})
    base = find_base(final_as_model(settings, folder.final) if has_own_weights else settings)
    # This machine may lack the 16-bit type that the run was trained in, so only fp32 is carried over.
    precision = precision or ("fp32" if config.train.precision == "fp32" else "auto")
    # flash-attn is left off because it needs a GPU, and an export moves the model to the CPU.
    placement = choose(replace(detect(), flash_attention=False), device or "auto", precision)
    attention = usable_attention(base, settings, placement).value
    model = load_model(base, settings, attention, placement.dtype, torch.device(placement.device.value))
    trained_digest = folder.read_summary().learning.get("content", {}).get(WEIGHTS)
    if trained_digest and not has_own_weights and weights_digest(base) not in (trained_digest, None):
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
