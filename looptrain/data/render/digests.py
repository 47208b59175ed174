"""Hashes of a row, by which repeats are found and held-out rows are compared with training rows."""

import hashlib
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from looptrain.data.example import Example, content_hash
from looptrain.data.formats.messages.template_inputs import document_text
from looptrain.data.formats.records import ChatRecord, Message, Record, TextRecord

_SENTENCE_END = re.compile(r"[.!?]\s|[\n\u3002\uff01\uff1f]")
_MOST_CHARACTERS = 200_000  # of a text; the rest is far past any max_length


class Digests(NamedTuple):
    row: int = 0  # of its tokens and targets
    group: int = 0  # rows of one group are all trained on, or all held out
    prompt: int = 0  # of all that comes before its first answer
    last_prompt: int = 0  # of all that comes before its last answer
    parts: Sequence[int] = ()  # one for each exchange of a chat, or sentence of a text


def digests_of(record: Record, examples: Sequence[Example], by_prompt: bool) -> Digests:
    """With `by_prompt`, the group is that of the user's first message. Letter case is ignored."""
    row = content_hash(examples)
    parts: list[int] = []
    if isinstance(record, ChatRecord):
        first = next((message["content"] for message in record.messages if message["role"] == "user"), "")
        setting = "\0".join([record.system or "", *map(document_text, record.documents)])
        setting = setting and str(_of_text(setting))  # so that a long one is hashed only once
        prompt, last_prompt = _prompts(record.messages, setting)
        group = _of_text(first.strip()) if by_prompt else row
        parts = _exchanges(record.messages, setting)
    else:
        start = int(examples[0].is_target.argmax())
        group = prompt = last_prompt = (
            _digest(examples[0].content_ids[:start].tobytes()) if start > 1 else row
        )
        if isinstance(record, TextRecord):
            text = "".join(text for text, _ in record.segments)[:_MOST_CHARACTERS]
            parts = [_of_text(each.strip()) for each in _SENTENCE_END.split(f"{text} ") if each.strip()]
    if not by_prompt:
        group = row if record.split_group is None else _digest(record.split_group.encode(errors="replace"))
    if record.row_json or examples[0].side == "rejected":  # the same tokens, to be used in another way
        row = _digest(f"{row} {examples[0].side} {record.row_json}".encode(errors="replace"))
    return Digests(row, group, prompt, last_prompt, parts)


def _prompts(messages: list[Message], setting: str) -> tuple[int, int]:
    """The digests of what comes before the first trained answer, and before the last."""
    answers = [
        at
        for at, message in enumerate(messages)
        if at and message["role"] == "assistant" and message.get("train", True)
    ] or [len(messages)]
    texts = [setting, *(f"{message['content'].strip()}{_calls(message)}" for message in messages)]
    first, last = (_of_text("\0".join(texts[: at + 1])) for at in (answers[0], answers[-1]))
    return first, last


def _exchanges(messages: list[Message], setting: str) -> list[int]:
    return [
        _of_text(f"{setting}\0{before['content'].strip()}\0{message['content'].strip()}{_calls(message)}")
        for before, message in pairwise(messages)
        if message["role"] == "assistant"
    ]


def _calls(message: Message) -> list[object]:
    return [call["function"] for call in message["tool_calls"]] if "tool_calls" in message else []


def _of_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(text.casefold().encode(errors="replace"), digest_size=8).digest())


def _digest(data: bytes) -> int:
    """The default split and a stored run's fingerprint depend on this very hash."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")
