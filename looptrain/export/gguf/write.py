"""Write a merged model as GGUF: Llama-like models directly, any other through llama.cpp's converter."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from looptrain.config.schema import GgufType
from looptrain.export.gguf.support import (
    ARCHITECTURES,
    CONVERTER_TYPES,
    OWN_TYPES,
    context_length,
    find_converter,
    why_converter_is_needed,
)
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.vocabulary import add_vocabulary
from looptrain.export.merge import save_merged
from looptrain.export.programs import run_program
from looptrain.inference.result import read_prompting
from looptrain.model.gguf_model import ROPE_DIVISORS, rope_divisors

if TYPE_CHECKING:
    from gguf import GGUFWriter


def write_gguf(
    model: PreTrainedModel,
    tokenizer: Any,
    final: Path,
    prompts: list[list[int]],
    gguf_type: GgufType,
    file: Path,
) -> None:
    """Write `file`. `prompts` are some trained prompts, which show whether llama.cpp should add a BOS."""
    is_llama_like = why_converter_is_needed(model.config, tokenizer) is None
    is_direct_type = gguf_type in (OWN_TYPES if is_llama_like else CONVERTER_TYPES)
    first_type, first_file = (gguf_type, file) if is_direct_type else ("F16", file.with_suffix(".f16"))
    if is_llama_like:
        prompting = read_prompting(final)
        server_tokenizer = LlamaCppTokenizer.as_trained(tokenizer, prompts, prompting.style == "chat")
        write_llama_like(model, server_tokenizer, prompting.stop_token_ids, first_type, first_file)
    else:
        merged = file.with_name("merged")
        save_merged(model, tokenizer, final, merged)
        options = ["--outfile", first_file, "--outtype", first_type.lower()]
        run_program([sys.executable, find_converter(), merged, *options])
        shutil.rmtree(merged)
    if not is_direct_type:
        run_program(["llama-quantize", first_file, file, gguf_type])
        first_file.unlink()


def write_llama_like(
    model: PreTrainedModel,
    server_tokenizer: LlamaCppTokenizer,
    stop_token_ids: list[int],
    gguf_type: str,
    file: Path,
) -> None:
    """Write the file with the gguf library, in one of OWN_TYPES."""
    import gguf

    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{gguf_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, config)
    add_vocabulary(writer, server_tokenizer, config.vocab_size, stop_token_ids)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    head = "model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
    for name, weight in _tensors(model, interleave_rope=architecture == "llama"):
        # Four bits hurt the output head most, so it keeps more, as it does in llama-quantize.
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


def _add_architecture(writer: "GGUFWriter", config: PreTrainedConfig) -> None:
    from gguf import RopeScalingType

    writer.add_context_length(context_length(config))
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


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _tensors(model: PreTrainedModel, interleave_rope: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors to store, under their Transformers names."""
    if model.config.rope_parameters["rope_type"] == "llama3":
        yield ROPE_DIVISORS, rope_divisors(model.config)
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if interleave_rope and (".q_proj." in name or ".k_proj." in name):
            # RoPE rotates pairs of rows: i and i + half in Transformers, but 2i and 2i + 1 in llama.cpp.
            weight = weight.unflatten(0, (-1, 2, _head_size(model.config) // 2)).transpose(1, 2).flatten(0, 2)
        yield name, weight
