"""Which models and types can be written as GGUF, and whether that needs llama.cpp's own programs."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from looptrain.config.schema import GgufType
from looptrain.errors import InputError
from looptrain.export.gguf.vocabulary import vocabulary_kind
from looptrain.export.programs import run_program
from looptrain.model.gguf_base import require_gguf_libraries
from looptrain.terminal import warn

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
OWN_TYPES = ("F16", "Q8_0", "Q4_0")
CONVERTER_TYPES = ("F16", "Q8_0")
_CONVERTER = "convert_hf_to_gguf.py"


def refuse_unwritable(config: PreTrainedConfig, tokenizer: Any, gguf_type: GgufType, key: str) -> None:
    require_gguf_libraries(key)
    obstacle = why_converter_is_needed(config, tokenizer)
    if obstacle and not _converter_knows(config):
        raise InputError(
            f"{key}: GGUF cannot be written for this model, because {obstacle}. Export it as merged, or "
            f"put the folder of a llama.cpp {_CONVERTER} that knows this model on PATH."
        )
    if not obstacle and context_length(config) < config.max_position_embeddings:
        warn(f"In GGUF this model is right only within its sliding window of {config.sliding_window} tokens.")
    direct = CONVERTER_TYPES if obstacle else OWN_TYPES
    if gguf_type not in direct and not shutil.which("llama-quantize"):
        raise InputError(
            f"export.gguf_type: {gguf_type} needs llama.cpp's llama-quantize on PATH. Install it, or choose "
            f"one of {', '.join(direct)}."
        )


def why_converter_is_needed(config: PreTrainedConfig, tokenizer: Any) -> str | None:
    """Why we cannot write this model ourselves."""
    if config.model_type not in ARCHITECTURES:
        return f"its architecture is {config.model_type} and not one of {', '.join(ARCHITECTURES)}"
    rope = config.rope_parameters
    known = (
        "default",
        "linear",
        "yarn",
        *(["llama3"] if ARCHITECTURES[config.model_type] == "llama" else []),
    )
    if rope["rope_type"] not in known or {"attention_factor", "mscale"} & set(rope):
        return f"of its {rope['rope_type']} rope scaling"
    if config.hidden_act != "silu":
        return f"of its {config.hidden_act} activation"
    if vocabulary_kind(tokenizer) is None:
        return "its tokenizer splits text in an unknown way"
    return None


def find_converter() -> Path | None:
    # Not shutil.which: a script need not be marked as executable.
    return next(
        (path for folder in os.get_exec_path() if os.path.isfile(path := Path(folder, _CONVERTER))), None
    )


def _converter_knows(config: PreTrainedConfig) -> bool:
    converter = find_converter()
    if converter is None or not config.architectures:
        return False
    return (
        config.architectures[0]
        in run_program([sys.executable, converter, "--print-supported-models"]).split()
    )


def context_length(config: PreTrainedConfig) -> int:
    """llama.cpp has no sliding window for these families."""
    longest: int = config.max_position_embeddings
    return min(getattr(config, "sliding_window", None) or longest, longest)
