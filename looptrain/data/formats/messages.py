"""Converting messages and tools, however a data set writes them, to the form that chat templates take.

A `changes` argument collects a phrase for each alteration to the row that is being read.
"""

import re
from itertools import count
from typing import Any
from unicodedata import normalize

from looptrain.data.formats.records import Message
from looptrain.data.read.cells import as_bool, as_structure, as_text, excerpt, is_blank, is_missing
from looptrain.data.read.known_columns import CONTENT_KEYS, ROLE_KEYS
from looptrain.data.read.row import RowError

MAX_MESSAGES = 2_000
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer", "client"),
    "assistant": ("assistant", "gpt", "bot", "model", "ai", "chatgpt", "chatbot", "agent", "bard", "bing"),
    "tool": (
        "tool",
        "function",
        "observation",
        "ipython",
        "tool_response",
        "function_response",
        "tool_result",
    ),
    "call": ("function_call", "tool_call"),  # in ShareGPT, a tool call is a message with its own role
}
_ROLE_OF = {role_name: role for role, role_names in _ROLES.items() for role_name in role_names}
_ROLE_KEYS = (*ROLE_KEYS, "author")  # `author` is too common a column to identify a message by
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TRAIN_FLAG_KEYS = ("weight", "loss", "loss_weight", "train", "training")
_MEDIA = re.compile("image|audio|video|file|document|inline_?data", re.IGNORECASE)
_MEDIA_KEYS = frozenset(("image", "images", "image_url", "audio", "audios", "video", "videos"))
_THINKING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def is_single_message(value: dict[str, Any]) -> bool:
    """Whether an object outside a list is a message.

    Its role must be a known one, since an answer such as {"from": "USD", "value": 10} has the same keys.
    """
    item = {str(key).strip().lower(): part for key, part in value.items() if not is_missing(part)}
    return bool(_role(as_text(_first_present(item, _ROLE_KEYS if len(item) == 2 else _ROLE_KEYS[:2]))))


def _role(role_name: str) -> str | None:
    return _ROLE_OF.get(role_name) or _ROLE_OF.get(
        normalize("NFKC", role_name).strip(" .:").lower().replace("-", "_")
    )


def media_error(kind: str) -> RowError:
    return RowError(f"it holds media ({excerpt(kind)}), and only text can be trained. Remove the row")


def split_thinking(content: str) -> tuple[str, str]:
    """Split an answer into the reasoning in its opening <think> block, and the rest."""
    match = _THINKING.match(content)
    return (match[1].strip("\n"), content[match.end() :]) if match else ("", content)


