"""A list of messages, converted to the form that chat templates take.

Functions add a phrase to `changes` for each way in which they alter the row. The data report counts those.
"""

import math
import re
from typing import Any
from unicodedata import normalize

from looptrain.data.formats.content import (
    ANSWER_AS_JSON,
    HIDDEN_REASONING,
    is_structured_answer,
    media_error,
    read_content,
    reasoning_text,
    tool_result,
)
from looptrain.data.formats.images import mark, references_in
from looptrain.data.formats.records import Message, weight_of
from looptrain.data.formats.tools import read_calls
from looptrain.data.read.cells import (
    as_bool,
    as_structure,
    as_text,
    as_weight,
    excerpt,
    first_present,
    is_blank,
    is_missing,
)
from looptrain.data.read.known_columns import (
    ANSWERING_KEYS,
    ASKING_KEYS,
    CONTENT_KEYS,
    ROLE_KEYS,
    is_exchange,
    is_message,
)
from looptrain.data.read.row import MAX_MESSAGES, RowError

_RESULT_ROLES = ("tool_response", "function_response", "tool_result")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer", "client"),
    "assistant": ("assistant", "gpt", "bot", "model", "ai", "chatgpt", "chatbot", "agent", "bard", "bing"),
    "tool": ("tool", "function", "observation", "ipython", *_RESULT_ROLES),
    "call": ("function_call", "tool_call"),  # in ShareGPT, a tool call is a message with its own role
}
_ROLE_OF = {role_name: role for role, role_names in _ROLES.items() for role_name in role_names}
_ROLE_KEYS = (*ROLE_KEYS, "author")  # `author` is too common a column to identify a message by
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LOSS_KEYS = ("weight", "loss", "loss_weight", "train", "training")
_IMAGE_KEYS = ("image", "images", "image_url")
_MEDIA_KEYS = frozenset(("audio", "audios", "video", "videos"))
_RESPONSES_ITEMS = ("function_call", "function_call_output", "reasoning")  # OpenAI's items that have no role
_THINKING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
# A list of messages written into a cell. Python's single quotes match too, as pandas writes them.
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*(?=["'](role|from|content)["'])"""
    r"""(?=.*["'](role|from)["']:\s*["'](system|user|human|assistant|gpt)["']).*\}\s*\]\s*""",
    re.DOTALL,
)


# An item of a chat is a message, a tool call of the previous answer, or the reasoning of the next answer.
_OWN_MESSAGE, _JOINS_PREVIOUS, _OPENS_NEXT = range(3)


def holds_messages(value: Any) -> bool:
    """Whether a value is a message or a list of them, parsed or still as JSON text in a table's cell."""
    if isinstance(value, str):
        compact = value.startswith(('[{"role":', '[{"from":', '[{"content":')) and value.endswith("}]")
        return compact or bool(_MESSAGES_AS_TEXT.fullmatch(value))
    if isinstance(value, dict) and not _is_single_message(value):
        return False
    first = value[0] if isinstance(value, list) and value else value
    return is_message(first) or (
        isinstance(first, dict) and (first.keys() >= {"role", "tool_calls"} or _is_responses_item(first))
    )


def _is_single_message(value: dict[str, Any]) -> bool:
    """Whether an object outside a list is a message.

    Its role must be a known one, since an answer such as {"from": "USD", "value": 10} has the same keys.
    """
    item = {str(key).strip().lower(): part for key, part in value.items() if not is_missing(part)}
    return bool(_role_named(as_text(first_present(item, _ROLE_KEYS if len(item) == 2 else _ROLE_KEYS[:2]))))


def _is_responses_item(item: dict[str, Any]) -> bool:
    own_keys = ("call_id", "arguments", "summary", "encrypted_content")
    return item.get("type") in _RESPONSES_ITEMS and not item.get("role") and bool(item.keys() & own_keys)


def _role_named(name: str) -> str | None:
    return _ROLE_OF.get(name) or _ROLE_OF.get(normalize("NFKC", name).strip(" .:").lower().replace("-", "_"))


def split_thinking(content: str) -> tuple[str, str]:
    """Split an answer into the reasoning in its opening <think> block, and the rest."""
    match = _THINKING.match(content)
    return (match[1].strip("\n"), content[match.end() :]) if match else ("", content)


def read_messages(value: Any, changes: set[str]) -> list[Message]:
    """Convert a list of messages, or its JSON text."""
    items = as_structure(value, "the list of messages")
    items = [items] if isinstance(items, dict) else items
    if not isinstance(items, list):
        raise RowError(f"{excerpt(items)} is not a list of messages. Convert it with data.transform")
    messages: list[Message] = []
    opening: Message | None = None  # a reasoning item, to be merged into the next answer
    for number, item in enumerate(items, 1):
        try:
            converted, belongs = _converted(item, changes)
        except RowError as error:
            raise RowError(f"message {number}: {error}") from None
        if opening and converted and converted[0]["role"] == "assistant":
            thoughts = filter(None, (opening["reasoning"], converted[0].get("reasoning")))
            messages.pop()
            converted[0]["reasoning"] = "\n\n".join(thoughts)
            messages += converted
        elif belongs == _JOINS_PREVIOUS and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(converted[0]["tool_calls"])
            if weight_of(converted[0]) not in (1, weight_of(messages[-1])):
                messages[-1]["weight"] = math.nan  # one turn cannot have two weights
        else:
            messages += converted
        opening = (messages[-1] if belongs == _OPENS_NEXT else None) if converted else opening
        if len(messages) > MAX_MESSAGES or len(items) > MAX_MESSAGES:
            count = max(len(items), len(items) * len(messages) // number)
            raise RowError(f"it has {count:,} messages, and the limit is {MAX_MESSAGES:,}. Split it")
    return messages


def _converted(item: Any, changes: set[str]) -> tuple[list[Message], int]:
    """The messages in one item of a chat, and whether they belong to the previous or the next answer."""
    is_plain = isinstance(item, dict) and len(item) == 2 and isinstance(item.get("content"), str)
    if is_plain and item.get("role") in ("system", "user", "assistant"):
        return [dict(item)], _OWN_MESSAGE  # a shortcut for the usual case
    if isinstance(item, str) and item.startswith("{"):
        item = as_structure(item, "it")
    if isinstance(item, list) and len(item) == 2 and all(isinstance(side, str) for side in item):
        if _role_named(item[0]):  # ["user", "Hello"] is one message
            return _messages({"role": item[0], "content": item[1]}, changes), _OWN_MESSAGE
        item = {"user": item[0], "assistant": item[1]}
    if not isinstance(item, dict):
        raise RowError(f'{excerpt(item)} is not a message. Write it as {{"role": ..., "content": ...}}')
    keys = {key.strip().lower(): value for key, value in item.items()}
    item = {key: value for key, value in keys.items() if not is_missing(value)}
    if not item.keys().isdisjoint(_ROLE_KEYS):
        if _role_named(as_text(first_present(item, _ROLE_KEYS))) == "call":
            call = _sharegpt_call(first_present(item, CONTENT_KEYS))
            return [{"role": "assistant", "content": "", **call, **_loss_keys(item)}], _JOINS_PREVIOUS
        return _messages(item, changes), _OWN_MESSAGE
    if _is_responses_item(item):
        return _responses_item(item, changes)
    if "parts" in item:  # Gemini lets the user's role be left out
        return _messages(item | {"role": "user"}, changes), _OWN_MESSAGE
    if is_exchange(keys):
        return _exchange(keys, changes), _OWN_MESSAGE
    inner = item["data"] if isinstance(item.get("data"), dict) else item  # as LangChain saves a message
    return _messages(inner | {"role": item.get("type")}, changes), _OWN_MESSAGE


def _messages(item: dict[str, Any], changes: set[str]) -> list[Message]:
    """Convert one message. Each tool result inside it becomes a message of its own, before the rest."""
    role_name = as_text(first_present(item, _ROLE_KEYS))
    if (role := _role_named(role_name)) in (None, "call"):
        raise RowError(f"its role is {excerpt(role_name)}. Write system, user, assistant or tool")
    for key in _MEDIA_KEYS & item.keys():
        if not is_blank(item[key]):
            raise media_error(key)
    written = first_present(item, CONTENT_KEYS)
    if role == "assistant" and "parts" not in item and is_structured_answer(written):
        changes.add(ANSWER_AS_JSON)
        written = as_text(written)
    content = read_content(written, role or "", changes)
    if content.results and not (any(content.texts) or content.calls or content.reasoning):
        return content.results
    message: Message = {"role": role, "content": _leading_images(item) + "".join(content.texts)}
    message.update((key, as_text(item[key])) for key in ("name", "tool_call_id") if item.get(key))
    reasoning, calls = content.reasoning, content.calls
    if role == "assistant":
        if content.results and calls:
            raise RowError("an answer holds both a call and its result. Give the result a message of its own")
        calls += read_calls(first_present(item, ("tool_calls", "function_call")))
        reasoning = as_text(first_present(item, _REASONING_KEYS)) + reasoning
        message |= _loss_keys(item)
        message |= {key: value for key, value in (("reasoning", reasoning), ("tool_calls", calls)) if value}
    elif reasoning or calls or item.get("tool_calls"):
        raise RowError(f"a {role} message has reasoning or tool calls. Move them to the assistant's")
    if written is None and not (calls or reasoning):
        raise RowError('it has no text. Give it a "content"')
    return [*content.results, message]


def _leading_images(item: dict[str, Any]) -> str:
    """The marks of the images that a message has beside its text, as Ollama writes them."""
    return "".join(mark(each) for key in _IMAGE_KEYS if key in item for each in references_in(item[key]))


def _responses_item(item: dict[str, Any], changes: set[str]) -> tuple[list[Message], int]:
    """Convert an item of OpenAI's Responses API, in which calls and reasoning are separate items."""
    if item["type"] == "function_call":
        return [{"role": "assistant", "content": "", "tool_calls": read_calls(item)}], _JOINS_PREVIOUS
    if item["type"] == "function_call_output":
        return [tool_result(item)], _OWN_MESSAGE
    if reasoning := reasoning_text(item):
        return [{"role": "assistant", "content": "", "reasoning": reasoning}], _OPENS_NEXT
    changes.add(HIDDEN_REASONING)
    return [], _OWN_MESSAGE


def _exchange(item: dict[str, Any], changes: set[str]) -> list[Message]:
    """Convert a prompt and its answer, such as {"human": ..., "assistant": ...}."""
    asking = [key for key in item if key in ASKING_KEYS and not is_blank(item[key])]
    answering = [key for key in item if key in ANSWERING_KEYS and not is_blank(item[key])]
    answering = [key for key in answering if key != "model"] or answering  # it may be the model's name
    context = [key for key in ("input", "context") if not is_blank(item.get(key)) and asking != [key]]
    asking = [key for key in asking if key not in context]
    if len(asking) > 1 or len(answering) > 1:
        keys = asking if len(asking) > 1 else answering
        raise RowError(f"{' and '.join(keys)} may hold the same turn. Keep one, with data.transform")
    sides = [] if is_blank(item.get("system")) else [("system", "system")]
    sides += [("user", key) for key in (*asking, *context)]
    messages = [m for role, key in sides for m in _messages({"role": role, "content": item[key]}, changes)]
    if asking and context:
        texts = [messages.pop()["content"] for _ in (*asking, *context)]
        messages.append({"role": "user", "content": "\n\n".join(reversed(texts))})
    if images := _leading_images(item):
        question = messages.pop()["content"] if asking or context else ""
        messages.append({"role": "user", "content": images + question})
    extras = {key: item[key] for key in (*_REASONING_KEYS, *_LOSS_KEYS, *_MEDIA_KEYS) if key in item}
    for key in answering:
        messages += _messages(extras | {"role": "assistant", "content": item[key]}, changes)
    return messages


def _sharegpt_call(content: Any) -> Message:
    """Read the content of ShareGPT's `function_call` message."""
    reasoning, rest = split_thinking(content) if isinstance(content, str) else ("", content)
    if not (calls := read_calls(rest)):
        raise RowError("the call is empty. Give it a name and arguments")
    return {"tool_calls": calls} | ({"reasoning": reasoning} if reasoning else {})


def _loss_keys(item: dict[str, Any]) -> Message:
    """Read whether an answer is trained, and its weight in the loss if that is not 1.

    An invalid weight becomes NaN. The converter refuses that, except for format 1, which ignored weights.
    """
    if not is_blank(first_present(item, ("train_detail", "training_detail"))):
        raise RowError("train_detail masks part of a turn, which is not supported. Use the segments format")
    value = first_present(item, _LOSS_KEYS)
    flag = True if value is None else as_bool(value)
    if flag is None and not (isinstance(value, int | float) and value >= 0):
        raise RowError(
            f"its weight or train flag is {excerpt(value)}. Write a number from 0 up, without quotes"
        )
    if flag is False or value == 0:
        return {"train": False}
    weight = 1.0
    for key in _LOSS_KEYS:
        if as_bool(given := item.get(key)) is False:
            weight = 0.0
        elif given is not None and not as_bool(given):
            weight *= (as_weight(given) if key.endswith("weight") else None) or math.nan
    return {"train": True} if weight == 1 else {"train": True, "weight": weight}
