"""What rendering gives for one row: its examples, what was changed, and hashes to compare it with others."""

import hashlib
import re
from collections.abc import Sequence, Set
from enum import StrEnum
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from looptrain.data.example import Example, content_hash, short_hash
from looptrain.data.formats.records import ChatRecord, Message, Record, TextRecord, weight_of
from looptrain.data.formats.tools import document_text
from looptrain.data.read.row import Notice

_SENTENCE_END = re.compile(r"[.!?]\s|[\n\u3002\uff01\uff1f]")
_MOST_CHARACTERS = 200_000  # of a text that is compared by its sentences

Style = Literal["chat", "completion", "text", "tokenized"]


class Adaptation(StrEnum):
    """A change for the sake of the chat template, which the saved template must repeat.

    Do not reword these. A run's preflight.json stores the values, and older runs get their template from it.
    """

    REASONING_TAGGED = "the template has no field for reasoning, so it was written inside <think> tags"
    THINKING_FLAG = "rendered with enable_thinking=True, which inference must pass too"
    TOOLS_LISTED = "the template does not list tools, so they were written into the system prompt"
    CALLS_TAGGED = "the template has no tool calls, so they were written inside <tool_call> tags"
    CALLS_SPLIT = "the template takes one tool call at a time, so each parallel call became a turn of its own"
    SYSTEM_MERGED = "the template takes no system message there, so it opens the next user turn"
    FIRST_SYSTEM_MERGED = "the template takes a system prompt in some chats, but not in this one"
    DOCUMENTS_LISTED = (
        "the template does not print the documents, so they were written into the system prompt"
    )
    REPEATS_JOINED = "the template takes no two messages of one role in a row, so they were joined"


class Change(StrEnum):
    """Any other change that rendering makes to a row. The report prints the value."""

    TRUNCATED = "cut at max_length"
    IN_BLOCKS = "longer than the model takes, so trained in blocks"
    END_TOKEN_REMOVED = "an end token in the text was removed, so that only this model's own is trained"
    SPECIAL_TOKEN_ESCAPED = "a special token inside a message was kept as plain text"
    THINKING_OPENED = "an answer closes a <think> block that it does not open, so it was opened at its start"
    EARLIER_REASONING_LOST = "the template leaves out the reasoning of earlier turns"
    UNREAD_VARIABLE = "chat_template_kwargs has a variable that the template does not read"
    UNTRAINABLE_ANSWER = "an answer that is empty, or that nothing precedes, is not trained"
    UNANSWERED_PROMPT = "a last prompt that has no answer was left out"
    PROMPT_END_TRAINED = (
        "the template prompts the two answers differently, so both are trained from where they part"
    )


class Dropped(StrEnum):
    """Why a record gave nothing to train on. The report prints the value."""

    UNREADABLE = "could not be read or rendered"
    NO_ANSWER = "no answer to train"
    NO_WEIGHT = "its weight is 0"
    DUPLICATE = "duplicate"
    TOO_LONG = "longer than max_length"
    ANSWER_CUT_OFF = "no target within max_length"
    SAME_ANSWERS = "the two answers are the same"
    SAME_ANSWERS_ONCE_CUT = "the two answers are the same within max_length"
    DIFFERENT_PROMPTS = "the two answers have different prompts once they are tokenized"


class RowDigests(NamedTuple):
    """Hashes that find duplicates, decide the split, and find eval rows that also appear in training."""

    row: int = 0  # of its examples' content
    group: int = 0  # rows of one group are all trained on, or all held out
    prompt: int = 0  # of all that comes before its first answer
    last_prompt: int = 0  # of all that comes before its last answer
    parts: Sequence[int] = ()  # one for each exchange of a chat, or sentence of a text


class RenderedRow(NamedTuple):
    """One row's examples, with what happened to it. A dropped row is only counted."""

    number: int
    style: Style | None = None  # how it was written out; None if it was dropped before that
    examples: Sequence[Example] = ()
    system: str | None = None
    tools: Sequence[dict[str, Any]] = ()
    variables: dict[str, Any] | None = None  # those that the chat template read
    uncut_length: int = 0  # in tokens
    changes: Set[str] = frozenset()
    dropped: str | None = None  # the reason
    error: str | None = None  # if it was skipped as a bad row: its place and its problem
    notice: Notice | None = None
    digests: RowDigests = RowDigests()
    held_out: bool = False
    row_json: str = ""


def digests_of(record: Record, examples: Sequence[Example], by_prompt: bool) -> RowDigests:
    """With `by_prompt`, the group is that of the user's first message. Letter case is ignored."""
    row, start = content_hash(examples), examples[0].first_target
    parts: list[int] = []
    if isinstance(record, ChatRecord):
        first = next((message["content"] for message in record.messages if message["role"] == "user"), "")
        context = "\0".join([record.system or "", *map(document_text, record.documents)])
        context = context and str(_of_text(context))  # so that a long one is hashed only once
        prompt, last_prompt = _prompts(record.messages, context)
        group = _of_text(first.strip()) if by_prompt else row
        parts = _exchanges(record.messages, context)
    else:
        prompt = short_hash(examples[0].content_ids[:start].tobytes()) if start > 1 else row
        group = last_prompt = prompt
        if isinstance(record, TextRecord):
            text = "".join(text for text, _ in record.segments)[:_MOST_CHARACTERS]
            parts = [_of_text(each.strip()) for each in _SENTENCE_END.split(f"{text} ") if each.strip()]
    if not by_prompt:
        group = row if record.split_group is None else short_hash(record.split_group.encode(errors="replace"))
    if record.row_json or examples[0].side == "rejected":  # with another label or reference, no duplicate
        row = short_hash(f"{row} {examples[0].side} {record.row_json}".encode(errors="replace"))
    return RowDigests(row, group, prompt, last_prompt, parts)


def _prompts(messages: list[Message], context: str) -> tuple[int, int]:
    """The digests of what comes before the first trained answer, and before the last."""
    answers = [
        at
        for at, message in enumerate(messages)
        if at and message["role"] == "assistant" and weight_of(message)
    ] or [len(messages)]
    texts = [context, *map(_text_and_calls, messages)]
    first, last = (_of_text("\0".join(texts[: at + 1])) for at in (answers[0], answers[-1]))
    return first, last


def _exchanges(messages: list[Message], context: str) -> list[int]:
    return [
        _of_text(f"{context}\0{before['content'].strip()}\0{_text_and_calls(message)}")
        for before, message in pairwise(messages)
        if message["role"] == "assistant"
    ]


def _text_and_calls(message: Message) -> str:
    return f"{message['content'].strip()}{[call['function'] for call in message.get('tool_calls', ())]}"


def _of_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(text.casefold().encode(errors="replace"), digest_size=8).digest())
