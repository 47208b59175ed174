"""Convert between token ids and the text that llama.cpp and Ollama read as those ids."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Spelling:
    """What llama.cpp adds to a text by itself, and so what the text must leave out."""

    tokenizer: Any
    adds_bos: bool
    adds_space: bool  # at the start, and after every special token

    @classmethod
    def as_trained(cls, tokenizer: Any, prompts: list[list[int]], is_chat: bool) -> "Spelling":
        bos = [tokenizer.bos_token_id]
        adds_bos = all(ids[:1] == bos for ids in [tokenizer.encode("a"), *prompts])
        # Some tokenizers put a space at the start and none after special tokens, which llama.cpp cannot
        # do. Where prompts hold special tokens, it is told to add none, and the template has the first.
        last = tokenizer.tokenize(f"{tokenizer.eos_token}a" if is_chat or adds_bos else "a")
        return cls(tokenizer, adds_bos, any(piece.startswith("▁") for piece in last[-2:]))

    @classmethod
    def of_file(cls, file: Path, tokenizer: Any) -> "Spelling":
        from transformers.integrations.gguf.reader import read_gguf_metadata

        metadata, _ = read_gguf_metadata(str(file))
        default = metadata["tokenizer.ggml.model"] == "llama"
        flags = (
            metadata.get(f"tokenizer.ggml.{key}", default) for key in ("add_bos_token", "add_space_prefix")
        )
        return cls(tokenizer, *flags)

    def ids(self, text: str) -> list[int]:
        """The tokens that training gives this text."""
        if self.adds_bos:
            text = self.tokenizer.bos_token + text.removeprefix(self.tokenizer.bos_token)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def text(self, ids: list[int]) -> str:
        if self.adds_bos and ids[:1] == [self.tokenizer.bos_token_id]:
            ids = ids[1:]
        added = self.tokenizer.added_tokens_decoder
        parts = []
        for is_added, run in itertools.groupby(ids, key=added.__contains__):
            if is_added:
                parts += [added[token].content for token in run]
            else:
                parts.append(self.pieces([list(run)])[0].removeprefix(" " if self.adds_space else ""))
        return "".join(parts)

    def pieces(self, runs: list[list[int]]) -> list[str]:
        """Each run's text with its leading space, which a decoder drops unless something comes before."""
        backend = self.tokenizer.backend_tokenizer
        anchor = backend.token_to_id("a")
        return [text[1:] for text in backend.decode_batch([[anchor, *run] for run in runs], False)]
