"""A list of messages, converted to the form that chat templates take.

A message's content is a string, or the typed parts that OpenAI, Anthropic, Bedrock and Gemini write.
Functions add a phrase to `changes` for each way in which they alter the row. The data report counts those.
"""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from unicodedata import normalize

from looptrain.data.formats.images import MARK, mark, mark_of_part, references_in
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

_HIDDEN_REASONING = "reasoning that the provider keeps encrypted was left out"
OBJECT_AS_JSON = "a prompt that holds an object was written as JSON"
ANSWER_AS_JSON = "an answer that is a list or an object was written as JSON"

# The kinds of part, in lower case and without underscores, so that `tool_use` equals `toolUse`.
_TEXTS = ("text", "inputtext", "outputtext", "refusal", "summarytext", "reasoningtext", "guardcontent")
_REASONINGS = ("reasoning", "thinking", "reasoningcontent", "redactedthinking")
_CALLS = ("toolcall", "tooluse", "functioncall")
_RESULTS = ("toolresult", "functionresponse")
_WITHOUT_TEXT = ("cachepoint", "thoughtsignature")  # these only instruct the provider's API
_RESULT_TYPES = re.compile("(input_|output_)?(text|image.*|audio|video|file)|document")
_MEDIA = re.compile("image|audio|video|file|document|inline_?data", re.IGNORECASE)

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
    if role == "assistant" and "parts" not in item and _is_structured_answer(written):
        changes.add(ANSWER_AS_JSON)
        written = as_text(written)
    content = _read_content(written, role or "", changes)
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
        return [_tool_result(item)], _OWN_MESSAGE
    if reasoning := _reasoning_text(item):
        return [{"role": "assistant", "content": "", "reasoning": reasoning}], _OPENS_NEXT
    changes.add(_HIDDEN_REASONING)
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


@dataclass
class _Content:
    """What one message's parts hold."""

    texts: list[str] = field(default_factory=list)
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tool results, as `tool` messages


def media_error(kind: str, remedy: str = "Remove the row") -> RowError:
    return RowError(f"it holds media ({excerpt(kind)}), and only text and images can be trained. {remedy}")


def _read_content(value: Any, role: str, changes: set[str]) -> _Content:
    """Split a message's content into its texts, reasoning, tool calls and tool results."""
    if isinstance(value, str):
        return _Content([value])
    if isinstance(value, dict) and value.keys() & {"content_type", "role"} and "parts" in value:
        value = value["parts"]
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and not (parts and all(map(_is_part_of_a_result, parts))):
        return _Content([as_text(value)])  # a tool's result is data, and JSON is its usual form
    if not isinstance(value, list) and not (isinstance(value, dict) and _is_typed(value)):
        if isinstance(value, dict) and value:
            changes.add(ANSWER_AS_JSON if role == "assistant" else OBJECT_AS_JSON)
        return _Content([as_text(value)])
    content = _Content()
    for part in parts:
        _add_part(content, part if isinstance(part, dict) else {"text": part}, changes)
    if any(not any(map(MARK.fullmatch, neighbours)) for neighbours in pairwise(content.texts)):
        changes.add("text parts were joined")
    return content


def read_system(value: Any, changes: set[str]) -> str:
    """A system prompt that has a column of its own: text, text parts, or a whole message."""
    if isinstance(value, dict):
        value = next((value[key] for key in ("parts", "content") if value.get(key) is not None), value)
    # Each part is a paragraph here: providers use one for the instructions and another for a document.
    text = "\n\n".join(_read_content(value, "system", changes).texts)
    if MARK.search(text):
        raise RowError("its system prompt has an image. Move that to the user's message")
    return text


