"""Convert between token ids and the text that llama.cpp and Ollama read as those ids."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class LlamaCppTokenizer:
    """The trained tokenizer, and what llama.cpp adds to any text by itself: a BOS token or a space.

    Text that is sent to llama.cpp must leave those out, or the model would get them twice.
    """

    original: Any  # the Transformers tokenizer
    adds_bos: bool
    adds_space: bool  # at the start, and after every special token

    @classmethod
    def as_trained(cls, tokenizer: Any, prompts: list[list[int]], is_chat: bool) -> "LlamaCppTokenizer":
        """Choose what llama.cpp must add so that it tokenizes text as training did."""
        bos = [tokenizer.bos_token_id]
        adds_bos = all(ids[:1] == bos for ids in [tokenizer.encode("a"), *prompts])
        # llama.cpp adds a space both at the start and after special tokens, or in neither place. Some
        # tokenizers add only the first. If prompts hold special tokens, the template prints that one instead.
        last = tokenizer.tokenize(f"{tokenizer.eos_token}a" if is_chat or adds_bos else "a")
        return cls(tokenizer, adds_bos, any(piece.startswith("▁") for piece in last[-2:]))

    @classmethod
    def of_file(cls, file: Path, tokenizer: Any) -> "LlamaCppTokenizer":
        """Read what llama.cpp adds from a GGUF file's metadata."""
        from transformers.integrations.gguf.reader import read_gguf_metadata

        metadata, _ = read_gguf_metadata(str(file))
        default = metadata["tokenizer.ggml.model"] == "llama"
        flags = (
            metadata.get(f"tokenizer.ggml.{key}", default) for key in ("add_bos_token", "add_space_prefix")
        )
        return cls(tokenizer, *flags)

    def encode(self, text: str) -> list[int]:
        """The tokens that training gives this text."""
        if self.adds_bos:
            text = self.original.bos_token + text.removeprefix(self.original.bos_token)
        return list(self.original.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        """The text to send to llama.cpp so that it arrives at these tokens."""
        if self.adds_bos and ids[:1] == [self.original.bos_token_id]:
            ids = ids[1:]
        added = self.original.added_tokens_decoder
        parts = []
        for is_added, run in itertools.groupby(ids, key=added.__contains__):
            if is_added:
                parts += [added[token].content for token in run]
            else:
                parts.append(
                    self.decode_keeping_space([list(run)])[0].removeprefix(" " if self.adds_space else "")
                )
        return "".join(parts)

    def decode_keeping_space(self, runs: list[list[int]]) -> list[str]:
        """Decode each list of tokens after a letter, since a decoder drops a space at the very start."""
        backend = self.original.backend_tokenizer
        letter = backend.token_to_id("a")
        return [text[1:] for text in backend.decode_batch([[letter, *run] for run in runs], False)]
