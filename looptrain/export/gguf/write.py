"""GGUF files, a tensor at a time: write a Llama-like model, copy another converter's file, read one back."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from looptrain.errors import LooptrainError
from looptrain.export.check import check_failed
from looptrain.export.gguf.tokenizer import (
    LlamaCppTokenizer,
    add_stops_and_template,
    add_vocabulary,
    vocabulary_kind,
)
from looptrain.model.gguf.read import ROPE_DIVISORS, read_config, read_model, rope_divisors
from looptrain.model.stored.lazy import LazyTensor, loaded
from looptrain.model.stored.model import streamed_model
from looptrain.runtime.memory import free_bytes
from looptrain.storage.files import read_json
from looptrain.terminal import progress

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter

# From Transformers' name to llama.cpp's.
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_SAMPLING = {  # from the names in generation_config.json to those of GGUFWriter's methods
    "temperature": "add_sampling_temp",
    "top_k": "add_sampling_top_k",
    "top_p": "add_sampling_top_p",
    "min_p": "add_sampling_min_p",
    "repetition_penalty": "add_sampling_penalty_repeat",
}
# Ollama stores the image and audio towers beside the decoder, and llama.cpp refuses a file that has them.
_TOWER_TENSOR = re.compile(r"^(v|a|mm)\.|vision|visual|audio")
_TOWER_KEY = re.compile(r"\.(vision|audio|mm)\.")
# The reader's own fields, what the writer adds by itself, and a name made from a temporary folder's.
_NOT_COPIED = re.compile(r"^GGUF\.|^general\.(architecture|alignment|name|parameter_count)$")
_ROPE_SCALING = re.compile(r"\.rope\.scaling\.")


@dataclass(frozen=True)
class GgufTensor:
    """A tensor of a GGUF file, whose data is read or computed only when it is needed."""

    name: str
    shape: tuple[int, ...]  # in torch's order
    kind: "GGMLQuantizationType"
    data: Callable[[], np.ndarray]  # as the file stores it

    @property
    def nbytes(self) -> int:
        from gguf import GGML_QUANT_SIZES

        block_size, block_bytes = GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // block_size * block_bytes


def why_unsupported(config: PreTrainedConfig, tokenizer: Any) -> str | None:
    """Why `write_gguf` cannot write this model, to follow "because". None if it can."""
    config = config.get_text_config()
    if config.model_type not in ARCHITECTURES:
        return f"its architecture is {config.model_type} and not one of {', '.join(ARCHITECTURES)}"
    rope, scalings = config.rope_parameters, {"default", "linear", "yarn"}
    if ARCHITECTURES[config.model_type] == "llama":
        scalings.add("llama3")
    if rope["rope_type"] not in scalings or {"attention_factor", "mscale"} & set(rope):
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


def write_gguf(
    merged: Path, tokenizer: LlamaCppTokenizer, stop_token_ids: list[int], gguf_type: str, file: Path
) -> None:
    """Write the decoder of the model in the folder `merged` to `file`, as F16, Q8_0 or Q4_0."""
    import gguf

    model = streamed_model(merged, dtype=torch.float32)
    config = model.config.get_text_config()
    writer = gguf.GGUFWriter(file, ARCHITECTURES[config.model_type])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{gguf_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, config)
    add_vocabulary(writer, tokenizer, config.vocab_size)
    add_stops_and_template(writer, tokenizer, stop_token_ids)
    _add_sampling(writer, merged)
    _write_file(writer, list(_converted_tensors(model, gguf_type)))


def rewrite(
    source: Path, merged: Path, tokenizer: LlamaCppTokenizer, stop_token_ids: list[int], file: Path
) -> None:
    """Copy the decoder in `source` to `file`, a tensor at a time. `merged` is what `source` was made from.

    Other converters miss added tokens, stop tokens, the template or how words are split. So the vocabulary
    is written again wherever looptrain knows its kind.
    """
    import gguf

    try:
        reader = gguf.GGUFReader(source)
    except (ValueError, LookupError) as error:
        raise LooptrainError(f"it wrote a file that cannot be read: {error}") from None
    fields = reader.fields
    writer = gguf.GGUFWriter(file, fields["general.architecture"].contents())
    tensors = [tensor for tensor in _tensors_of(reader, source) if not _TOWER_TENSOR.search(tensor.name)]
    embeddings = next((tensor for tensor in tensors if tensor.name == "token_embd.weight"), None)
    if embeddings is None:
        raise LooptrainError("it did not recognize the names of the model's tensors")
    # A special kind of tokenizer, such as Gemma 4's, splits text better than the generic one that we write.
    is_common_kind = fields["tokenizer.ggml.model"].contents() in ("llama", "gpt2")
    if is_common_kind and vocabulary_kind(tokenizer.original):
        add_vocabulary(writer, tokenizer, embeddings.shape[0])
    add_stops_and_template(writer, tokenizer, stop_token_ids)
    _add_sampling(writer, merged)
    left_out = [_NOT_COPIED, _TOWER_KEY]
    scaling = fields.get(f"{writer.arch}.rope.scaling.type")
    if scaling and scaling.contents() in ("", "default"):
        left_out.append(_ROPE_SCALING)  # Ollama writes a factor of zero for it, and then divides by that
    for key, field in fields.items():
        if key not in writer.kv_data[0] and field.data and not any(each.search(key) for each in left_out):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    del reader, fields  # they hold an object for every token
    _write_file(writer, tensors)


def read_back(file: Path) -> PreTrainedModel:
    """The file as a float32 model. A Llama-like one reads each weight when it is used, and then drops it."""
    import gguf

    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    tensors = {tensor.name: tensor for tensor in _tensors_of(reader, file)}
    count = sum(tensor.n_elements for tensor in reader.tensors)
    del reader  # it holds an object for every token
    if architecture not in ARCHITECTURES.values() or any("_exps." in name for name in tensors):
        # Only Transformers' own reader knows how other architectures are stored, and it reads all at once.
        if 2 * count * torch.float32.itemsize > free_bytes(torch.device("cpu")):
            raise ValueError("it does not fit in memory")
        return read_model(file, torch.float32)

    config = read_config(file)
    with init_empty_weights(include_buffers=False):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    tensors.setdefault("output.weight", tensors["token_embd.weight"])

    def read(name: str) -> torch.Tensor:
        weight = torch.from_numpy(gguf.dequantize(tensors[name].data(), tensors[name].kind))
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            # The file interleaves the two halves of each head.
            return weight.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return weight

    for path, module in model.named_modules():
        for leaf, empty in list(module.named_parameters(recurse=False)):
            name = f"{names.get_name(path)}.{leaf}"
            if name not in tensors:
                raise check_failed(f"it has no {name}")
            setattr(module, leaf, torch.nn.Parameter(LazyTensor(empty, partial(read, name)), False))
    return model.eval()


def sampling_settings(folder: Path) -> dict[str, Any]:
    """Those that the folder's generation_config.json names, and that llama.cpp and Ollama have too."""
    file = folder / "generation_config.json"
    settings = read_json(file) if file.exists() else {}
    return {name: settings[name] for name in _SAMPLING if isinstance(settings.get(name), int | float)}


