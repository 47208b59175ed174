"""Describe a tokenizer in GGUF's terms, and spell token ids as the text that llama.cpp reads back as them."""

import json
import re
from typing import TYPE_CHECKING, Any

from looptrain.export.gguf.tokenizer import Spelling
from looptrain.model.gguf_tokenizer import word_splitters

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
