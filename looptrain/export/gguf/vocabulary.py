"""Write a tokenizer into a GGUF file: its tokens, merges, special tokens and chat template."""

import json
import re
from typing import TYPE_CHECKING, Any

from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.model.gguf.tokenizer import known_pre_tokenizers

if TYPE_CHECKING:
    from gguf import GGUFWriter

# Each pre-tokenizer that llama.cpp knows splits this text differently, which is how one is recognized.
TRICKY_TEXT = (
    "It's 12345 o'clock, I'LL say: CamelCase/path_name.\n\n  (naïve café)?!\n/ 日本語 🙂  x=3.14\t end"
)
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def vocabulary_kind(tokenizer: Any) -> tuple[str, str] | None:
    """llama.cpp's names for the tokenizer's model and its pre-tokenizer, or None if it lacks either."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or type(backend.model).__name__ != "BPE":
        return None
    if backend.model.byte_fallback:
        return "llama", "default"
    text = f"{TRICKY_TEXT} हिंदी"  # Qwen3.5 differs from Qwen2 only in keeping a vowel sign with its letter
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
        # GGUF cannot store an empty list. The stand-in merges control bytes, so it never applies.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["\x01 \x01"])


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
        opening = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        needs_space = server_tokenizer.decode(server_tokenizer.encode(opening)).startswith(
            " "
        ) and not opening.startswith(" ")
        writer.add_chat_template("{{ ' ' }}" * needs_space + tokenizer.get_chat_template())
