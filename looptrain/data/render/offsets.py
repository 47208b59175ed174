"""Tokenizing texts, with the characters that each token covers."""

import json
from typing import Any, NamedTuple
from unicodedata import is_normalized

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from looptrain.data.render.word_cache import WordCache


class Encoded(NamedTuple):
    """A text's tokens. Those that each hold some bytes of a character all cover that character."""

    ids: NDArray[np.int32]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class Encoder:
    """Tracking offsets doubles the tokenizer's time. For byte-level tokens they follow from their sizes."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._sizes = _token_sizes(backend)
        self._words = None if self._sizes is None else WordCache(backend)

    def encode(self, text: str) -> Encoded:
        if self._words is not None and self._sizes is not None:
            ids = self._words.ids(text)
            if encoded := _with_counted_offsets(text, ids, self._sizes[ids]):
                return encoded
        encoding = self._backend.encode(text)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return Encoded(np.array(encoding.ids, np.int32), starts, ends)


def _with_counted_offsets(text: str, ids: NDArray[np.int32], sizes: NDArray[np.int64]) -> Encoded | None:
    """The offsets from the tokens' sizes, or None if the tokens are not exactly the text's bytes."""
    data, ends = text.encode(), sizes.cumsum()
    if not len(ids) or ends[-1] != len(data) or not is_normalized("NFC", text):
        return None
    if len(data) == len(text):
        return Encoded(ids, ends - sizes, ends)
    characters_begun = (np.frombuffer(data, np.uint8) & 0xC0 != 0x80).cumsum()  # up to each byte
    return Encoded(ids, characters_begun[ends - sizes] - 1, characters_begun[ends - 1])


def _token_sizes(backend: Tokenizer) -> NDArray[np.int64] | None:
    """The bytes in each token, if the tokenizer is byte-level and adds nothing to a text."""
    normalizer: Any
    splitter: Any
    normalizer, splitter = (
        json.loads(stage.__getstate__()) if stage else {}
        for stage in (backend.normalizer, backend.pre_tokenizer)
    )
    steps = splitter.get("pretokenizers", [splitter])
    to_bytes = [step for step in steps if step.get("type") not in ("Split", "Digits", "Punctuation")]
    if (
        any(step.get("type") not in (None, "NFC") for step in normalizer.get("normalizers", [normalizer]))
        or [(step.get("type"), step.get("add_prefix_space")) for step in to_bytes] != [("ByteLevel", False)]
        or type(backend.model).__name__ != "BPE"
        or backend.model.unk_token
        or backend.model.continuing_subword_prefix
        or backend.model.end_of_word_suffix
    ):
        return None
    vocabulary = backend.get_vocab()
    sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
    sizes[list(vocabulary.values())] = list(map(len, vocabulary))  # such a token has a letter for each byte
    for token_id, token in backend.get_added_tokens_decoder().items():
        sizes[token_id] = len(token.content.encode())
    return sizes
