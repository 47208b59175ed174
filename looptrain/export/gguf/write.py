"""Write a merged model as GGUF: the Llama layout by ourselves, any other through llama.cpp's converter."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from looptrain.config.schema import GgufType
from looptrain.errors import InputError
from looptrain.export.gguf.vocabulary import Spelling, add_vocabulary, vocabulary_kind
from looptrain.export.merge import save_merged
from looptrain.export.programs import run_program
from looptrain.inference.result import read_prompting
from looptrain.model.gguf_base import ROPE_DIVISORS, require_gguf_libraries, rope_divisors
from looptrain.terminal import warn

if TYPE_CHECKING:
    from gguf import GGUFWriter

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_OWN_TYPES = ("F16", "Q8_0", "Q4_0")
_CONVERTER_TYPES = ("F16", "Q8_0")
_CONVERTER = "convert_hf_to_gguf.py"


def refuse_unwritable(config: PreTrainedConfig, tokenizer: Any, gguf_type: GgufType, key: str) -> None:
    require_gguf_libraries(key)
    obstacle = _obstacle(config, tokenizer)
    if obstacle and not _converter_knows(config):
        raise InputError(
            f"{key}: GGUF cannot be written for this model, because {obstacle}. Export it as merged, or "
            f"put the folder of a llama.cpp {_CONVERTER} that knows this model on PATH."
        )
    if not obstacle and _context_length(config) < config.max_position_embeddings:
        warn(f"In GGUF this model is right only within its sliding window of {config.sliding_window} tokens.")
    direct = _CONVERTER_TYPES if obstacle else _OWN_TYPES
    if gguf_type not in direct and not shutil.which("llama-quantize"):
        raise InputError(
            f"export.gguf_type: {gguf_type} needs llama.cpp's llama-quantize on PATH. Install it, or choose "
            f"one of {', '.join(direct)}."
        )


def _obstacle(config: PreTrainedConfig, tokenizer: Any) -> str | None:
    """Why we cannot write this model ourselves."""
    if config.model_type not in _ARCHITECTURES:
        return f"its architecture is {config.model_type} and not one of {', '.join(_ARCHITECTURES)}"
    rope = config.rope_parameters
    known = (
        "default",
        "linear",
        "yarn",
        *(["llama3"] if _ARCHITECTURES[config.model_type] == "llama" else []),
    )
    if rope["rope_type"] not in known or {"attention_factor", "mscale"} & set(rope):
        return f"of its {rope['rope_type']} rope scaling"
    if config.hidden_act != "silu":
        return f"of its {config.hidden_act} activation"
    if vocabulary_kind(tokenizer) is None:
        return "its tokenizer splits text in an unknown way"
    return None


def _find_converter() -> Path | None:
    # Not shutil.which: a script need not be marked as executable.
    return next(
        (path for folder in os.get_exec_path() if os.path.isfile(path := Path(folder, _CONVERTER))), None
    )


def _converter_knows(config: PreTrainedConfig) -> bool:
    converter = _find_converter()
    if converter is None or not config.architectures:
        return False
    return (
        config.architectures[0]
        in run_program([sys.executable, converter, "--print-supported-models"]).split()
    )


def write_gguf(
    model: PreTrainedModel,
    tokenizer: Any,
    final: Path,
    prompts: list[list[int]],
    gguf_type: GgufType,
    file: Path,
) -> None:
    ourselves = _obstacle(model.config, tokenizer) is None
    direct = gguf_type in (_OWN_TYPES if ourselves else _CONVERTER_TYPES)
    first_type, first_file = (gguf_type, file) if direct else ("F16", file.with_suffix(".f16"))
    if ourselves:
        prompting = read_prompting(final)
        spelling = Spelling.as_trained(tokenizer, prompts, prompting.style == "chat")
        _write(model, spelling, prompting.stop_token_ids, first_type, first_file)
    else:
        merged = file.with_name("merged")
        save_merged(model, tokenizer, final, merged)
        options = ["--outfile", first_file, "--outtype", first_type.lower()]
        run_program([sys.executable, _find_converter(), merged, *options])
        shutil.rmtree(merged)
    if not direct:
        run_program(["llama-quantize", first_file, file, gguf_type])
        first_file.unlink()


def _write(model: PreTrainedModel, spelling: Spelling, stops: list[int], gguf_type: str, file: Path) -> None:
    import gguf

    config = model.config
    architecture = _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{gguf_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    add_vocabulary(writer, spelling, config.vocab_size, stops)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    head = "model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
    for name, weight in _tensors(model, pairs_adjacent=architecture == "llama"):
        # The head suffers most from four bits, and llama-quantize spares it too.
        kind = gguf.GGMLQuantizationType["Q8_0" if name == head and gguf_type == "Q4_0" else gguf_type]
        if weight.ndim == 1:
            kind = gguf.GGMLQuantizationType.F32
        elif weight.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F16
        data = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")) or name, data, raw_dtype=kind
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_shape(writer: "GGUFWriter", config: PreTrainedConfig) -> None:
    from gguf import RopeScalingType

    writer.add_context_length(_context_length(config))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _context_length(config: PreTrainedConfig) -> int:
    """llama.cpp has no sliding window for these families."""
    longest: int = config.max_position_embeddings
    return min(getattr(config, "sliding_window", None) or longest, longest)


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _tensors(model: PreTrainedModel, pairs_adjacent: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if model.config.rope_parameters["rope_type"] == "llama3":
        yield ROPE_DIVISORS, rope_divisors(model.config)
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if pairs_adjacent and (".q_proj." in name or ".k_proj." in name):
            # Transformers rotates a head's first half with its second; llama.cpp, neighbouring rows.
            weight = weight.unflatten(0, (-1, 2, _head_size(model.config) // 2)).transpose(1, 2).flatten(0, 2)
        yield name, weight
