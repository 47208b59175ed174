"""Read the vocabulary in a .gguf file, as a Transformers tokenizer."""

from pathlib import Path

from tokenizers import Regex, decoders, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast as Tokenizer


def read_tokenizer(file: Path) -> Tokenizer:
    """A tokenizer that splits text as llama.cpp does with this file."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import (
        convert_gguf_tokenizer,
        get_gguf_tokenizer,
    )

    architecture, vocabulary, settings = get_gguf_tokenizer(str(file))
    backend, _ = convert_gguf_tokenizer(architecture, vocabulary)
    if pre_tokenizer := known_pre_tokenizers().get(vocabulary.get("pre_tokenizer_type", "")):
        backend.pre_tokenizer = pre_tokenizer
        backend.model.ignore_merges = vocabulary["pre_tokenizer_type"] in ("llama-bpe", "tekken")
    elif vocabulary["tokenizer_type"] == architecture == "llama":
        space = vocabulary.get("add_prefix_space", True)
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * space + [normalizers.Replace(" ", "▁")]
        )
        decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(decoding + [decoders.Strip(" ", left=1)] * space)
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
