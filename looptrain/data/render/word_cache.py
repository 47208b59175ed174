"""Tokenizing each distinct word once, for a byte-level tokenizer whose tokens never span two words."""

import re
from array import array

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_BETWEEN_WORDS = re.compile(" (?<=[!-~] )")  # a space after a visible ASCII character
_SPANS_WORDS = re.compile("[!-~]\u0120")  # the same, as a byte-level vocabulary writes it
_LONGEST_WORD, _MOST_WORDS = 40, 300_000
_PROBE = "It's  5,120.75 km;  \tsay \"don't\" ( x_1 += y[2] ) \n\n  NO! \u6771 \u00e9. 'S 1234567 \r\n/ .. \n"


class WordCache:
    """Splitting a text is most of a tokenizer's time, and words recur. It gives the tokenizer's own ids."""

    def __init__(self, backend: Tokenizer) -> None:
        self._words, self._bare = _Ids(backend, " "), _Ids(backend, "")
        added = list(backend.get_added_tokens_decoder().values())
        # The tokenizer cuts these out first, and then reads each piece between them by itself.
        markers = sorted((token.content for token in added if not token.normalized), key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._is_exact = not (
            any(t.lstrip or t.rstrip or t.single_word or _BETWEEN_WORDS.search(t.content) for t in added)
            or _SPANS_WORDS.search("\n".join(backend.get_vocab(with_added_tokens=False)))
        )
        probe = _PROBE + " ".join(f"a {token.content} b{token.content}" for token in added[:20])
        self._is_exact &= self._by_words(probe) == self._bare.encoded(probe)

    def ids(self, text: str) -> NDArray[np.int32]:
        return np.frombuffer(self._by_words(text) if self._is_exact else self._bare.encoded(text), np.int32)

    def _by_words(self, text: str) -> bytes:
        ids = []
        for piece in self._markers.split(text):
            first, *words = _BETWEEN_WORDS.split(piece) if " " in piece else (piece,)
            ids.append(self._bare[first])
            ids += map(self._words.__getitem__, words)
        return b"".join(ids)


class _Ids(dict[str, bytes]):
    """The ids of each word that follows `prefix`, as the bytes of an array."""

    def __init__(self, backend: Tokenizer, prefix: str) -> None:
        self._backend, self._prefix = backend, prefix

    def __missing__(self, word: str) -> bytes:
        ids = self.encoded(self._prefix + word)
        if len(self) == _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids

    def encoded(self, text: str) -> bytes:
        return array("i", self._backend.encode_batch_fast([text])[0].ids).tobytes()
