"""Read a .gguf file as a Transformers config, model and tokenizer."""

from pathlib import Path

import torch
from tokenizers import Regex, decoders, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerFast as Tokenizer

ROPE_DIVISORS = "rope_freqs.weight"  # the tensor in which GGUF stores Llama 3's rope scaling

NO_MERGES = "\x01 \x01"  # GGUF cannot store an empty list. This merges control bytes, so it never applies.


def read_config(file: Path) -> PreTrainedConfig:
    """The file's architecture, with the settings that Transformers' reader skips."""
    import gguf
    from transformers.integrations.gguf.reader import read_gguf_metadata

    metadata, names = read_gguf_metadata(str(file))
    if metadata.get("split.count", 1) > 1:
        raise ValueError("it is one part of several, which `llama-gguf-split --merge` joins")
    architecture = metadata["general.architecture"]
    settings = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    config: PreTrainedConfig = AutoConfig.from_pretrained(file.parent, gguf_file=file.name)
    if "attention.key_length" in settings:
        config.head_dim = settings["attention.key_length"]
    if "blk.0.attn_output.bias" in names and hasattr(config, "attention_bias"):
        config.attention_bias = True
    if architecture in ("llama", "qwen2", "qwen3") and settings.get("rope.scaling.type", "none") != "none":
        config.rope_parameters |= {
            "rope_type": settings["rope.scaling.type"],
            "factor": settings["rope.scaling.factor"],
        }
        if original := settings.get("rope.scaling.original_context_length"):
            config.rope_parameters["original_max_position_embeddings"] = original
    if architecture == "llama" and ROPE_DIVISORS in names:
        (stored,) = (tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == ROPE_DIVISORS)
        _restore_llama3_scaling(config, torch.tensor(stored.data))
    return config


def read_model(file: Path, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Load the whole file as an unquantized model."""
    import gguf
    from transformers import GgufConfig
    from transformers.integrations.gguf.reader import read_gguf_metadata

    config = read_config(file)
    metadata, _ = read_gguf_metadata(str(file))
    is_bf16 = metadata.get("general.file_type") == gguf.LlamaFileType.MOSTLY_BF16
    dtype = dtype or (torch.bfloat16 if is_bf16 else torch.float16)
    loaded, report = AutoModelForCausalLM.from_pretrained(
        file.parent,
        gguf_file=file.name,
        config=config,
        dtype=dtype,
        quantization_config=GgufConfig(dequantize=True),
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ValueError(f"Transformers finds no {min(report['missing_keys'])} in it")
    # Transformers refuses to save a model loaded from GGUF, so its weights go into a fresh model.
    vars(loaded.config).pop("quantization_config", None)
    model = type(loaded).from_pretrained(
        None, config=loaded.config, state_dict=loaded.state_dict(), dtype=dtype
    )
    stops = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eot", "eos", "eom"))
    model.generation_config = GenerationConfig(
        bos_token_id=metadata.get("tokenizer.ggml.bos_token_id"),
        eos_token_id=[stop for stop in dict.fromkeys(stops) if stop is not None] or None,
    )
    return model.eval()


def _restore_llama3_scaling(config: PreTrainedConfig, divisors: torch.Tensor) -> None:
    """Set the rope scaling that gives these divisors. The file lacks its settings, so they are searched."""
    scaling = {"rope_type": "llama3", "factor": round(float(divisors.max()), 3), "low_freq_factor": 1.0}
    for power in (13, *range(4, 18)):  # Llama 3's own original context, 2**13, is tried first
        config.rope_parameters |= scaling | {
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 2**power,
        }
        if torch.allclose(rope_divisors(config), divisors, rtol=1e-3):
            return
    raise ValueError("its rope scaling is not Llama 3's")


def rope_divisors(config: PreTrainedConfig) -> torch.Tensor:
    """The number by which the rope scaling divides each rotary frequency."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, "cpu")
    return config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled


def read_tokenizer(file: Path) -> Tokenizer:
    """A tokenizer that splits text as llama.cpp does with this file."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import (
        convert_gguf_tokenizer,
        get_gguf_tokenizer,
    )

    architecture, vocabulary, settings = get_gguf_tokenizer(str(file))
    if vocabulary.get("merges") == [NO_MERGES]:
        vocabulary["merges"] = []
    backend, _ = convert_gguf_tokenizer(architecture, vocabulary)
    if pre_tokenizer := known_pre_tokenizers().get(vocabulary.get("pre_tokenizer_type", "")):
        backend.pre_tokenizer = pre_tokenizer
        backend.model.ignore_merges = vocabulary["pre_tokenizer_type"] in ("llama-bpe", "tekken")
    elif vocabulary["tokenizer_type"] == architecture == "llama":
        encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
        decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if vocabulary.get("add_prefix_space", True):
            encoding.insert(0, normalizers.Prepend("▁"))
            decoding.append(decoders.Strip(" ", left=1))
        backend.pre_tokenizer = None
        backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return Tokenizer(tokenizer_object=backend, **settings)


def known_pre_tokenizers() -> dict[str, pre_tokenizers.PreTokenizer]:
    """The pre-tokenizers, which split text into words before byte-level BPE, by llama.cpp's names."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_name = {"gpt-2": gpt2, "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), gpt2])}
    for name in ("llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"):
        split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[name]), "isolated")
        by_name[name] = pre_tokenizers.Sequence([split, as_bytes])
    return by_name
