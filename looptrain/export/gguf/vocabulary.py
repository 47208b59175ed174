"""Describe a tokenizer in GGUF's terms, and spell token ids as the text that llama.cpp reads back as them."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from looptrain.model.gguf_base import word_splitters

if TYPE_CHECKING:
    from gguf import GGUFWriter

# Each known way of splitting words treats some part of this differently from the others.
SAMPLE = "It's 12345 o'clock, I'LL say: CamelCase/path_name.\n\n  (naïve café)?!\n/ 日本語 🙂  x=3.14\t end"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def vocabulary_kind(tokenizer: Any) -> tuple[str, str] | None:
    """llama.cpp's names for the tokenizer's model and its word splitter, where it has both."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or type(backend.model).__name__ != "BPE":
        return None
    if backend.model.byte_fallback:
        return "llama", "default"
    words = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(SAMPLE)
    same = (name for name, splitter in word_splitters().items() if splitter.pre_tokenize_str(SAMPLE) == words)
    return next((("gpt2", name) for name in same), None)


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


def add_vocabulary(writer: "GGUFWriter", spelling: Spelling, size: int, stop_token_ids: list[int]) -> None:
    from gguf import TokenType

    tokenizer = spelling.tokenizer
    kind = vocabulary_kind(tokenizer)
    assert kind, "refused before the export began"
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder

    def type_of(index: int) -> TokenType:
        if index not in by_id:
            return TokenType.UNUSED
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        return TokenType.BYTE if kind[0] == "llama" and _BYTE.fullmatch(by_id[index]) else TokenType.NORMAL

    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    writer.add_tokenizer_model(kind[0])
    writer.add_tokenizer_pre(kind[1])
    writer.add_token_list(tokens)
    writer.add_token_types([type_of(index) for index in range(size)])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    if kind[0] == "llama":
        # llama.cpp joins the pair whose result scores highest, so a score is a merge's rank, negated.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(spelling.adds_space)
    else:
        # An empty list cannot be stored, and a control byte never stands in byte-level text.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["\x01 \x01"])
    writer.add_add_bos_token(spelling.adds_bos)
    writer.add_add_eos_token(False)

    # llama.cpp stops at each of three tokens. EOS keeps its place, because templates print it.
    stops = sorted(stop_token_ids, key=lambda token: token != tokenizer.eos_token_id)
    special = dict(zip(("eos", "eot", "eom"), stops, strict=False))
    bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    special |= {"bos": bos, "unk": tokenizer.unk_token_id, "pad": tokenizer.pad_token_id}
    for name, token in special.items():
        if token is not None:
            getattr(writer, f"add_{name}_token_id")(token)
    if tokenizer.chat_template:
        opening = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        needs_space = spelling.text(spelling.ids(opening)).startswith(" ") and not opening.startswith(" ")
        writer.add_chat_template("{{ ' ' }}" * needs_space + tokenizer.get_chat_template())
