"""Messages and tools in their many spellings, brought to the one that chat templates take."""

import re
from typing import Any
from unicodedata import normalize

from looptrain.data.records import (
    MAX_MESSAGES,
    Message,
    RowError,
    as_structure,
    as_switch,
    as_text,
    excerpt,
    is_blank,
    is_missing,
)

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
    "call": ("function_call", "tool_call"),  # ShareGPT gives a call a turn of its own
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SWITCH_KEYS = ("weight", "loss", "loss_weight", "train", "training")
_MEDIA = re.compile("image|audio|video|file|document|inline_?data", re.IGNORECASE)
_MEDIA_KEYS = frozenset(("image", "images", "image_url", "audio", "audios", "video", "videos"))
_THINKING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict) or "parent_id" in value or "message_id" in value:
        return False
    keys = {str(key).lower() for key in value}
    return not keys.isdisjoint(_ROLE_KEYS[:3]) and not keys.isdisjoint(_CONTENT_KEYS)


def is_lone_message(value: dict[str, Any]) -> bool:
    """Outside a list it takes more, since an answer such as {"from": "USD", "value": 10} looks much alike."""
    item = {str(key).strip().lower(): part for key, part in value.items() if not is_missing(part)}
    return bool(_role(as_text(_first(item, _ROLE_KEYS if len(item) == 2 else _ROLE_KEYS[:2]))))


def _role(spelling: str) -> str | None:
    return _ROLE_OF.get(spelling) or _ROLE_OF.get(
        normalize("NFKC", spelling).strip(" .:").lower().replace("-", "_")
    )


def refuse_media(kind: str) -> RowError:
    return RowError(f"it holds media ({excerpt(kind)}), and only text can be trained. Remove the row")


def split_thinking(content: str) -> tuple[str, str]:
    """The reasoning that stands inline at the start of an answer, and the rest."""
    match = _THINKING.match(content)
    return (match[1].strip("\n"), content[match.end() :]) if match else ("", content)


def read_messages(value: Any, changes: set[str]) -> list[Message]:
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


def link_calls(messages: list[Message]) -> None:
    """Give each call an id, and each reply its call's id and name: some templates need them."""
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = list(calls)
            for call in calls:
                count += 1
                call.setdefault("id", f"call{count:05}")
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _first(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in item:
            return item[key]
    return None


def _message(item: Any, changes: set[str]) -> tuple[Message, bool]:
    is_plain = isinstance(item, dict) and len(item) == 2 and isinstance(item.get("content"), str)
    if is_plain and item.get("role") in ("system", "user", "assistant"):
        return dict(item), False  # nearly every message, so it is worth a short cut
    if isinstance(item, str) and item.startswith("{"):
        item = as_structure(item, "it")
    if not isinstance(item, dict):
        raise RowError(f'{excerpt(item)} is no message. Write it as {{"role": ..., "content": ...}}')
    item = {key.strip().lower(): value for key, value in item.items() if not is_missing(value)}
    spelling = as_text(_first(item, _ROLE_KEYS))
    if (role := _role(spelling)) is None:
        raise RowError(f"its role is {excerpt(spelling)}. Write system, user, assistant or tool")
    content = _first(item, _CONTENT_KEYS)
    if role == "call":
        return {"role": "assistant", "content": "", **_call_turn(content), **_switch(item, changes)}, True
    for key in _MEDIA_KEYS & item.keys():
        if not is_blank(item[key]):
            raise refuse_media(key)
    if role == "assistant" and "parts" not in item and _is_structured(content):
        changes.add("an answer that is a list or an object was written as JSON")
        content = as_text(content)
    texts, reasoning, calls = _parts(content, role, changes)
    message: Message = {"role": role, "content": "".join(texts)}
    message.update((key, as_text(item[key])) for key in ("name", "tool_call_id") if item.get(key))
    if role == "assistant":
        calls += _calls(_first(item, ("tool_calls", "function_call")))
        reasoning = as_text(_first(item, _REASONING_KEYS)) + reasoning
        message |= _switch(item, changes)
        message.update(
            (key, value) for key, value in (("reasoning", reasoning), ("tool_calls", calls)) if value
        )
    elif reasoning or calls or item.get("tool_calls"):
        raise RowError(f"a {role} message has reasoning or tool calls. Move them to the assistant's")
    if content is None and not (calls or reasoning):
        raise RowError('it has no text. Give it a "content"')
    return message, False


def _parts(content: Any, role: str, changes: set[str]) -> tuple[list[str], str, list[dict[str, Any]]]:
    """The text, reasoning and calls of a message's content."""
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
        body = _first(part, ("text", "value", "content", kind))
        if kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(as_text(body))
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(body)
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += _calls(body or part)
        elif _MEDIA.search(kind):
            raise refuse_media(kind)
        else:
            raise RowError(f"it has a part of type {excerpt(kind)}. Write it as text, reasoning or tool_call")
    if len(texts) > 1:
        changes.add("text parts were joined")
    return texts, reasoning, calls


def _is_structured(content: Any) -> bool:
    """As {"text": "Paris", "label": "LOC"} is, which would lose its label as a text part."""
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
    reasoning, rest = split_thinking(content) if isinstance(content, str) else ("", content)
    if not (calls := _calls(rest)):
        raise RowError("the call is empty. Give it a name and arguments")
    return {"tool_calls": calls} | ({"reasoning": reasoning} if reasoning else {})


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    items = as_structure(value, "a tool call")
    for item in items if isinstance(items, list) else [items]:
        call = as_structure(item, "a tool call")
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"the tool call {excerpt(call)} has no name. Give it a name and arguments")
        arguments = (
            as_structure(_first(function, ("arguments", "parameters", "input")), "a call's arguments") or {}
        )
        if not isinstance(arguments, dict):
            raise RowError(f"a call's arguments are {excerpt(arguments)}. Write them as a JSON object")
        identity = {"id": as_text(call["id"])} if call.get("id") else {}
        calls.append(
            {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _switch(item: dict[str, Any], changes: set[str]) -> Message:
    if not is_blank(_first(item, ("train_detail", "training_detail"))):
        raise RowError("train_detail masks part of a turn, which is not supported. Use the segments format")
    value = _first(item, _SWITCH_KEYS)
    switch = True if value is None else as_switch(value)
    if switch is None and not (isinstance(value, int | float) and value >= 0):
        raise RowError(f"its weight or switch is {excerpt(value)}. Write 0 or 1")
    if switch is None and value:
        changes.add("a turn's weight other than 0 or 1 was taken as 1")
    return {"train": bool(value) if switch is None else switch}
