"""Formats with a prompt and an answer: lists of messages, prompt-completion pairs and preference rows.

known_formats.py names the formats, such as ShareGPT, and messages/ reads their roles and keys.
"""

import os
import re
from contextlib import suppress
from typing import Any

from looptrain.data.formats.columns.options import as_lettered_lines
from looptrain.data.formats.messages.content import ANSWER_AS_JSON, OBJECT_AS_JSON
from looptrain.data.formats.messages.template_inputs import read_documents, read_template_kwargs
from looptrain.data.formats.messages.tools import read_calls, read_tools
from looptrain.data.formats.messages.turns import holds_messages, read_messages
from looptrain.data.formats.records import ChatRecord, DroppedRecord, Message, PairRecord, Record, TextRecord
from looptrain.data.read.cells import as_structure, as_text, excerpt, is_blank, is_flat, parsed_if_json
from looptrain.data.read.known_columns import is_exchange
from looptrain.data.read.row import RowError

Fields = dict[str, Any]  # a row's values by field, such as `prompt`, whatever its columns are called
_FLAGS = ("on", "off", "true", "false", "low", "medium", "high")


def is_chat(value: Any) -> bool:
    """Whether a value reads as a conversation that has an answer."""
    value = parsed_if_json(value)
    with suppress(RowError):
        return isinstance(value, list) and any(
            m["role"] == "assistant" for m in read_messages(value, set())[1:]
        )
    return False


def ends_with_a_prompt(value: Any) -> bool:
    with suppress(RowError):
        return [message["role"] for message in read_messages(value, set())[-1:]] == ["user"]
    return False


def chat(fields: Fields) -> Record:
    """Read a list of messages."""
    changes: set[str] = set()
    return ChatRecord(read_messages(fields["messages"], changes), **_template_inputs(fields), changes=changes)


def pair(fields: Fields) -> Record:
    """Read a prompt and its completion. Each may be text or a list of messages."""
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
        asked = _untrained(read_messages(prompt, changes))
    is_empty = not asked or (prompt_is_text and not asked[0]["content"])
    answered = _completion_messages(fields["completion"], changes) or [{"role": "assistant", "content": ""}]
    if as_text(fields.get("reasoning")).strip().lower() in _FLAGS:
        changes.add("the reasoning column holds a flag, such as on or off, which is not trained")
    elif not is_blank(fields.get("reasoning")):
        answered[0]["reasoning"] = as_text(fields["reasoning"])
    repeats = bool(asked) and _repeats_prompt(asked, answered)
    if repeats:
        system = asked[:1] if asked[0]["role"] == "system" != answered[0]["role"] else []
        asked, answered = [*system, *_untrained(answered[:-1])], answered[-1:]
    if context and (repeats or not prompt_is_text):
        asked = _with_context(asked, context)
    messages = [*_history(fields.get("history"), changes), *asked, *answered]
    inputs = _template_inputs(fields)
    if is_empty:
        return DroppedRecord("empty prompt")
    has_extras = inputs.get("tools") or inputs.get("documents")
    needs_template = has_extras or not messages[-1].keys().isdisjoint(("reasoning", "tool_calls"))
    is_pair = prompt_is_text and len(messages) == 2 and not needs_template
    return (PairRecord if is_pair else ChatRecord)(messages, **inputs, changes=changes)


def calls(fields: Fields) -> Record:
    """Read a prompt, and the tool calls that answer it."""
    answer = {"role": "assistant", "content": "", "tool_calls": read_calls(fields["tool_calls"])}
    return pair(fields | {"completion": [answer]})


def preference(fields: Fields) -> Record:
    """Read a chosen and a rejected answer, and keep the chosen one."""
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


def by_winner(fields: Fields, columns: dict[str, str]) -> Fields | None:
    """The fields with two answers as `chosen` and `rejected`, or None for a tie.

    A number must end the name of an answer's column, since 1 could otherwise mean either answer.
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
        f'its winner is {excerpt(fields["winner"])}. Write {first}, {second} or "tie", by data.transform'
    )


def _last_key(text: str) -> str | None:
    """The letter or digit that a text is or ends in, as in `model_a` and `response1`."""
    found = re.search(r"(?:^|[\s_.])([ab])$|(?:^|[a-z\s_.])(\d)$", text)
    return found and (found[1] or found[2])


def _template_inputs(fields: Fields) -> dict[str, Any]:
    """A row's tools, documents and variables, as the arguments of a ChatRecord."""
    if fields.keys().isdisjoint(("tools", "tool_config", "documents", "template_kwargs")):
        return {}
    variables = read_template_kwargs(fields.get("template_kwargs"))
    tool_config = parsed_if_json(fields.get("tool_config"))  # Bedrock's has the tools; Gemini's has a mode
    listed = tool_config.get("tools") if isinstance(tool_config, dict) else None
    tools, documents = variables.pop("tools", listed), variables.pop("documents", None)
    return {
        "tools": read_tools(fields.get("tools")) or read_tools(tools),
        "documents": read_documents(fields.get("documents")) or read_documents(documents),
        "template_kwargs": variables,
    }


def _prompt_text(prompt: Any) -> str:
    if isinstance(prompt, dict | list):
        raise RowError(
            f"the prompt is {excerpt(prompt)}. Name its text by a dotted path in data.columns or data.prompt"
        )
    return "" if is_blank(prompt) else as_text(prompt)


def _context_text(context: Any, changes: set[str]) -> str:
    if is_blank(context):
        return ""
    if not is_flat(context):
        changes.add(OBJECT_AS_JSON)
    # A list of numbers is something to work on, such as a list to sort. A list of texts is a choice.
    elif isinstance(context, list) and all(isinstance(item, str) for item in context):
        changes.add("a context that is a list was written one item a line")
        return "\n".join(context)
    return as_text(context)


def _with_context(asked: list[Message], context: str) -> list[Message]:
    """Put the context after the last prompt, unless the messages already have it."""
    if any(context.strip() in message["content"] for message in asked):
        return asked
    last = max((index for index, message in enumerate(asked) if message["role"] == "user"), default=None)
    if last is None:
        return [*asked, {"role": "user", "content": context}]
    return [
        *asked[:last],
        asked[last] | {"content": f"{asked[last]['content']}\n\n{context}"},
        *asked[last + 1 :],
    ]


def _completion_messages(completion: Any, changes: set[str]) -> list[Message]:
    if holds_messages(completion):
        return read_messages(completion, changes)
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


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"train": False} for message in messages]


def _repeats_prompt(asked: list[Message], answered: list[Message]) -> bool:
    """Whether the completion is the whole conversation from its start, and not only what follows."""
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
    roles = ("user", "assistant")
    messages = [
        {"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)
    ]
    return read_messages(messages, changes)
