"""Formats with a prompt and an answer: chats, prompt-completion rows, preference rows and SQuAD.

The answer is optional: without a `completion` field, `pair` gives a record that is only a prompt.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain, cycle
from typing import Any

from looptrain.data.formats.options import as_lettered_lines
from looptrain.data.formats.records import ChatRecord, DroppedRecord, Message, PairRecord, Record, TextRecord
from looptrain.data.formats.tools import read_calls, template_inputs
from looptrain.data.formats.turns import ANSWER_AS_JSON, OBJECT_AS_JSON, holds_messages, read_messages
from looptrain.data.read.cells import as_structure, as_text, excerpt, is_blank, is_flat, parsed_if_json
from looptrain.data.read.known_columns import is_exchange
from looptrain.data.read.row import RowError

Fields = dict[str, Any]  # a row's values by field, such as `prompt`, whatever its columns are called
_REASONING_FLAGS = ("on", "off", "true", "false", "low", "medium", "high")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def chat(fields: Fields) -> Record:
    """Read a list of messages."""
    changes: set[str] = set()
    return ChatRecord(read_messages(fields["messages"], changes), **template_inputs(fields), changes=changes)


def pair(fields: Fields) -> Record:
    """Read a prompt, and its completion if there is one. Each may be text or a list of messages."""
    changes: set[str] = set()
    prompt = fields["prompt"]
    if isinstance(prompt, dict) and "messages" in prompt:  # as in OpenAI's preference rows
        fields, prompt = fields | {"tools": prompt.get("tools")}, prompt["messages"]
    context = _context_text(fields.get("context"), changes)
    if "options" in fields:
        context = "\n\n".join(filter(None, (context, as_lettered_lines(fields["options"]))))
    prompt_is_text = not holds_messages(prompt)
    if prompt_is_text:
        asked = [{"role": "user", "content": "\n\n".join(filter(None, (_prompt_text(prompt), context)))}]
    else:
        asked = untrained(read_messages(prompt, changes))
    if not asked or (prompt_is_text and not asked[0]["content"]):
        return DroppedRecord("empty prompt")
    answered = _completion_messages(fields["completion"], changes) if "completion" in fields else []
    reasoning = "" if is_blank(fields.get("reasoning")) else as_text(fields["reasoning"])
    if reasoning.strip().lower() in _REASONING_FLAGS:
        reasoning = ""
        changes.add("the reasoning column holds a flag, such as on or off, which is not trained")
    if reasoning and answered:
        answered[0]["reasoning"] = reasoning
    if repeats := bool(answered) and _repeats_prompt(asked, answered):
        system = asked[:1] if asked[0]["role"] == "system" != answered[0]["role"] else []
        asked, answered = [*system, *untrained(answered[:-1])], answered[-1:]
    if context and (repeats or not prompt_is_text):
        asked = _with_context(asked, context)
    messages = [*_history(fields.get("history"), changes), *asked, *answered]
    inputs = template_inputs(fields)
    has_extras = inputs.get("tools") or inputs.get("documents") or reasoning
    needs_template = has_extras or not messages[-1].keys().isdisjoint(("reasoning", "tool_calls"))
    is_pair = prompt_is_text and len(messages) == (2 if answered else 1) and not needs_template
    record_class = PairRecord if is_pair else ChatRecord
    return record_class(messages, **inputs, changes=changes, is_prompt=not answered)


def calls(fields: Fields) -> Record:
    """Read a prompt, and the tool calls that answer it."""
    answer = {"role": "assistant", "content": "", "tool_calls": read_calls(fields["tool_calls"])}
    return pair(fields | {"completion": [answer]})


def preference(fields: Fields) -> Record:
    """Read the prompt and the chosen answer. For the rejected one, call this with the two swapped."""
    chosen = fields["chosen"]
    if "prompt" not in fields and "context" in fields:
        fields = fields | {"prompt": fields["context"], "context": None}
    if "prompt" in fields or holds_messages(chosen):
        return pair({"prompt": chosen} | fields | {"completion": chosen})
    shared = os.path.commonprefix([as_text(chosen), as_text(fields["rejected"])])
    start = max(shared.rfind(" "), shared.rfind("\n"), 0)
    guessed = (
        "with no prompt column, the common opening of both answers was taken as the prompt and is not "
        "trained, though it may end in mid-sentence"
    )
    segments = [(shared[:start], False), (as_text(chosen)[start:], True)]
    return TextRecord(segments, changes={guessed} if start else set())


def squad(fields: Fields) -> Record:
    """Read a question. Its prompt is the context and then the question, and its target the first answer."""
    if is_blank(fields["prompt"]):
        return DroppedRecord("empty prompt")
    if not is_blank(fields.get("context")):  # the context first, so its questions share a prefix
        fields = fields | {"prompt": fields["context"], "context": fields["prompt"]}
    if "answers" not in fields:
        return pair(fields)
    answers = as_structure(fields["answers"], "the list of answers")
    answers = answers.get("text") if isinstance(answers, dict) else answers
    answers = [answers] if isinstance(answers, str) else answers or []
    if not isinstance(answers, list):
        raise RowError(f"the answers are {excerpt(answers)}. Write them as a list")
    texts = [as_text(answer.get("text") if isinstance(answer, dict) else answer) for answer in answers]
    if not texts:
        return DroppedRecord("a question that has no answer")
    record = pair(fields | {"completion": texts[0]})
    if len(set(texts)) > 1:
        return replace(record, changes=record.changes | {"the first of several answers was taken"})
    return record


def is_squad(fields: Fields, columns: dict[str, str]) -> bool:
    """Whether the answers are alternatives, as in SQuAD. Other lists and objects are trained whole."""
    answers = parsed_if_json(fields["answers"])
    first = answers[0] if isinstance(answers, list) and answers else answers
    if isinstance(first, dict):
        return "text" in first and ("answer_start" in first or (len(first) == 1 and "context" in columns))
    is_plural, picks_one = columns["answers"].lower().endswith("s"), "label" in columns
    return isinstance(answers, list) and "context" in columns and is_plural and not picks_one


def is_chat(value: Any) -> bool:
    """Whether a value reads as a conversation that has an answer."""
    value = parsed_if_json(value)
    with suppress(RowError):
        messages = read_messages(value, set()) if isinstance(value, list) else []
        return any(message["role"] == "assistant" for message in messages[1:])
    return False


def holds_a_chat(fields: Fields, _columns: dict[str, str]) -> bool:
    return is_chat(fields["messages"])


def ends_with_a_prompt(value: Any) -> bool:
    with suppress(RowError):
        return [message["role"] for message in read_messages(value, set())[-1:]] == ["user"]
    return False


def with_transcripts_as_turns(fields: Fields) -> Fields:
    """Turn `Human: ... Assistant: ...` texts into messages. A prompt must end with `Assistant:` for that."""
    for field in "prompt", "chosen", "rejected", "messages":
        if not isinstance(text := fields.get(field), str) or not text.lstrip().startswith("Human:"):
            continue
        parts = _SPEAKER.split(text)[1:]
        turns = [{"role": parts[at], "content": parts[at + 1].strip()} for at in range(0, len(parts), 2)]
        if field != "prompt" and len(turns) > 1:
            fields = fields | {field: turns}
        elif turns[-1] == {"role": "Assistant", "content": ""}:
            asked = turns[0]["content"] if len(turns) == 2 else turns[:-1]
            # The space after `Assistant:` is saved with the answer.
            answers = [k for k in ("completion", "chosen", "rejected") if isinstance(fields.get(k), str)]
            fields = fields | {key: fields[key].lstrip(" ") for key in answers} | {field: asked}
    return fields


def by_winner(fields: Fields, columns: dict[str, str]) -> Fields | None:
    """Add the winning answer as `chosen` and the other as `rejected`. None for a tie.

    A winner such as 1 must match a column's name, as in `response_1`, since it could count from 0 or from 1.
    """
    winner = as_text(fields["winner"]).strip().lower().removesuffix(".0")
    if re.match(r"(tie|draw|equal|both|neither|same)(?![a-z])", winner):
        return None
    names = {side: columns[side].lower() for side in ("answer_a", "answer_b")}
    keys = {side: _last_key(name) or side[-1] for side, name in names.items()}
    for matches in (lambda side: winner == names[side]), (lambda side: _last_key(winner) == keys[side]):
        if len(won := list(filter(matches, names))) == 1:
            [lost] = names.keys() - won
            return fields | {"chosen": fields[won[0]], "rejected": fields[lost]}
    first, second = (excerpt(columns[side]) for side in names)
    raise RowError(
        f'its winner is {excerpt(fields["winner"])}. Write {first}, {second} or "tie" in that column'
    )


def _last_key(text: str) -> str | None:
    """The final letter or digit of a name such as `model_a` or `response1`."""
    found = re.search(r"(?:^|[\s_.])([ab])$|(?:^|[a-z\s_.])(\d)$", text)
    return found and (found[1] or found[2])


def _prompt_text(prompt: Any) -> str:
    if isinstance(prompt, dict | list):
        raise RowError(
            f"the prompt is {excerpt(prompt)}. Use a dotted path to its text in data.columns or data.prompt"
        )
    return "" if is_blank(prompt) else as_text(prompt)


def _context_text(context: Any, changes: set[str]) -> str:
    if is_blank(context):
        return ""
    if not is_flat(context):
        changes.add(OBJECT_AS_JSON)
    # A list of texts holds choices. A list of numbers stays JSON, since the task may be to sort it.
    elif isinstance(context, list) and all(isinstance(item, str) for item in context):
        changes.add("a context that is a list was written with one item per line")
        return "\n".join(context)
    return as_text(context)


def _with_context(asked: list[Message], context: str) -> list[Message]:
    """Put the context after the last prompt, unless the messages already have it."""
    if any(context.strip() in message["content"] for message in asked):
        return asked
    last = max((index for index, message in enumerate(asked) if message["role"] == "user"), default=None)
    if last is None:
        return [*asked, {"role": "user", "content": context}]
    extended = asked[last] | {"content": f"{asked[last]['content']}\n\n{context}"}
    return [*asked[:last], extended, *asked[last + 1 :]]


def _completion_messages(completion: Any, changes: set[str]) -> list[Message]:
    if holds_messages(completion):
        return read_messages(completion, changes) or [{"role": "assistant", "content": ""}]
    if _are_text_parts(completion):
        return read_messages([{"role": "assistant", "content": completion}], changes)
    if isinstance(completion, dict | list):
        changes.add(ANSWER_AS_JSON)
    return [{"role": "assistant", "content": as_text(completion)}]


def _are_text_parts(value: Any) -> bool:
    parts = value if isinstance(value, list) and value else [None]
    return all(
        isinstance(p, dict) and p.keys() == {"type", "text"} and p["type"] in ("text", "output_text")
        for p in parts
    )


def untrained(messages: list[Message]) -> list[Message]:
    return [message | {"train": False} for message in messages]


def _repeats_prompt(asked: list[Message], answered: list[Message]) -> bool:
    """Whether the completion holds the whole conversation, and not only the turns after the prompt."""
    if answered[0]["role"] != "user":
        return answered[0]["role"] == "system"
    opening = next((message["content"] for message in asked if message["role"] != "system"), None)
    return asked[-1]["role"] == "user" or opening == answered[0]["content"]


def _history(value: Any, changes: set[str]) -> list[Message]:
    """Read earlier turns, given as messages, as exchanges or as [[prompt, answer], ...]."""
    turns = as_structure(value, "the history")
    if not turns or holds_messages(turns) or (isinstance(turns, list) and is_exchange(turns[0])):
        return read_messages(turns or [], changes)
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise RowError("the history is malformed. Write it as [[prompt, answer], ...]")
    said = zip(cycle(("user", "assistant")), chain.from_iterable(turns))
    return read_messages([{"role": role, "content": text} for role, text in said], changes)
