"""From text in which the targets are marked to tokens, each with its weight in the loss."""

import json
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple
from unicodedata import is_normalized

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_PROMPT_END = 48  # the characters that are tokenized again, to find a prompt's last token
_PROMPT_ENDS_KEPT = 1024
_BETWEEN_WORDS = re.compile(" (?<=[!-~] )")  # a space after a visible ASCII character
_SPANS_WORDS = re.compile("[!-~]\u0120")  # the same, as a byte-level vocabulary writes it
_LONGEST_WORD, _MOST_WORDS = 40, 300_000
_PROBE = "It's  5,120.75 km;  \tsay \"don't\" ( x_1 += y[2] ) \n\n  NO! \u6771 \u00e9. 'S 1234567 \r\n/ .. \n"

Tokens = tuple[NDArray[np.int32], NDArray[np.float32]]  # ids, and their weights: 0 is not a target


class Span(NamedTuple):
    """Characters that are targets."""

    start: int
    end: int
    weight: float = 1.0


@dataclass(frozen=True)
class MarkedText:
    """The text of one sequence, with its targets marked."""

    text: str
    spans: list[Span]
    follows_prompt: bool = False  # the text before each span must keep the tokens that it has as a prompt
    literal_markers: Sequence[int] = ()  # positions of special tokens that must be tokenized as plain text
    bos_ids: Sequence[int] = ()  # added after tokenizing, since BOS as text can change the token after it
    characters_cut: int = 0

    def cut_to(self, characters: int) -> "MarkedText":
        if len(self.text) <= characters:
            return self
        return replace(self, text=self.text[:characters], characters_cut=len(self.text) - characters)


class _Answer(NamedTuple):
    """A span, and the tokens from `first` up to `last` that cover it."""

    span: Span
    first: int
    last: int


class Encoded(NamedTuple):
    """A text's tokens. Those that each hold some bytes of a character all cover that character."""

    ids: NDArray[np.int32]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class SpanTokenizer:
    """Turns the character spans of a MarkedText into weights on its tokens."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        # Use a copy without the post-processor, which trims offsets, and without truncation or padding.
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.post_processor = None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.encode, self._max_length = Encoder(self.backend).encode, max_length
        self._added_ids = set(self.backend.get_added_tokens_decoder())
        self._last_ids: dict[str, list[int]] = {}

    def count(self, text: str) -> int:
        """The number of tokens in a text, which may hold broken characters that are refused later."""
        return len(self.backend.encode_batch_fast([text.encode(errors="replace").decode()])[0])

    def tokens(self, text: MarkedText) -> list[Tokens]:
        """Tokenize a text.

        This is usually one sequence. If an answer's start merges with its prompt's last token, each answer
        gets its own sequence with the prompt tokenized separately, as it is at inference.
        """
        encoded, answers = self.encode(text.text), []
        for span in text.spans:  # a token that is only partly inside a span counts as a target
            first = int(encoded.ends.searchsorted(span.start, "right"))
            last = int(encoded.starts.searchsorted(span.end))
            if first < last:
                answers.append(_Answer(span, first, last))
        if not text.follows_prompt or all(self._has_clean_ends(text.text, encoded, a) for a in answers):
            weights = np.zeros(len(encoded.ids), np.float32)
            for answer in answers:
                weights[answer.first : answer.last] = answer.span.weight
            return [self._finished(text, encoded, weights)]
        # Those past max_length would be cut away. The last is kept, since it gives the row's length.
        kept = [answer for answer in answers[:-1] if answer.first < self._max_length + _PROMPT_END]
        return [self._after_own_prompt(text, encoded, answer) for answer in [*kept, answers[-1]]]

    def _has_clean_ends(self, text: str, encoded: Encoded, answer: _Answer) -> bool:
        """Whether no token crosses the answer's ends, and the prompt alone has the same last token."""
        (ids, starts, ends), ((start, end, _), first, last) = encoded, answer
        if not first or ends[first - 1] != start:
            return False
        since = max(start - _PROMPT_END, 0)
        # Nothing merges across a special token, so the text from there on is enough, and it seldom differs.
        for at in range(first - 1, max(first - 8, -1), -1):
            if starts[at] > since and ids[at] in self._added_ids:
                since = starts[at]
                break
        # A special token may include the whitespace after it, and so end past the span.
        ends_clean = ends[last - 1] <= end or ids[last - 1] in self._added_ids
        return ends_clean and self._last_id(text[since:start]) == [ids[first - 1]]

    def _last_id(self, text: str) -> list[int]:
        if text not in self._last_ids:
            if len(self._last_ids) == _PROMPT_ENDS_KEPT:
                self._last_ids.clear()
            self._last_ids[text] = self.backend.encode(text).ids[-1:]
        return self._last_ids[text]

    def _after_own_prompt(self, text: MarkedText, encoded: Encoded, answer: _Answer) -> Tokens:
        """Tokenize the prompt alone, and append the answer. Tokens that cross the answer's ends are split."""
        span, first, last = answer
        prompt, tokens = self.encode(text.text[: span.start]), []
        # Tokens that each hold some bytes of one character are taken together.
        cuts = [at for at in range(first + 1, last) if encoded.starts[at] >= encoded.ends[at - 1]]
        for at, stop in pairwise([first, *cuts, last]):
            ids, start, end = encoded.ids[at:stop].tolist(), encoded.starts[at], encoded.ends[stop - 1]
            if start < span.start or (end > span.end and ids[-1] not in self._added_ids):
                start = max(start, span.start)
                ids = self._ordinary_tokens(text.text[start : min(end, span.end)])
            tokens += [(token, start, end) for token in ids]
        ids_added, starts, ends = np.array(tokens, np.int32).reshape(-1, 3).T
        joined = Encoded(np.r_[prompt.ids, ids_added], np.r_[prompt.starts, starts], np.r_[prompt.ends, ends])
        weights = np.repeat(np.array([0, span.weight], np.float32), [len(prompt.ids), len(tokens)])
        return self._finished(text, joined, weights)

    def _finished(self, text: MarkedText, encoded: Encoded, weights: NDArray[np.float32]) -> Tokens:
        """Add BOS to plain text. In a chat, split each literal marker into ordinary tokens."""
        ids, starts, ends = encoded
        if text.bos_ids:
            return np.insert(ids, 0, text.bos_ids), np.insert(weights, 0, 0)
        if not text.literal_markers:
            return ids, weights
        pieces = [[token] for token in ids.tolist()]
        for index in set(ends.searchsorted(text.literal_markers, "right").tolist()) - {len(ids)}:
            if ids[index] in self._added_ids:
                pieces[index] = self._ordinary_tokens(text.text[starts[index] : ends[index]])
        flat = [token for piece in pieces for token in piece]
        return np.array(flat, np.int32), np.repeat(weights, [len(piece) for piece in pieces])

    def _ordinary_tokens(self, text: str) -> list[int]:
        """Tokenize a piece from the middle of a text, without producing a special token."""
        ids: list[int] = self._mid_text_tokenizer.encode(text).ids
        # Some vocabularies also list a special token among their ordinary ones, so split it further.
        if len(text) > 1 and len(ids) == 1 and ids[0] in self._added_ids:
            return self._ordinary_tokens(text[0]) + self._ordinary_tokens(text[1:])
        return ids

    @cached_property
    def _mid_text_tokenizer(self) -> Tokenizer:
        """A copy of the tokenizer that has no special tokens and adds no leading space."""

        def without_prefix(step: dict[str, Any]) -> dict[str, Any]:
            if step.get("type") == "Prepend":
                return {"type": "Sequence", "normalizers": []}
            switches = {"add_prefix_space": False, "prepend_scheme": "never"}
            return step | {key: off for key, off in switches.items() if key in step}

        spec = json.loads(self.backend.to_str()) | {"added_tokens": []}
        for stage in ("normalizer", "pre_tokenizer"):
            spec[stage] = json.loads(json.dumps(spec[stage]), object_hook=without_prefix)
        return Tokenizer.from_str(json.dumps(spec))


