"""Loading the tokenizer, and turning marked text into tokens and targets."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer
from transformers import AutoTokenizer

from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError
from looptrain.storage.hub import with_hub_retries

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message['role'] | capitalize + '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}"
)
_START, _END = itemgetter(0), itemgetter(1)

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


def load_tokenizer(settings: ModelConfig, location: str) -> Any:
    """Load the tokenizer, with the added tokens and the chat template that `[model]` asks for."""
    options = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    try:
        tokenizer = with_hub_retries(location, lambda: AutoTokenizer.from_pretrained(location, **options))
    except (OSError, ValueError, TypeError, ImportError) as error:
        why = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: the tokenizer of {settings.name} does not load ({why})") from None
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer("a", add_special_tokens=False).input_ids:
        raise InputError(f"model.name: {settings.name} has no tokenizer.json. Save its tokenizer beside it.")
    if tokenizer.eos_token is None:
        raise InputError(f"model.name: {settings.name} names no eos_token. Set one in tokenizer_config.json.")
    tokenizer.add_tokens(settings.added_tokens)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if settings.chat_template == "none":
        tokenizer.chat_template = None
    elif settings.chat_template != "auto":
        try:
            tokenizer.chat_template = (
                Path(settings.chat_template).expanduser().read_text(encoding="utf-8-sig")
            )
        except (OSError, UnicodeDecodeError):
            raise InputError(
                f"model.chat_template: cannot read {settings.chat_template}. "
                'Write "auto", "none" or the path of a .jinja file.'
            ) from None
    return tokenizer


def added_bos(tokenizer: Any) -> str:
    """The BOS token if this tokenizer adds one to each text, or else ""."""
    adds = tokenizer.bos_token and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return tokenizer.bos_token if adds else ""


def plain_template(tokenizer: Any) -> str:
    """The built-in chat template, for a model that has none."""
    return "{{ bos_token }}" * bool(added_bos(tokenizer)) + _PLAIN_TEMPLATE


class SpanTokenizer:
    """Turns the character spans of a MarkedText into a mask over its tokens."""

    def __init__(self, tokenizer: Any) -> None:
        # Use a copy without the post-processor, which trims offsets, and without truncation or padding.
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.post_processor = None
        self.backend.no_truncation()
        self.backend.no_padding()
        self._last_id = lru_cache(maxsize=1024)(lambda text: self.backend.encode(text).ids[-1:])

    def tokens(self, text: MarkedText, encoding: Encoding) -> list[Tokens]:
        """Return the ids and the target mask for a text and its encoding.

        This is usually one sequence. If an answer's start merges with its prompt's last token, each answer
        gets its own sequence with the prompt tokenized separately, as it is at inference.
        """
        ids, offsets = encoding.ids, encoding.offsets
        # A token that is only partly inside a span counts as a target.
        bounds = [
            (bisect_right(offsets, a, key=_END), bisect_left(offsets, b, key=_START)) for a, b in text.spans
        ]
        spans = [
            (*span, first, last)
            for span, (first, last) in zip(text.spans, bounds, strict=True)
            if first < last
        ]

        def has_clean_ends(start: int, end: int, first: int, last: int) -> bool:
            alone = self._last_id(text.text[max(start - 48, 0) : start])
            starts_clean = offsets[first - 1][1] == start and ids[first - 1 : first] == alone
            # A special token may include the whitespace after it, and so end past the span.
            return starts_clean and (offsets[last - 1][1] <= end or ids[last - 1] in self._added_ids)

        if not text.follows_prompt or all(has_clean_ends(*span) for span in spans):
            is_target = np.zeros(len(ids), bool)
            for first, last in bounds:
                is_target[first:last] = True
            return [self._to_arrays(text, ids, offsets, is_target)]
        sequences = []
        for start, end, first, last in spans:
            prompt = self.backend.encode(text.text[:start])
            joined, joined_offsets = prompt.ids, prompt.offsets
            for token, (a, b) in zip(ids[first:last], offsets[first:last], strict=True):
                is_inside = a >= start and (b <= end or token in self._added_ids)
                pieces = (
                    [token] if is_inside else self._ordinary_tokens(text.text[max(a, start) : min(b, end)])
                )
                joined += pieces
                joined_offsets += [(max(a, start), b)] * len(pieces)
            sequences.append(
                self._to_arrays(text, joined, joined_offsets, np.arange(len(joined)) >= len(prompt))
            )
        return sequences

    def _to_arrays(
        self, text: MarkedText, ids: list[int], offsets: list[Any], is_target: NDArray[np.bool_]
    ) -> Tokens:
        """Add BOS to plain text. In a chat, split each literal marker into ordinary tokens."""
        if text.bos_ids:
            return np.array([*text.bos_ids, *ids], np.int32), np.insert(is_target, 0, False)
        if not text.literal_markers:
            return np.array(ids, np.int32), is_target
        pieces = [[token] for token in ids]
        for index in {bisect_right(offsets, at, key=_END) for at in text.literal_markers} - {len(ids)}:
            if ids[index] in self._added_ids:
                pieces[index] = self._ordinary_tokens(text.text[slice(*offsets[index])])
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
    def _added_ids(self) -> set[int]:
        return set(self.backend.get_added_tokens_decoder())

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
