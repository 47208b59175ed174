"""Rows for the methods after supervised tuning: pairs, labelled answers, and prompts for rewards."""

import json
from dataclasses import replace
from itertools import takewhile
from statistics import fmean
from typing import Any

from looptrain.config.schema import RowKind, SourceSettings
from looptrain.data.formats.columns.mappings import Sample
from looptrain.data.formats.columns.paths import lookup
from looptrain.data.formats.messages.turns import holds_messages, split_thinking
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
from looptrain.data.read.cells import as_bool, as_text, excerpt
from looptrain.data.read.known_columns import normalized
from looptrain.data.read.row import RowError
from looptrain.storage.tables import as_json

# Where GRPO's reference may be. Of several, the shortest is taken, since a longer one is a worked solution.
_REFERENCES: tuple[str, ...] = (
    "final_answer",
    "ground_truth",
    "reward_model.ground_truth",
    "expected_answer",
)
_REFERENCES += ("short_answer", "gold_answer", "correct_answer", "reference_answer", "answer", "solution")
_IN_PARTS = "final_answer"  # a list here is one answer of several parts, as in OlympiadBench
_BESIDE_A_SOLUTION = ("result", "target")
_CHATS = ("messages", "conversation", "conversations", "chat", "dialog")
# Formats are built around an answer, so a prompt without one gets this.
NO_ANSWER_COLUMN, NO_ANSWER = "\0answer", "(no answer)"
_SAMPLED = "..."  # stands where an answer will be sampled, so that the row's own cannot change the prompt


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


def with_reference_named(settings: SourceSettings, sample: Sample) -> SourceSettings:
    """The settings with the columns of GRPO's reference and of a chat beside it, where they are clear."""
    columns = dict(settings.columns)
    is_prompt_named = bool(settings.prompt) or "prompt" in columns
    is_other_format = settings.format != "auto" or "input_ids" in sample.names
    if is_other_format or columns.keys() & {"chosen", "answers", "tool_calls", "text"}:
        return settings
    if sample.options and not is_prompt_named:  # whether the prompt shows the options must still be asked
        return settings
    if not settings.completion and "completion" not in columns:
        if not (reference := _shortest_reference(sample)):
            return settings
        columns["completion"] = reference
    chats = [name for name in sample.filled if normalized(name) in _CHATS and name not in columns.values()]
    chats = [name for name in chats if all(map(holds_messages, sample.at(name)))]
    # A chat may have a system message and earlier turns, which a prompt's text beside it lacks.
    if not is_prompt_named and (chat := columns.pop("messages", chats[0] if chats else None)):
        columns = {"context": ""} | columns | {"prompt": chat}
    return settings.model_copy(update={"columns": columns})


def _shortest_reference(sample: Sample) -> str | None:
    lengths = {}
    for path in (*_REFERENCES, *(_BESIDE_A_SOLUTION if sample.at("solution") else ())):
        if not (values := sample.at(path)):
            continue
        # A list of one is its item. SQuAD's `answer` is left to its own format.
        are_lists = all(isinstance(each, list) and (len(each) == 1 or path == _IN_PARTS) for each in values)
        if path != "answer" and are_lists:
            path, values = f"{path}.0", [each[0] for each in values]
        if not any(isinstance(each, dict | list) for each in values):
            lengths[path] = fmean(len(as_text(each)) for each in values)
    return min(lengths, key=lengths.__getitem__, default=None)


def as_prompt(record: Record, row: dict[str, Any], prompt_column: str | None) -> Record:
    """A record with only its prompt to render, and with what a reward needs of the row.

    An answer at the end of `prompt_column` is a prefill, unless that column is a whole chat. With None it
    stays a turn of its own, as in a run of stored format 1.
    """
    known: dict[str, Any] = {
        "columns": {name: cell for name, cell in row.items() if name != NO_ANSWER_COLUMN}
    }
    if isinstance(record, TokensRecord) and "reference" in row and prompt_column is not None:
        known["answer"] = as_text(row["reference"]) or None  # as `inspect --dump` writes it
    if isinstance(record, ChatRecord):
        has_answer = record.messages[-1]["role"] == "assistant"
        asked, last = (record.messages[:-1], record.messages[-1]) if has_answer else (record.messages, {})
        answer, prefill = _as_text(last) if last and last["content"] != NO_ANSWER else "", []
        parts = lookup(row, _IN_PARTS) if prompt_column is not None else None
        if isinstance(parts, list) and parts and answer == as_text(parts[0]):
            answer = ", ".join(map(as_text, parts))
        if prompt_column and len(asked) > 1 and asked[-1]["role"] == "assistant":
            asked, prefill = asked[:-1], [] if normalized(prompt_column) in _CHATS else asked[-1:]
        system = [{"role": "system", "content": record.system}] if record.system else []
        chat = system + list(map(_said, asked + prefill))
        known |= {"prompt": asked[0]["content"] if isinstance(record, PairRecord) else chat}
        known |= {"answer": answer or None} | ({"prefill": _begun_text(prefill[0])} if prefill else {})
        messages = [*asked, {"role": "assistant", "content": _SAMPLED}]
        record = replace(record, messages=messages, prefill=known.get("prefill", ""))
        record = _after_prompt(record, len(asked))
    return replace(record, row_json=as_json(known))


def _begun_text(answer: Message) -> str:
    if answer.keys() & {"reasoning", "tool_calls"}:
        raise RowError(
            "its prompt ends in an answer with reasoning or calls. Write the answer's start as text"
        )
    return str(answer["content"])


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