def read_messages(value: Any, changes: set[str]) -> list[Message]:
    """Convert a list of messages, or its JSON text. A tool call joins the answer before it."""
    items = as_structure(value, "the list of messages")
    items = [items] if isinstance(items, dict) else items
    if not isinstance(items, list):
        raise RowError(f"{excerpt(items)} stands where a list of messages should. Correct it")
    if len(items) > MAX_MESSAGES:
        raise RowError(f"it has {len(items):,} messages, and the limit is {MAX_MESSAGES:,}. Split it")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        try:
            message, is_call = _message(item, changes)
        except RowError as error:
            raise RowError(f"message {number}: {error}") from None
        if is_call and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Convert a list of tools, or its JSON text, to OpenAI's form."""
    tools = []
    items = as_structure(value, "the list of tools") or []
    for item in items if isinstance(items, list) else [items]:
        tool = as_structure(item, "a tool")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"the tool {excerpt(tool)} has no name. Give it a name and parameters")
        function = {key: part for key, part in function.items() if key != "type"}
        if isinstance(function.get("parameters"), str):
            function["parameters"] = as_structure(function["parameters"], "a tool's parameters") or {}
        tools.append({"type": "function", "function": function})
    return tools


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give each tool call an id, and each tool reply its call's id and name. Some templates need them."""
    linked = []
    unanswered: list[dict[str, Any]] = []
    numbers = count(1)
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [_with_defaults(call, id=f"call{next(numbers):05}") for call in calls]
            message, unanswered = message | {"tool_calls": calls}, list(calls)
        elif message["role"] == "tool" and unanswered:
            call = next((c for c in unanswered if c["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = _with_defaults(message, tool_call_id=call["id"], name=call["function"]["name"])
        linked.append(message)
    return linked


def _with_defaults(item: dict[str, Any], **defaults: str) -> dict[str, Any]:
    """Add missing keys at the end. Key order matters, since some templates print the object as JSON."""
    return item | {key: value for key, value in defaults.items() if key not in item}


def _first_present(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in item:
            return item[key]
    return None


def _message(item: Any, changes: set[str]) -> tuple[Message, bool]:
    """Convert one message. Also return whether it is a ShareGPT message that holds only tool calls."""
    is_plain = isinstance(item, dict) and len(item) == 2 and isinstance(item.get("content"), str)
    if is_plain and item.get("role") in ("system", "user", "assistant"):
        return dict(item), False  # the fast path, which nearly every message takes
    if isinstance(item, str) and item.startswith("{"):
        item = as_structure(item, "it")
    if not isinstance(item, dict):
        raise RowError(f'{excerpt(item)} is no message. Write it as {{"role": ..., "content": ...}}')
    item = {key.strip().lower(): value for key, value in item.items() if not is_missing(value)}
    role_name = as_text(_first_present(item, _ROLE_KEYS))
    if (role := _role(role_name)) is None:
        raise RowError(f"its role is {excerpt(role_name)}. Write system, user, assistant or tool")
    content = _first_present(item, CONTENT_KEYS)
    if role == "call":
        return {"role": "assistant", "content": "", **_call_turn(content), **_train_flag(item, changes)}, True
    for key in _MEDIA_KEYS & item.keys():
        if not is_blank(item[key]):
            raise media_error(key)
    if role == "assistant" and "parts" not in item and _is_structured_answer(content):
        changes.add("an answer that is a list or an object was written as JSON")
        content = as_text(content)
    texts, reasoning, calls = _content_parts(content, role, changes)
    message: Message = {"role": role, "content": "".join(texts)}
    message.update((key, as_text(item[key])) for key in ("name", "tool_call_id") if item.get(key))
    if role == "assistant":
        calls += _tool_calls(_first_present(item, ("tool_calls", "function_call")))
        reasoning = as_text(_first_present(item, _REASONING_KEYS)) + reasoning
        message |= _train_flag(item, changes)
        message.update(
            (key, value) for key, value in (("reasoning", reasoning), ("tool_calls", calls)) if value
        )
    elif reasoning or calls or item.get("tool_calls"):
        raise RowError(f"a {role} message has reasoning or tool calls. Move them to the assistant's")
    if content is None and not (calls or reasoning):
        raise RowError('it has no text. Give it a "content"')
    return message, False


def _content_parts(content: Any, role: str, changes: set[str]) -> tuple[list[str], str, list[dict[str, Any]]]:
    """Split a message's content, a string or a list of typed parts, into texts, reasoning and tool calls."""
    if isinstance(content, str):
        return [content], "", []
    parts = content if isinstance(content, list) else [content]
    typed = all(isinstance(p, str) or (isinstance(p, dict) and ("type" in p or "text" in p)) for p in parts)
    is_result = role == "tool" and not (parts and all(map(_is_content_part, parts)))
    if is_result or not (typed or isinstance(content, list)):
        return [as_text(content)], "", []  # a number, or an object such as a tool's result
    texts, reasoning, calls = [], "", []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = as_text(part.get("type") or ("text" if "text" in part else next(iter(part), "")))
        body = _first_present(part, ("text", "value", "content", kind))
        if kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(as_text(body))
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(body)
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += _tool_calls(body or part)
        elif _MEDIA.search(kind):
            raise media_error(kind)
        else:
            raise RowError(f"it has a part of type {excerpt(kind)}. Write it as text, reasoning or tool_call")
    if len(texts) > 1:
        changes.add("text parts were joined")
    return texts, reasoning, calls


def _is_structured_answer(content: Any) -> bool:
    """Whether content is data such as {"text": "Paris", "label": "LOC"}, and not a text part."""
    parts = content if isinstance(content, list) else [content]
    return any(
        isinstance(part, dict)
        and "text" in part
        and not part.get("type")
        and any(value is not None for key, value in part.items() if key != "text")
        for part in parts
    )


def _is_content_part(part: Any) -> bool:
    return isinstance(part, dict) and bool(
        re.fullmatch("text|image.*|.*audio|video", as_text(part.get("type")))
    )


def _call_turn(content: Any) -> Message:
    """Read the content of ShareGPT's `function_call` message."""
    reasoning, rest = split_thinking(content) if isinstance(content, str) else ("", content)
    if not (calls := _tool_calls(rest)):
        raise RowError("the call is empty. Give it a name and arguments")
    return {"tool_calls": calls} | ({"reasoning": reasoning} if reasoning else {})


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    items = as_structure(value, "a tool call")
    for item in items if isinstance(items, list) else [items]:
        call = as_structure(item, "a tool call")
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"the tool call {excerpt(call)} has no name. Give it a name and arguments")
        arguments = (
            as_structure(_first_present(function, ("arguments", "parameters", "input")), "a call's arguments")
            or {}
        )
        if not isinstance(arguments, dict):
            raise RowError(f"a call's arguments are {excerpt(arguments)}. Write them as a JSON object")
        identity = {"id": as_text(call["id"])} if call.get("id") else {}
        calls.append(
            {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _train_flag(item: dict[str, Any], changes: set[str]) -> Message:
    """Read whether an answer is trained, from `weight`, `loss` or a similar key."""
    if not is_blank(_first_present(item, ("train_detail", "training_detail"))):
        raise RowError("train_detail masks part of a turn, which is not supported. Use the segments format")
    value = _first_present(item, _TRAIN_FLAG_KEYS)
    flag = True if value is None else as_bool(value)
    if flag is None and not (isinstance(value, int | float) and value >= 0):
        raise RowError(f"its weight or train flag is {excerpt(value)}. Write 0 or 1")
    if flag is None and value:
        changes.add("a turn's weight other than 0 or 1 was taken as 1")
    return {"train": bool(value) if flag is None else flag}
