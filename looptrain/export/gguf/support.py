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

# Those that looptrain writes itself, from Transformers' name to llama.cpp's.
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# The types that each writer makes directly. Any other is written as F16, then goes through llama-quantize.
OWN_TYPES = ("F16", "Q8_0", "Q4_0")
CONVERTER_TYPES = ("F16", "Q8_0")
_CONVERTER = "convert_hf_to_gguf.py"


def refuse_unwritable(config: PreTrainedConfig, tokenizer: Any, gguf_type: GgufType, asked_by: str) -> None:
    """Refuse a model or type that cannot be written on this machine. `asked_by` is the setting or flag."""
    require_gguf_libraries(asked_by)
    reason = why_converter_is_needed(config, tokenizer)
    if reason and not _converter_knows(config):
        raise InputError(
            f"{asked_by}: GGUF cannot be written for this model, because {reason}. Export it as merged, or "
            f"put the folder of a llama.cpp {_CONVERTER} that knows this model on PATH."
        )
    if not reason and context_length(config) < config.max_position_embeddings:
        warn(f"In GGUF this model is right only within its sliding window of {config.sliding_window} tokens.")
    direct_types = CONVERTER_TYPES if reason else OWN_TYPES
    if gguf_type not in direct_types and not shutil.which("llama-quantize"):
        raise InputError(
            f"export.gguf_type: {gguf_type} needs llama.cpp's llama-quantize on PATH. Install it, or choose "
            f"one of {', '.join(direct_types)}."
        )


def why_converter_is_needed(config: PreTrainedConfig, tokenizer: Any) -> str | None:
    """Why looptrain cannot write this model itself, as the end of a sentence. None if it can."""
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
    """llama.cpp's conversion script, if it is on PATH."""
    # shutil.which would miss a script that is not marked as executable.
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
    """The context length, cut to any sliding window, which llama.cpp lacks for these architectures."""
    longest: int = config.max_position_embeddings
    return min(getattr(config, "sliding_window", None) or longest, longest)
