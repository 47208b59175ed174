"""Records for methods other than supervised tuning: preference pairs, labelled answers, and prompts."""

import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from statistics import fmean
from typing import Any

from looptrain.config.schema import RowKind, SourceSettings
from looptrain.data.formats.chats import untrained
from looptrain.data.formats.images import TAG, has_images, with_marks_replaced, without_image_data
from looptrain.data.formats.mappings import Sample, with_column_names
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
from looptrain.data.formats.turns import holds_messages, split_thinking
from looptrain.data.read.cells import as_bool, as_text, excerpt, is_blank
from looptrain.data.read.known_columns import CHATS, PROMPTS, lookup, normalized
from looptrain.data.read.row import Row, RowError
from looptrain.storage.tables import as_json

# Columns of a prompt's reference answer. The shortest is taken, since a longer one is a worked solution.
_REFERENCES: tuple[str, ...] = ("final_answer", "ground_truth", "reward_model.ground_truth")
_REFERENCES += ("expected_answer", "short_answer", "gold_answer", "correct_answer", "reference_answer")
_REFERENCES += ("answer", "solution")
_MULTI_PART = "final_answer"  # a list here is one answer of several parts, as in OlympiadBench
_BESIDE_A_SOLUTION = ("result", "target")  # these count only beside a `solution`