def _tensors_of(reader: "GGUFReader", file: Path) -> list[GgufTensor]:
    """The file's tensors. They bypass the reader's memory map, which would keep every page that was read."""

    def read(dtype: np.dtype, shape: tuple[int, ...], offset: int) -> np.ndarray:
        return np.fromfile(file, dtype, prod(shape), offset=offset).reshape(shape)

    return [
        GgufTensor(
            tensor.name,
            tuple(reversed(tensor.shape.tolist())),
            tensor.tensor_type,
            partial(read, tensor.data.dtype, tensor.data.shape, tensor.data_offset),
        )
        for tensor in reader.tensors
    ]


def _add_sampling(writer: "GGUFWriter", folder: Path) -> None:
    for name, value in sampling_settings(folder).items():
        getattr(writer, _SAMPLING[name])(value)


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


def _converted_tensors(model: PreTrainedModel, gguf_type: str) -> Iterator[GgufTensor]:
    """The decoder's weights and the output head, under llama.cpp's names."""
    import gguf

    config = model.config.get_text_config()
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    weights = {f"model.{name}": weight for name, weight in model.get_decoder().named_parameters()}
    head = model.get_output_embeddings().weight
    if head is not model.get_input_embeddings().weight:
        weights["lm_head.weight"] = head

    def encode(name: str, kind: "GGMLQuantizationType") -> np.ndarray:
        weight = loaded(weights[name])
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            # RoPE rotates pairs of rows: i and i + half in Transformers, but 2i and 2i + 1 in llama.cpp.
            weight = weight.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
        return gguf.quantize(weight.numpy(), kind)

    if config.rope_parameters["rope_type"] == "llama3":
        divisors = rope_divisors(config).float()
        yield GgufTensor(ROPE_DIVISORS, divisors.shape, gguf.GGMLQuantizationType.F32, divisors.numpy)
    for name, weight in weights.items():
        # Four bits hurt the output head most, so it keeps more, as it does in llama-quantize.
        kind = gguf.GGMLQuantizationType["Q8_0" if weight is head and gguf_type == "Q4_0" else gguf_type]
        if weight.ndim == 1:
            kind = gguf.GGMLQuantizationType.F32
        elif weight.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F16
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        yield GgufTensor(stored_name, weight.shape, kind, partial(encode, name, kind))


def _write_file(writer: "GGUFWriter", tensors: Sequence[GgufTensor]) -> None:
    """Write the writer's metadata and then the tensors, with a progress bar."""
    for tensor in tensors:
        # With `raw_dtype`, any dtype but uint8 means that the shape counts weights and not bytes.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("float32"), tensor.nbytes, tensor.kind)
    total = sum(tensor.nbytes for tensor in tensors)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("Writing GGUF", total, "B") as advance:
            for tensor in tensors:
                writer.write_tensor_data(tensor.data())
                advance(tensor.nbytes)
    finally:
        writer.close()
