"""Loading the tokenizer, and turning marked text into tokens and targets."""

import json
from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer
from transformers import AutoTokenizer

from looptrain.config.schema import ModelConfig
from looptrain.data.render.chat import Text
from looptrain.errors import InputError
from looptrain.storage.hub import with_hub_retries

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message['role'] | capitalize + '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}"
)
_START, _END = itemgetter(0), itemgetter(1)

Tokens = tuple[NDArray[np.int32], NDArray[np.bool_]]  # ids, and which are targets


def load_tokenizer(settings: ModelConfig, location: str) -> Any:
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
    """The token that this tokenizer puts before a text, if any."""
    adds = tokenizer.bos_token and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return tokenizer.bos_token if adds else ""


def plain_template(tokenizer: Any) -> str:
    """For chats on a model that has no template."""
    return "{{ bos_token }}" * bool(added_bos(tokenizer)) + _PLAIN_TEMPLATE


class SpanTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        # Our own copy: a post-processor would trim the offsets, and a saved limit would cut the text.
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.post_processor = None
        self.backend.no_truncation()
        self.backend.no_padding()
        self._last_id = lru_cache(maxsize=1024)(lambda text: self.backend.encode(text).ids[-1:])

    def tokens(self, text: Text, encoding: Encoding) -> list[Tokens]:
        """One sequence; or one for each span, where an answer would change its prompt's last token."""
        ids, offsets = encoding.ids, encoding.offsets
        # A token that straddles an end of a span is a target.
        bounds = [
            (bisect_right(offsets, a, key=_END), bisect_left(offsets, b, key=_START)) for a, b in text.spans
        ]
        spans = [
            (*span, first, last)
            for span, (first, last) in zip(text.spans, bounds, strict=True)
            if first < last
        ]

        def is_clean(start: int, end: int, first: int, last: int) -> bool:
            alone = self._last_id(text.text[max(start - 48, 0) : start])
            starts_clean = offsets[first - 1][1] == start and ids[first - 1 : first] == alone
            # A special token may swallow the space after it.
            return starts_clean and (offsets[last - 1][1] <= end or ids[last - 1] in self._added_ids)

        if not text.follows_prompt or all(is_clean(*span) for span in spans):
            is_target = np.zeros(len(ids), bool)
            for first, last in bounds:
                is_target[first:last] = True
            return [self._finished(text, ids, offsets, is_target)]
        sequences = []
        for start, end, first, last in spans:
            prompt = self.backend.encode(text.text[:start])
            joined, places = prompt.ids, prompt.offsets
            for token, (a, b) in zip(ids[first:last], offsets[first:last], strict=True):
                is_whole = a >= start and (b <= end or token in self._added_ids)
                pieces = [token] if is_whole else self._as_text(text.text[max(a, start) : min(b, end)])
                joined += pieces
                places += [(max(a, start), b)] * len(pieces)
            sequences.append(self._finished(text, joined, places, np.arange(len(joined)) >= len(prompt)))
        return sequences

    def _finished(
        self, text: Text, ids: list[int], offsets: list[Any], is_target: NDArray[np.bool_]
    ) -> Tokens:
        """Add BOS to plain text. In a chat, replace its own special tokens by those of their spelling."""
        if text.bos:
            return np.array([*text.bos, *ids], np.int32), np.insert(is_target, 0, False)
        if not text.literals:
            return np.array(ids, np.int32), is_target
        pieces = [[token] for token in ids]
        for index in {bisect_right(offsets, at, key=_END) for at in text.literals} - {len(ids)}:
            if ids[index] in self._added_ids:
                pieces[index] = self._as_text(text.text[slice(*offsets[index])])
        flat = [token for piece in pieces for token in piece]
        return np.array(flat, np.int32), np.repeat(is_target, [len(piece) for piece in pieces])

    def _as_text(self, text: str) -> list[int]:
        ids: list[int] = self._bare.encode(text).ids
        # Some vocabularies hold the marker as an ordinary piece too.
        if len(text) > 1 and len(ids) == 1 and ids[0] in self._added_ids:
            return self._as_text(text[0]) + self._as_text(text[1:])
        return ids

    @cached_property
    def _added_ids(self) -> set[int]:
        return set(self.backend.get_added_tokens_decoder())

    @cached_property
    def _bare(self) -> Tokenizer:
        """For the middle of a text: it knows no special token, and puts no space in front."""

        def without_prefix(step: dict[str, Any]) -> dict[str, Any]:
            if step.get("type") == "Prepend":
                return {"type": "Sequence", "normalizers": []}
            switches = {"add_prefix_space": False, "prepend_scheme": "never"}
            return step | {key: off for key, off in switches.items() if key in step}

        spec = json.loads(self.backend.to_str()) | {"added_tokens": []}
        for stage in ("normalizer", "pre_tokenizer"):
            spec[stage] = json.loads(json.dumps(spec[stage]), object_hook=without_prefix)
        return Tokenizer.from_str(json.dumps(spec))