class Encoder:
    """Gives a text's ids and offsets as the tokenizer does, but several times faster if it is byte-level.

    Such a tokenizer's offsets are added up from the tokens' sizes. Each distinct word is tokenized once,
    since splitting a text is most of a tokenizer's time.
    """

    def __init__(self, backend: Tokenizer) -> None:
        self._backend, self._sizes = backend, _token_sizes(backend)
        self._words, self._bare = _Ids(backend, " "), _Ids(backend, "")
        added = list(backend.get_added_tokens_decoder().values())
        # The tokenizer cuts these out first, and then reads each piece between them by itself.
        markers = sorted((token.content for token in added if not token.normalized), key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        # Going by words is exact only if no token spans two, so check the vocabulary and compare a test text.
        probe = _PROBE + " ".join(f"a {token.content} b{token.content}" for token in added[:20])
        self._goes_by_words = self._sizes is not None and not (
            any(t.lstrip or t.rstrip or t.single_word or _BETWEEN_WORDS.search(t.content) for t in added)
            or _SPANS_WORDS.search("\n".join(backend.get_vocab(with_added_tokens=False)))
            or self._by_words(probe) != self._bare.encoded(probe)
        )

    def encode(self, text: str) -> Encoded:
        if self._sizes is not None:
            packed = self._by_words(text) if self._goes_by_words else self._bare.encoded(text)
            ids = np.frombuffer(packed, np.int32)
            if encoded := _with_counted_offsets(text, ids, self._sizes[ids]):
                return encoded
        encoding = self._backend.encode(text)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return Encoded(np.array(encoding.ids, np.int32), starts, ends)

    def _by_words(self, text: str) -> bytes:
        ids = []
        for piece in self._markers.split(text):
            first, *words = _BETWEEN_WORDS.split(piece) if " " in piece else (piece,)
            ids.append(self._bare[first])
            ids += map(self._words.__getitem__, words)
        return b"".join(ids)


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
    sizes[list(vocabulary.values())] = list(map(len, vocabulary))  # a token has one character for each byte
    for token_id, token in backend.get_added_tokens_decoder().items():
        sizes[token_id] = len(token.content.encode())
    return sizes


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
