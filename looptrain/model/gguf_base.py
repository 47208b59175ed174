"""Turn a .gguf file into an ordinary model folder, once, so that nothing else has to know about GGUF."""

import hashlib
import struct
from pathlib import Path

import torch
from tokenizers import Regex, decoders, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerFast as Tokenizer

from looptrain.compat import TRANSFORMERS_FOR_GGUF, require
from looptrain.errors import InputError
from looptrain.model import ollama_store
from looptrain.storage.files import atomic_folder, cache_folder, write_text
from looptrain.storage.locks import file_lock
from looptrain.terminal import say, warn

ROPE_DIVISORS = "rope_freqs.weight"
_CONVERSION = 1  # part of the cache's key: raise it when a file would convert differently
_UNREADABLE = (ValueError, LookupError, RuntimeError, OSError, struct.error)


def is_gguf(name: str) -> bool:
    return name.startswith(ollama_store.PREFIX) or (
        name.lower().endswith(".gguf") and not Path(name).is_dir()
    )


def require_gguf_libraries(key: str) -> None:
    require(f"{key}: GGUF", "transformers", TRANSFORMERS_FOR_GGUF)
    require(f"{key}: GGUF", "gguf")


def converted_folder(name: str) -> Path:
    """`name` is a .gguf file or `ollama:NAME`."""
    in_store = name.startswith(ollama_store.PREFIX)
    file = (
        ollama_store.find_weights(name.removeprefix(ollama_store.PREFIX))
        if in_store
        else Path(name).expanduser()
    )
    if not file.is_file():
        present = ", ".join(sorted(path.name for path in file.parent.glob("*.gguf"))) or "none"
        raise InputError(f"model.name: there is no file {name} (.gguf files in that folder: {present}).")
    cache = cache_folder().resolve() / "models"
    cache.mkdir(parents=True, exist_ok=True)
    with file_lock(cache / ".lock"):
        folder = cache / f"{_content_hash(file, cache)}-{_CONVERSION}"
        if not folder.exists():
            require_gguf_libraries("model.name")
            say(f"Converting {name} to safetensors, once.")
            try:
                model, tokenizer = read_model(file), read_tokenizer(file)
            except _UNREADABLE as error:
                raise InputError(
                    f"model.name: {name} cannot be read: {str(error).rstrip('.')}. "
                    "If it is damaged, download it again. Otherwise name the Hub model that it came from."
                ) from None
            if not tokenizer.chat_template:
                warn(f"{name} holds no Jinja chat template. If it had one, name it as model.chat_template.")
            with atomic_folder(folder) as draft:
                model.save_pretrained(draft)
                tokenizer.save_pretrained(draft)
    return folder


def _content_hash(file: Path, cache: Path) -> str:
    """Hashing gigabytes takes a while, so the answer is kept for as long as the file is untouched."""
    stat = file.stat()
    identity = repr((str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    note = cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.txt"
    if not note.exists():
        with file.open("rb") as stream:
            write_text(note, hashlib.file_digest(stream, "sha256").hexdigest()[:24])
    return note.read_text(encoding="utf-8")


def read_model(file: Path, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Transformers' own reading of the file, with the settings that it leaves out put back."""
    import gguf
    from transformers import GgufConfig
    from transformers.integrations.gguf.reader import read_gguf_metadata

    metadata, names = read_gguf_metadata(str(file))
    if metadata.get("split.count", 1) > 1:
        raise ValueError("it is one part of several, which `llama-gguf-split --merge` joins")
    architecture = metadata["general.architecture"]
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    config = AutoConfig.from_pretrained(file.parent, gguf_file=file.name)
    if "attention.key_length" in own:
        config.head_dim = own["attention.key_length"]
    if "blk.0.attn_output.bias" in names and hasattr(config, "attention_bias"):
        config.attention_bias = True
    if architecture in ("llama", "qwen2", "qwen3") and own.get("rope.scaling.type", "none") != "none":
        config.rope_parameters |= {
            "rope_type": own["rope.scaling.type"],
            "factor": own["rope.scaling.factor"],
        }
        if original := own.get("rope.scaling.original_context_length"):
            config.rope_parameters["original_max_position_embeddings"] = original
    if architecture == "llama" and ROPE_DIVISORS in names:
        (stored,) = (tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == ROPE_DIVISORS)
        _restore_llama3_scaling(config, torch.tensor(stored.data))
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
    # A model that came from GGUF counts as quantized and refuses to be saved. Its weights are plain.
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
    """The file has only what the scaling comes to, so look for the settings that give it."""
    scaling = {"rope_type": "llama3", "factor": round(float(divisors.max()), 3), "low_freq_factor": 1.0}
    for power in (13, *range(4, 18)):
        config.rope_parameters |= scaling | {
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 2**power,
        }
        if torch.allclose(rope_divisors(config), divisors, rtol=1e-3):
            return
    raise ValueError("its rope scaling is not Llama 3's")


def rope_divisors(config: PreTrainedConfig) -> torch.Tensor:
    """By how much the scaling slows each rotary frequency, which is how GGUF states Llama 3's."""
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
    backend, _ = convert_gguf_tokenizer(architecture, vocabulary)
    if splitter := word_splitters().get(vocabulary.get("pre_tokenizer_type", "")):
        backend.pre_tokenizer = splitter
        backend.model.ignore_merges = vocabulary["pre_tokenizer_type"] in ("llama-bpe", "tekken")
    elif vocabulary["tokenizer_type"] == architecture == "llama":
        space = vocabulary.get("add_prefix_space", True)
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * space + [normalizers.Replace(" ", "▁")]
        )
        spelling = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(spelling + [decoders.Strip(" ", left=1)] * space)
    return Tokenizer(tokenizer_object=backend, **settings)


def word_splitters() -> dict[str, pre_tokenizers.PreTokenizer]:
    """The ways of splitting text before byte-level BPE, by llama.cpp's names for them."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    splitters = {"gpt-2": gpt2, "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), gpt2])}
    for name in ("llama-bpe", "qwen2", "tekken", "gpt-4o"):
        split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[name]), "isolated")
        splitters[name] = pre_tokenizers.Sequence([split, as_bytes])
    return splitters
