"""The trained tokenizer as llama.cpp and Ollama apply it, and how it is written into a GGUF file."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from looptrain.model.gguf.read import NO_MERGES, known_pre_tokenizers

if TYPE_CHECKING:
    from gguf import GGUFWriter

# Each pre-tokenizer that llama.cpp knows splits this text differently, which is how one is recognized.
_TRICKY_TEXT = (
    "It's 12345 o'clock, I'LL say: CamelCase/path_name.\n\n  (naïve café)?!\n/ 日本語 🙂  x=3.14\t end"
)
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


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

    def test_texts(self, prompts: list[list[int]]) -> list[list[int]]:
        """The texts on which a server's tokenization is checked, as trained tokens."""
        return [self.encode(_TRICKY_TEXT), *prompts]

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
                (text,) = self.decode_keeping_space([list(run)])
                parts.append(text.removeprefix(" ") if self.adds_space else text)
        return "".join(parts)

    def decode_keeping_space(self, runs: list[list[int]]) -> list[str]:
        """Decode each list of tokens after a letter, since a decoder drops a space at the very start."""
        backend = self.original.backend_tokenizer
        letter = backend.token_to_id("a")
        return [text[1:] for text in backend.decode_batch([[letter, *run] for run in runs], False)]


def vocabulary_kind(tokenizer: Any) -> tuple[str, str] | None:
    """llama.cpp's names for the tokenizer's model and its pre-tokenizer, or None if it lacks either."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or type(backend.model).__name__ != "BPE":
        return None
    if backend.model.byte_fallback:
        return "llama", "default"
    text = f"{_TRICKY_TEXT} हिंदी"  # Qwen3.5 differs from Qwen2 only in keeping a vowel sign with its letter
    words = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(text)
    same = (name for name, each in known_pre_tokenizers().items() if each.pre_tokenize_str(text) == words)
    return next((("gpt2", name) for name in same), None)


def add_vocabulary(writer: "GGUFWriter", server_tokenizer: LlamaCppTokenizer, size: int) -> None:
    """Add the tokens and how text is split. Unused tokens pad them to `size`, the embedding's rows."""
    from gguf import TokenType

    tokenizer = server_tokenizer.original
    kind = vocabulary_kind(tokenizer)
    assert kind, "refused before the export began"
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder

    def type_of(index: int) -> TokenType:
        if index not in by_id:
            return TokenType.UNUSED
        if index in added and added[index].special:
            return TokenType.CONTROL
        # Gemma lists its runs of spaces as added tokens. As user-defined ones, they would be printed as "▁".
        if index in added and by_id[index].strip("▁"):
            return TokenType.USER_DEFINED
        return TokenType.BYTE if kind[0] == "llama" and _BYTE.fullmatch(by_id[index]) else TokenType.NORMAL

    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    writer.add_tokenizer_model(kind[0])
    writer.add_tokenizer_pre(kind[1])
    writer.add_token_list(tokens)
    writer.add_token_types([type_of(index) for index in range(size)])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    if kind[0] == "llama":
        # llama.cpp first merges the pair whose result has the highest score, so earlier merges score higher.
        order = {"".join(pair): index for index, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(order.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(server_tokenizer.adds_space)
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges] or [NO_MERGES])


def add_stops_and_template(
    writer: "GGUFWriter", server_tokenizer: LlamaCppTokenizer, stop_token_ids: list[int]
) -> None:
    """Add the special tokens, the stop tokens and the chat template that the model was trained with."""
    tokenizer = server_tokenizer.original
    writer.add_add_bos_token(server_tokenizer.adds_bos)
    writer.add_add_eos_token(False)

    # GGUF has three fields for stop tokens. The tokenizer's EOS must stay in "eos", since templates print it.
    stops = sorted(stop_token_ids, key=lambda token: token != tokenizer.eos_token_id)
    special = dict(zip(("eos", "eot", "eom"), stops, strict=False))
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    special |= {"bos": bos, "unk": tokenizer.unk_token_id, "pad": tokenizer.pad_token_id}
    for name, token in special.items():
        if token is not None:
            getattr(writer, f"add_{name}_token_id")(token)
    if tokenizer.chat_template:
        template = tokenizer.get_chat_template()
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        if server_tokenizer.decode(server_tokenizer.encode(prompt))[:1] == " " != prompt[:1]:
            template = "{{ ' ' }}" + template  # training's tokenizer adds this space, and llama.cpp would not
        writer.add_chat_template(template)
