"""Which models looptrain writes as GGUF by itself."""

from typing import Any

from transformers import PreTrainedConfig

from looptrain.export.gguf.vocabulary import vocabulary_kind

# From Transformers' name to llama.cpp's.
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}


def why_converter_is_needed(config: PreTrainedConfig, tokenizer: Any) -> str | None:
    """Why looptrain cannot write this model itself, as the end of a sentence. None if it can."""
    config = config.get_text_config()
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


def context_length(config: PreTrainedConfig) -> int:
    """The context length, cut to any sliding window, which llama.cpp lacks for these architectures."""
    longest: int = config.max_position_embeddings
    return min(getattr(config, "sliding_window", None) or longest, longest)
