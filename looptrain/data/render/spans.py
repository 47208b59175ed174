"""From text in which the targets are marked to tokens, and a mask over them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from looptrain.data.render.offsets import Encoded, Encoder

_PROMPT_END = 48  # the characters that are tokenized again, to find a prompt's last token
_PROMPT_ENDS_KEPT = 1024

Tokens = tuple[NDArray[np.int32], NDArray[np.bool_]]  # ids, and which are targets


@dataclass(frozen=True)
class MarkedText:
    """The text of one sequence, with its targets marked."""

    text: str
    spans: list[tuple[int, int]]  # the start and end of each target, in characters
    follows_prompt: bool = False  # the text before each span must keep the tokens that it has as a prompt
    literal_markers: Sequence[int] = ()  # positions of special tokens that must be tokenized as plain text
    bos_ids: Sequence[int] = ()  # added after tokenizing, since BOS as text can change the token after it
    characters_cut: int = 0

    def cut_to(self, characters: int) -> "MarkedText":
        if len(self.text) <= characters:
            return self
        return replace(self, text=self.text[:characters], characters_cut=len(self.text) - characters)


class _Answer(NamedTuple):
    """A span, in characters and in tokens."""

    start: int
    end: int
    first: int
    last: int


def added_bos(tokenizer: Any) -> str:
    """The BOS token if this tokenizer adds one to each text, or else ""."""
    adds = tokenizer.bos_token and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return tokenizer.bos_token if adds else ""


class SpanTokenizer:
    """Turns the character spans of a MarkedText into a mask over its tokens."""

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

    def tokens(self, text: MarkedText, encoded: Encoded) -> list[Tokens]:
        """Return the ids and the target mask for a text and its encoding.

        This is usually one sequence. If an answer's start merges with its prompt's last token, each answer
        gets its own sequence with the prompt tokenized separately, as it is at inference.
        """
        answers = []
        for start, end in text.spans:  # a token that is only partly inside a span counts as a target
            first, last = encoded.ends.searchsorted(start, "right"), encoded.starts.searchsorted(end)
            if first < last:
                answers.append(_Answer(start, end, int(first), int(last)))
        if not text.follows_prompt or all(self._has_clean_ends(text.text, encoded, a) for a in answers):
            is_target = np.zeros(len(encoded.ids), bool)
            for answer in answers:
                is_target[answer.first : answer.last] = True
            return [self._finished(text, encoded, is_target)]
        # Those past max_length would be cut away. The last is kept, since it gives the row's length.
        kept = [answer for answer in answers[:-1] if answer.first < self._max_length + _PROMPT_END]
        return [self._after_own_prompt(text, encoded, answer) for answer in [*kept, answers[-1]]]

    def _has_clean_ends(self, text: str, encoded: Encoded, answer: _Answer) -> bool:
        (ids, starts, ends), (start, end, first, last) = encoded, answer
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
        """The tokens of an answer's prompt alone, and then the answer's. Those across its ends are redone."""
        prompt = self.encode(text.text[: answer.start])
        tokens = []
        for ids, start, end in _whole_characters(encoded, answer.first, answer.last):
            if start < answer.start or (end > answer.end and ids[-1] not in self._added_ids):
                start = max(start, answer.start)
                ids = self._ordinary_tokens(text.text[start : min(end, answer.end)])
            tokens += [(token, start, end) for token in ids]
        added: Any = np.array(tokens, np.int32).reshape(-1, 3).T
        joined = Encoded(
            *(np.concatenate([before, after]) for before, after in zip(prompt, added, strict=True))
        )
        return self._finished(text, joined, np.arange(len(joined.ids)) >= len(prompt.ids))

    def _finished(self, text: MarkedText, encoded: Encoded, is_target: NDArray[np.bool_]) -> Tokens:
        """Add BOS to plain text. In a chat, split each literal marker into ordinary tokens."""
        ids, starts, ends = encoded
        if text.bos_ids:
            return np.insert(ids, 0, text.bos_ids), np.insert(is_target, 0, False)
        if not text.literal_markers:
            return ids, is_target
        pieces = [[token] for token in ids.tolist()]
        for index in set(ends.searchsorted(text.literal_markers, "right").tolist()) - {len(ids)}:
            if ids[index] in self._added_ids:
                pieces[index] = self._ordinary_tokens(text.text[starts[index] : ends[index]])
        flat = [token for piece in pieces for token in piece]
        return np.array(flat, np.int32), np.repeat(is_target, [len(piece) for piece in pieces])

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


def _whole_characters(encoded: Encoded, first: int, last: int) -> Iterator[tuple[list[int], int, int]]:
    """Yield these tokens in the smallest groups that split no character, each with its start and end."""
    group: list[int] = []
    group_start = group_end = 0
    for token, start, end in zip(*(array[first:last].tolist() for array in encoded), strict=True):
        if group and start >= group_end:
            yield group, group_start, group_end
            group = []
        group_start, group_end = (group_start, max(group_end, end)) if group else (start, end)
        group.append(token)
    yield group, group_start, group_end