def _reasoning_text(value: Any) -> str:
    """The text in a provider's reasoning block, at whatever depth it keeps it."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_reasoning_text, value)))
    if isinstance(value, dict):
        keys = ("text", "value", "content", "thinking", "reasoning", "reasoningText", "summary")
        return next(filter(None, (_reasoning_text(value.get(key)) for key in keys)), "")
    return as_text(value)


def _add_part(content: _Content, part: dict[str, Any], changes: set[str]) -> None:
    name = _name_of_kind(part)
    kind, body = _simplified(name), first_present(part, ("text", "value", "content", name))
    if kind in _REASONINGS or (kind == "text" and part.get("thought") is True):
        content.reasoning += (text := _reasoning_text(body))
        if not text:
            changes.add(_HIDDEN_REASONING)
    elif kind == "guardcontent":
        content.texts.append(_reasoning_text(body))
    elif kind in _TEXTS:
        content.texts.append(as_text(body))
    elif kind in _CALLS:
        content.calls += read_calls(part.get(name) or body or part)
    elif kind in _RESULTS:
        content.results.append(_tool_result(part[name] if isinstance(part.get(name), dict) else part))
    elif "image" in kind or _mime_type(body).startswith("image/"):
        content.texts.append(mark_of_part(part))
    elif _MEDIA.search(kind):
        raise media_error(name)
    elif kind not in _WITHOUT_TEXT:
        raise RowError(f"it has a part of type {excerpt(name)}. Write it as text, reasoning or tool_call")


def _mime_type(body: Any) -> str:
    return as_text(first_present(body, ("mime_type", "mimeType"))) if isinstance(body, dict) else ""


def _tool_result(block: dict[str, Any]) -> Message:
    """A provider's block with a tool's result, as a message."""
    result = first_present(block, ("content", "output", "response", "result"))
    blocks = result if isinstance(result, list) and result and all(map(_is_result_block, result)) else None
    text = "\n".join(map(_result_block_text, blocks)) if blocks else as_text(result)
    ids = map(block.get, ("tool_use_id", "toolUseId", "call_id", "tool_call_id", "id"))
    keys = {"name": block.get("name"), "tool_call_id": next(filter(None, ids), "")}
    return {"role": "tool", "content": text} | {key: as_text(value) for key, value in keys.items() if value}


def _is_result_block(part: Any) -> bool:
    """Whether an item of a result is a provider's block, and not the tool's own data."""
    if not isinstance(part, dict):
        return False
    keys = [key for key, value in part.items() if value is not None]
    if "type" in keys:
        return bool(_RESULT_TYPES.fullmatch(as_text(part["type"])))
    return keys in (["text"], ["json"], ["image"], ["video"], ["document"])


def _result_block_text(block: dict[str, Any]) -> str:
    name = _name_of_kind(block)
    if _MEDIA.search(name):
        raise RowError(f"a tool's result holds media ({excerpt(name)}), and must be text. Remove the row")
    return as_text(block["json"] if name == "json" else block.get("text"))


def _name_of_kind(part: dict[str, Any]) -> str:
    """A part's `type`. Bedrock and Gemini have none, and use the part's key, as in {"toolUse": {...}}."""
    if part.get("type"):
        return as_text(part["type"])
    filled = [key for key, value in part.items() if value is not None]
    kinds = [key for key in filled if _simplified(key) not in ("thought", *_WITHOUT_TEXT)]
    return "text" if "text" in filled or not filled and "text" in part else next(iter(kinds or filled), "")


def _simplified(kind: str) -> str:
    return kind.replace("_", "").lower()


def _is_typed(part: dict[str, Any]) -> bool:
    """Whether an object is a provider's part, and not JSON that is the message's text."""
    has_one_key = len(part) == 1 and "_" not in next(iter(part))  # as in {"toolUse": ...}
    is_block = has_one_key and _simplified(_name_of_kind(part)) in (*_CALLS, *_RESULTS)
    return "type" in part or "text" in part or is_block


def _is_part_of_a_result(part: Any) -> bool:
    """Whether an item in a message of the role `tool` is a typed part, and not the tool's own data."""
    if not isinstance(part, dict):
        return False
    is_typed = re.fullmatch("text|image.*|.*audio|video", as_text(part.get("type")))
    return bool(is_typed) or _simplified(_name_of_kind(part)) in _RESULTS


def _is_structured_answer(value: Any) -> bool:
    """Whether content is data such as {"text": "Paris", "label": "LOC"}, and not a text part."""
    parts = value if isinstance(value, list) else [value]
    return any(
        isinstance(part, dict)
        and part.get("text") is not None
        and not part.get("type")
        and any(item is not None for key, item in part.items() if key != "text")
        for part in parts
    )
