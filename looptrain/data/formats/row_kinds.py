"""Rows for the methods after supervised tuning: pairs, labelled answers, and prompts for rewards."""

import json
from dataclasses import replace
from itertools import takewhile
from typing import Any

from looptrain.config.schema import RowKind
from looptrain.data.formats.columns.mappings import ColumnMapping
from looptrain.data.formats.messages.turns import split_thinking
from looptrain.data.formats.records import (
    ChatRecord,
    DroppedRecord,
    ErrorRecord,
    Message,
    PairRecord,
    PreferenceRecord,
    Record,
    TokensRecord,
)
from looptrain.data.read.cells import as_bool, excerpt
from looptrain.data.read.row import RowError
from looptrain.errors import InputError
from looptrain.storage.tables import as_json

# Formats are built around an answer, so a prompt without one gets this.
NO_ANSWER_COLUMN, NO_ANSWER = "\0answer", "(no answer)"
_SAMPLED = "..."  # stands where an answer will be sampled, so that the row's own cannot change the prompt
_NEEDS = {
    "pairs": "a chosen and a rejected answer in each row. If other columns hold those, name them as in "
    'data.columns = { chosen = "good", rejected = "bad" }',
    "labelled": "a label that says whether each answer is good, or a chosen and a rejected answer. "
    'If another column holds the label, name it as in data.columns = { label = "liked" }',
    "prompts": 'a prompt in each row. Name its column as in data.columns = { prompt = "text" }',
}


def refuse_unsuited(kind: RowKind, mapping: ColumnMapping | None, place: str) -> None:
    """Refuse a file whose format cannot give this kind of row. A text file has no mapping."""
    name = mapping.format.name if mapping else "text"
    suits = {
        "answers": True,
        "pairs": name in ("preference", "tokenized"),
        "labelled": name in ("preference", "tokenized") or bool(mapping and mapping.columns.get("label")),
        "prompts": name not in ("text", "segments", "oasst", "oasst_trees"),
    }
    if not suits[kind]:
        raise InputError(f"{place}: these rows read as {name}, and the method needs {_NEEDS[kind]}.")


def as_pair(chosen: Record, rejected: Record) -> Record:
    """All up to the last message of the user's that both sides share is their prompt."""
    if unusable := [side for side in (chosen, rejected) if isinstance(side, DroppedRecord)]:
        return unusable[0]
    if isinstance(chosen, ChatRecord) and isinstance(rejected, ChatRecord):
        pairs = zip(chosen.messages, rejected.messages, strict=False)
        shared = [ours for ours, _ in takewhile(lambda pair: _said(pair[0]) == _said(pair[1]), pairs)]
        length = _prompt_length(shared)
        if chosen.system != rejected.system or not length:
            return DroppedRecord("the chosen and the rejected answer have different prompts")
        chosen, rejected = (
            replace(_after_prompt(own, length), rival_reasons=_has_reasoning(other))
            for own, other in ((chosen, rejected), (rejected, chosen))
        )
        if type(chosen) is not type(rejected):  # one side needs the chat template, so both take it
            chosen, rejected = (ChatRecord(**vars(side)) for side in (chosen, rejected))
    return PreferenceRecord(replace(chosen, side="chosen"), replace(rejected, side="rejected"))


def as_labelled(record: Record, label: Any) -> Record:
    if (is_good := as_bool(label)) is None:
        raise RowError(f"its label is {excerpt(label)}, and the method needs true or false. Correct it")
    if isinstance(record, ChatRecord):
        record = _after_prompt(record, _prompt_length(record.messages))
    return replace(record, side="chosen" if is_good else "rejected")


def as_prompt(record: Record, row: dict[str, Any]) -> Record:
    """A record with only its prompt to render, and with what a reward needs of the row."""
    known: dict[str, Any] = {
        "columns": {name: cell for name, cell in row.items() if name != NO_ANSWER_COLUMN}
    }
    if isinstance(record, ChatRecord):
        has_answer = record.messages[-1]["role"] == "assistant"
        asked, last = (record.messages[:-1], record.messages[-1]) if has_answer else (record.messages, {})
        answer = _as_text(last) if last and last["content"] != NO_ANSWER else ""
        chat = [{"role": "system", "content": record.system}] * bool(record.system) + list(map(_said, asked))
        known |= {"prompt": asked[0]["content"] if isinstance(record, PairRecord) else chat}
        known |= {"answer": answer or None}
        messages = [*asked, {"role": "assistant", "content": _SAMPLED}]
        record = _after_prompt(replace(record, messages=messages), len(asked))
    return replace(record, row_json=as_json(known))


def checked_tokens(record: Record, kind: RowKind) -> Record:
    """A tokenized row has its sides from its lines, as `inspect --dump` writes them."""
    place: dict[str, Any] = {"number": record.number, "place": record.place}
    if kind in ("answers", "prompts"):
        record = record.chosen if isinstance(record, PreferenceRecord) else record
        if record.side == "rejected":
            return DroppedRecord("marked as a rejected answer", **place)
        return replace(record, side=None) if record.side else record
    if isinstance(record, TokensRecord) and (kind == "pairs" or not record.side):
        problem = 'give it a `side`, and follow a "chosen" line by a "rejected" one with "continues": true'
        return ErrorRecord(problem, **place)
    return record


def _said(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "train"}


def _has_reasoning(record: ChatRecord) -> bool:
    answers = (message for message in record.messages if message["role"] == "assistant")
    return any(each.get("reasoning") or split_thinking(each["content"])[0] for each in answers)


def _prompt_length(messages: list[Message]) -> int:
    """How many messages there are, up to and with the user's last."""
    asking = (at + 1 for at, message in enumerate(messages) if message["role"] == "user")
    return max(asking, default=0)


def _after_prompt(record: ChatRecord, length: int) -> ChatRecord:
    """The chat with no target among its first messages."""
    prompt = [message | {"train": False} for message in record.messages[:length]]
    return replace(record, messages=[*prompt, *record.messages[length:]])


def _as_text(answer: Message) -> str:
    """An answer's text, with its tool calls in a spelling that the built-in rewards read."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", ())]
    return str(answer["content"].strip()) + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
