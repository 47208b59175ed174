"""Formats with a prompt and an answer: lists of messages, prompt-completion pairs and preference rows.

known_formats.py names the formats, such as ShareGPT, and messages.py reads their roles and keys.
"""

import os
import re
from typing import Any

from looptrain.data.formats.messages import is_single_message, read_messages, read_tools
from looptrain.data.formats.records import ChatRecord, DroppedRecord, Message, PairRecord, Record, TextRecord
from looptrain.data.read.cells import as_structure, as_text, excerpt, is_blank
from looptrain.data.read.known_columns import is_message
from looptrain.data.read.row import RowError

Fields = dict[str, Any]  # a row's values by field, such as `prompt`, whatever its columns are called

# A list of messages written into a cell. Python's single quotes match too, as pandas writes them, so that
# such a cell is refused as invalid JSON and is not trained as if it were prose.
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*(?=["'](role|from|content)["'])"""
    r"""(?=.*["'](role|from)["']:\s*["'](system|user|human|assistant|gpt)["']).*\}\s*\]\s*""",
    re.DOTALL,
)


def chat(fields: Fields) -> Record:
    """Read a list of messages."""
    changes: set[str] = set()
    messages = read_messages(fields["messages"], changes)
    return ChatRecord(messages, read_tools(fields.get("tools")), changes=changes)


def pair(fields: Fields) -> Record:
    """Read a prompt and its completion. Each may be text or a list of messages."""
    changes: set[str] = set()
    prompt = fields["prompt"]
    if isinstance(prompt, dict) and "messages" in prompt:  # as in OpenAI's preference rows
        fields, prompt = fields | {"tools": prompt.get("tools")}, prompt["messages"]
    prompt_is_text = not _holds_messages(prompt)
    if prompt_is_text:
        asked = [{"role": "user", "content": _prompt_text(prompt, fields.get("context"))}]
    else:
        asked = _untrained(read_messages(prompt, changes))
    is_empty = prompt_is_text and not asked[0]["content"]
    answered = _completion_messages(fields["completion"], changes)
    if not is_blank(fields.get("reasoning")):
        answered[0]["reasoning"] = as_text(fields["reasoning"])
    if _repeats_prompt(asked, answered):
        system = asked[:1] if asked[0]["role"] == "system" != answered[0]["role"] else []
        asked, answered = [*system, *_untrained(answered[:-1])], answered[-1:]
    messages = [*_history(fields.get("history"), changes), *asked, *answered]
    tools = read_tools(fields.get("tools"))
    if is_empty:
        return DroppedRecord("empty prompt")
    needs_template = tools or not messages[-1].keys().isdisjoint(("reasoning", "tool_calls"))
    if prompt_is_text and len(messages) == 2 and not needs_template:
        return PairRecord(messages, changes=changes)
    return ChatRecord(messages, tools, changes=changes)


def preference(fields: Fields) -> Record:
    """Read a chosen and a rejected answer, and keep the chosen one."""
    chosen = fields["chosen"]
    if "prompt" not in fields and "context" in fields:
        fields = fields | {"prompt": fields["context"], "context": None}
    if "prompt" in fields or _holds_messages(chosen):
        return pair({"prompt": chosen} | fields | {"completion": chosen})
    # With no prompt column, the prompt is the words that both texts begin with.
    shared = os.path.commonprefix([as_text(chosen), as_text(fields["rejected"])])
    start = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return TextRecord([(shared[:start], False), (as_text(chosen)[start:], True)])


def _prompt_text(prompt: Any, context: Any) -> str:
    if isinstance(prompt, dict | list):
        raise RowError(f"the prompt is {excerpt(prompt)}. Write it as text, or as a list of messages")
    return "\n\n".join(as_text(value) for value in (prompt, context) if not is_blank(value))


def _completion_messages(completion: Any, changes: set[str]) -> list[Message]:
    if _holds_messages(completion):
        return read_messages(completion, changes)
    if isinstance(completion, dict | list):
        changes.add("an answer that is a list or an object was written as JSON")
    return [{"role": "assistant", "content": as_text(completion)}]


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"train": False} for message in messages]


def _repeats_prompt(asked: list[Message], answered: list[Message]) -> bool:
    """Whether the completion is the whole conversation from its start, and not only what follows."""
    if answered[0]["role"] != "user":
        return answered[0]["role"] == "system"
    opening = next((message["content"] for message in asked if message["role"] != "system"), None)
    return asked[-1]["role"] == "user" or opening == answered[0]["content"]


def _holds_messages(value: Any) -> bool:
    """Whether a value is a message or a list of them, parsed or still as JSON text in a table's cell."""
    if isinstance(value, str):
        compact = value.startswith(('[{"role":', '[{"from":', '[{"content":')) and value.endswith("}]")
        return compact or bool(_MESSAGES_AS_TEXT.fullmatch(value))
    if isinstance(value, dict) and not is_single_message(value):
        return False
    first = value[0] if isinstance(value, list) and value else value
    return is_message(first) or (isinstance(first, dict) and first.keys() >= {"role", "tool_calls"})


def _history(value: Any, changes: set[str]) -> list[Message]:
    """Read earlier turns, given as messages or as [[prompt, answer], ...]."""
    turns = as_structure(value, "the history")
    if not turns or _holds_messages(turns):
        return read_messages(turns or [], changes)
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise RowError("the history is malformed. Write it as [[prompt, answer], ...]")
    roles = ("user", "assistant")
    messages = [
        {"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)
    ]
    return read_messages(messages, changes)
