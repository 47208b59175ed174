"""What rendering gives for one row: its examples, what was changed, and hashes to compare it with others."""

import hashlib
import re
from collections.abc import Sequence, Set
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from looptrain.data.example import Example, content_hash, short_hash
from looptrain.data.formats.records import ChatRecord, Record, TextRecord, weight_of
from looptrain.data.formats.tools import document_text
from looptrain.data.prompting import is_short
from looptrain.data.read.row import Notice

_SENTENCE_END = re.compile(r"[.!?]\s|[\n\u3002\uff01\uff1f]")
_MOST_CHARACTERS = 200_000  # a longer text is not compared sentence by sentence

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
    TOOLS_REPLACED = "its own tools are left out, since the prompt lists the method's"
    PROMPT_END_TRAINED = (
        "the template prompts the two answers differently, so both are trained from their first difference"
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

    row: int = 0  # a hash of its examples' content
    group: int = 0  # rows of one group are all trained on, or all held out
    prompt: int = 0  # a hash of everything before its first answer
    last_prompt: int = 0  # a hash of everything before its last answer
    answer: int = 0  # a hash of a chat's trained answers, which may name its class
    may_be_class: bool = False  # its last message is short enough for that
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
    """A row's hashes, ignoring case. With `by_prompt`, rows are grouped by their first user message."""
    row = group = content_hash(examples)
    if isinstance(record, ChatRecord):
        prompt, last_prompt, answer, parts = _chat_digests(record)
        may_be_class = is_short(record.messages[-1]["content"] if record.messages else "")
        if by_prompt:
            questions = (message["content"] for message in record.messages if message["role"] == "user")
            group = _of_text(next(questions, "").strip())
    else:
        start = examples[0].first_target
        prompt = last_prompt = short_hash(examples[0].content_ids[:start].tobytes()) if start > 1 else row
        group, answer, may_be_class, parts = prompt if by_prompt else row, 0, False, []
        if isinstance(record, TextRecord):
            text = "".join(text for text, _ in record.segments)[:_MOST_CHARACTERS]
            parts = [_of_text(each.strip()) for each in _SENTENCE_END.split(f"{text} ") if each.strip()]
    if not by_prompt and record.split_group is not None:
        group = short_hash(record.split_group.encode(errors="replace"))
    if record.row_json or examples[0].side == "rejected":  # rows with different labels are not duplicates
        row = short_hash(f"{row} {examples[0].side} {record.row_json}".encode(errors="replace"))
    return RowDigests(row, group, prompt, last_prompt, answer, may_be_class, parts)


def _chat_digests(chat: ChatRecord) -> tuple[int, int, int, list[int]]:
    """Digests of what precedes the first trained answer and the last, of the answers and each exchange."""
    context = "\0".join([chat.system or "", *map(document_text, chat.documents)])
    context = context and str(_of_text(context))  # so that a long one is hashed only once
    texts, trained, exchanges = [context], [], []
    for at, message in enumerate(chat.messages):
        calls = [call["function"] for call in message["tool_calls"]] if "tool_calls" in message else "[]"
        texts.append(f"{message['content'].strip()}{calls}")
        if at and message["role"] == "assistant":
            exchanges.append(_of_text(f"{context}\0{chat.messages[at - 1]['content'].strip()}\0{texts[-1]}"))
            if weight_of(message):
                trained.append(at)
    answer = _of_text("\0".join(texts[at + 1] for at in trained))
    trained = trained or [len(chat.messages)]
    first = _of_text("\0".join(texts[: trained[0] + 1]))
    last = _of_text("\0".join(texts[: trained[-1] + 1])) if trained[1:] else first
    return first, last, answer, exchanges


def _of_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(text.casefold().encode(errors="replace"), digest_size=8).digest())