def as_pair(chosen: Record, rejected: Record) -> Record:
    """Join two answers into a pair. The prompt ends at the last shared user turn."""
    if unusable := [side for side in (chosen, rejected) if isinstance(side, DroppedRecord)]:
        return unusable[0]
    if isinstance(chosen, ChatRecord) and isinstance(rejected, ChatRecord):
        pairs = zip(*(map(_without_loss_keys, side.messages) for side in (chosen, rejected)), strict=False)
        shared = [message for message, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        length = _prompt_length(shared)
        if chosen.system != rejected.system or not length:
            return DroppedRecord("the chosen and the rejected answer have different prompts")
        chosen, rejected = (
            replace(_after_prompt(own, length), other_side_reasons=_has_reasoning(other))
            for own, other in ((chosen, rejected), (rejected, chosen))
        )
        if type(chosen) is not type(rejected):  # if one answer needs the chat template, both use it
            chosen, rejected = (ChatRecord(**vars(side)) for side in (chosen, rejected))
    return PreferenceRecord(replace(chosen, side="chosen"), replace(rejected, side="rejected"))


def as_labelled(record: Record, label: Any) -> Record:
    """Mark the last answer as chosen or rejected, according to its label."""
    if (is_good := as_bool(label)) is None:
        raise RowError(f"its label is {excerpt(label)}, and the method needs true or false. Correct it")
    if isinstance(record, ChatRecord):
        record = _after_prompt(record, _prompt_length(record.messages))
    return replace(record, side="chosen" if is_good else "rejected")


def for_an_environment(row: Row, settings: SourceSettings) -> Row:
    """The row with an empty message of the user's if it has no prompt, since `reset` may give all of that."""
    if not isinstance(row.value, dict) or _names_its_prompt(settings):
        return row
    column = _prompt_among(row.value)
    prompt = row.value.get(column)
    asked = prompt if isinstance(prompt, list) else [] if is_blank(prompt) else [prompt]
    if not all(isinstance(message, dict) and message.get("role") == "system" for message in asked):
        return row
    return row._replace(value=row.value | {column: [*asked, {"role": "user", "content": ""}]})


def with_only_a_prompt(settings: SourceSettings, sample: Sample) -> SourceSettings:
    """For an environment, whose `reset` decides what the model sees of the other columns."""
    if settings.format != "auto" or "messages" in settings.columns:
        return settings
    prompt = {} if _names_its_prompt(settings) else {"prompt": _prompt_among(sample.names)}
    return with_column_names(settings, prompt | {"context": ""} | settings.columns)


def _names_its_prompt(settings: SourceSettings) -> bool:
    return bool(settings.prompt or settings.columns.keys() & {"prompt", "messages"})


def _prompt_among(columns: Iterable[str]) -> str:
    found = {normalized(name): name for name in columns}
    return next(
        (found[name] for name in ("prompt", *CHATS, *PROMPTS, "instruction") if name in found), "prompt"
    )


def with_reference_named(settings: SourceSettings, sample: Sample) -> SourceSettings:
    """Fill in `data.columns` for GRPO: the reference answer's column, and any chat as the prompt."""
    columns = dict(settings.columns)
    is_prompt_named = bool(settings.prompt) or "prompt" in columns
    is_other_format = settings.format != "auto" or "input_ids" in sample.names
    if is_other_format or columns.keys() & {"chosen", "answers", "tool_calls", "text"}:
        return settings
    if sample.options and not is_prompt_named:  # detect.py must first check that the prompt has the options
        return settings
    if not (settings.completion or settings.fields or "completion" in columns):
        if not (reference := _shortest_reference(sample)):
            return settings
        columns["completion"] = reference
    chats = [name for name in sample.filled if normalized(name) in CHATS and name not in columns.values()]
    chats = [name for name in chats if all(map(holds_messages, sample.at(name)))]
    # Prefer a chat to a text prompt in the same row, since it may add a system message and earlier turns.
    if not is_prompt_named and (chat := columns.pop("messages", chats[0] if chats else None)):
        columns = {"context": ""} | columns | {"prompt": chat}
    return with_column_names(settings, columns)


def _shortest_reference(sample: Sample) -> str | None:
    lengths = {}
    for path in (*_REFERENCES, *(_BESIDE_A_SOLUTION if sample.at("solution") else ())):
        if not (values := sample.at(path)):
            continue
        # Take the item out of a one-item list, except for `answer`, whose lists the SQuAD format reads.
        are_lists = all(isinstance(each, list) and (len(each) == 1 or path == _MULTI_PART) for each in values)
        if path != "answer" and are_lists:
            path, values = f"{path}.0", [each[0] for each in values]
        if not any(isinstance(each, dict | list) for each in values):
            lengths[path] = fmean(len(as_text(each)) for each in values)
    return min(lengths, key=lengths.__getitem__, default=None)


def without_answer(record: Record) -> tuple[Record, str]:
    """The record as a prompt, and the text of the answer that it ended in, if any."""
    if not isinstance(record, ChatRecord):
        return replace(record, is_prompt=True), ""
    messages, answer = list(map(_without_loss_keys, record.messages)), ""
    if not record.is_prompt and messages[-1]["role"] == "assistant":
        answer = as_answer_text(messages.pop())
    return replace(record, messages=messages, is_prompt=True), answer


def as_prompt(record: Record, row: dict[str, Any], prompt_column: str | None) -> Record:
    """The record as a prompt, with what reward functions need of the row.

    An assistant's message at the end of `prompt_column` is a prefill, unless that column is a whole chat.
    """
    record, reference = without_answer(record)
    if isinstance(record, TokensRecord):
        reference = as_text(row.get("reference"))  # as `inspect --dump` writes it
    if isinstance(parts := lookup(row, _MULTI_PART), list) and parts and reference == as_text(parts[0]):
        reference = ", ".join(map(as_text, parts))
    if isinstance(record, ChatRecord) and prompt_column and len(record.messages) > 1:
        *asked, last = record.messages
        if last["role"] == "assistant" and normalized(prompt_column) in CHATS:
            record = replace(record, messages=asked)
        elif last["role"] == "assistant":
            if last.keys() & {"reasoning", "tool_calls"}:
                raise RowError("its prompt ends in an answer with reasoning or calls. Write that as text")
            record = replace(record, messages=asked, prefill=last["content"])
    return with_row_json(record, reference, row)


def with_row_json(prompt: Record, reference: str, row: dict[str, Any]) -> Record:
    """Attach the row's columns, its prompt and its reference. A run's fingerprint includes this JSON."""
    known: dict[str, Any] = {"columns": row}
    if isinstance(prompt, ChatRecord):
        messages = prompt.messages
        if has_images(messages):  # a full path would tie the run to this machine
            messages = with_marks_replaced(messages, lambda _: TAG)
            known["columns"] = {name: without_image_data(cell) for name, cell in row.items()}
        system = [{"role": "system", "content": prompt.system}] if prompt.system else []
        begun = [{"role": "assistant", "content": prompt.prefill}] if prompt.prefill else []
        is_text = isinstance(prompt, PairRecord)
        known["prompt"] = messages[0]["content"] if is_text else system + messages + begun
        known |= {"answer": reference or None} | ({"prefill": prompt.prefill} if begun else {})
    elif reference:
        known["answer"] = reference
    return replace(prompt, row_json=as_json(known))


def checked_tokens(record: Record, kind: RowKind) -> Record:
    """Adapt a tokenized row to the method, by the `side` (chosen or rejected) that its lines have."""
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


def _without_loss_keys(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in ("train", "weight")}


def _has_reasoning(record: ChatRecord) -> bool:
    answers = (message for message in record.messages if message["role"] == "assistant")
    return any(each.get("reasoning") or split_thinking(each["content"])[0] for each in answers)


def _prompt_length(messages: list[Message]) -> int:
    """The number of messages up to and including the user's last."""
    asking = (at + 1 for at, message in enumerate(messages) if message["role"] == "user")
    return max(asking, default=0)


def _after_prompt(record: ChatRecord, length: int) -> ChatRecord:
    """The chat with its first `length` messages kept out of the loss."""
    return replace(record, messages=[*untrained(record.messages[:length]), *record.messages[length:]])


def as_answer_text(answer: Message) -> str:
    """An answer's text, with its tool calls in the form that the built-in rewards read."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", ())]
    return str(answer["content"].strip()) + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
