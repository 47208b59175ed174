"""Write a Llama-like model as GGUF, reading one tensor at a time from its safetensors files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from looptrain.errors import LooptrainError
from looptrain.export.gguf.file import GgufTensor, write_file
from looptrain.export.gguf.sampling import add_sampling
from looptrain.export.gguf.support import ARCHITECTURES, context_length
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.vocabulary import add_stops_and_template, add_vocabulary
from looptrain.model.gguf.model import ROPE_DIVISORS, rope_divisors

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType, GGUFWriter

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def write_llama_like(
    merged: Path,
    server_tokenizer: LlamaCppTokenizer,
    stop_token_ids: list[int],
    gguf_type: str,
    file: Path,
) -> None:
    """Write the decoder of the model in the folder `merged` to `file`, as F16, Q8_0 or Q4_0."""
    import gguf

    whole = AutoConfig.from_pretrained(merged, trust_remote_code=False)
    config = whole.get_text_config()
    config.tie_word_embeddings = getattr(whole, "tie_word_embeddings", config.tie_word_embeddings)
    writer = gguf.GGUFWriter(file, ARCHITECTURES[config.model_type])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{gguf_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, config)
    add_vocabulary(writer, server_tokenizer, config.vocab_size)
    add_stops_and_template(writer, server_tokenizer, stop_token_ids)
    add_sampling(writer, merged)
    write_file(writer, list(_tensors(merged, config, gguf_type)))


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


def _tensors(merged: Path, config: PreTrainedConfig, gguf_type: str) -> Iterator[GgufTensor]:
    """The tensors that the model uses, in its own order. The folder may hold others too."""
    import gguf

    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    places = _find_weights(merged, config.tie_word_embeddings)

    def encode(name: str, kind: "GGMLQuantizationType") -> np.ndarray:
        if name not in places:
            raise LooptrainError(f"The merged model has no {name}, so nothing was exported.")
        shard, key = places[name]
        with safe_open(shard, "pt") as stored:  # closing it releases the pages that were read
            weight = stored.get_tensor(key).float()
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            # RoPE rotates pairs of rows: i and i + half in Transformers, but 2i and 2i + 1 in llama.cpp.
            weight = weight.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
        return gguf.quantize(weight.numpy(), kind)

    if config.rope_parameters["rope_type"] == "llama3":
        divisors = rope_divisors(config).float()
        yield GgufTensor(ROPE_DIVISORS, divisors.shape, gguf.GGMLQuantizationType.F32, divisors.numpy)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config, attn_implementation="eager").state_dict()
    head = _EMBEDDINGS if config.tie_word_embeddings else _HEAD
    for name, weight in weights.items():
        if name == _HEAD and config.tie_word_embeddings:
            continue
        # Four bits hurt the output head most, so it keeps more, as it does in llama-quantize.
        kind = gguf.GGMLQuantizationType["Q8_0" if name == head and gguf_type == "Q4_0" else gguf_type]
        if weight.ndim == 1:
            kind = gguf.GGMLQuantizationType.F32
        elif weight.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F16
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        yield GgufTensor(stored_name, weight.shape, kind, partial(encode, name, kind))


def _find_weights(merged: Path, is_tied: bool) -> dict[str, tuple[Path, str]]:
    """Each weight's file and key, by its name in a plain causal model.

    The decoder's keys have a longer prefix in a multimodal checkpoint, and none in one without a head.
    """
    shards: dict[str, Path] = {}
    for shard in merged.glob("*.safetensors"):
        with safe_open(shard, "pt") as stored:
            shards |= dict.fromkeys(stored.keys(), shard)
    embeddings = min(
        (key for key in shards if key.endswith("embed_tokens.weight")), key=len, default=_EMBEDDINGS
    )
    prefix = embeddings.removesuffix("embed_tokens.weight")
    keys = {f"model.{key.removeprefix(prefix)}": key for key in shards if key.startswith(prefix)}
    if head := min((key for key in shards if key.endswith(_HEAD)), key=len, default=None):
        keys = dict.fromkeys([_HEAD, _EMBEDDINGS] if is_tied else [_HEAD], head) | keys
    return {name: (shards[key], key) for name, key in keys.items()}
