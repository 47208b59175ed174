"""A message's content: a string, or the typed parts that OpenAI, Anthropic, Bedrock and Gemini write."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from looptrain.data.formats.images import MARK, mark_of_part
from looptrain.data.formats.records import Message
from looptrain.data.formats.tools import read_calls
from looptrain.data.read.cells import as_text, excerpt, first_present
from looptrain.data.read.row import RowError

HIDDEN_REASONING = "reasoning that the provider keeps encrypted was left out"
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


@dataclass
class Content:
    """What one message's parts hold."""

    texts: list[str] = field(default_factory=list)
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tool results, as `tool` messages


def media_error(kind: str, remedy: str = "Remove the row") -> RowError:
    return RowError(f"it holds media ({excerpt(kind)}), and only text and images can be trained. {remedy}")


def read_content(value: Any, role: str, changes: set[str]) -> Content:
    """Split a message's content into its texts, reasoning, tool calls and tool results."""
    if isinstance(value, str):
        return Content([value])
    if isinstance(value, dict) and value.keys() & {"content_type", "role"} and "parts" in value:
        value = value["parts"]
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and not (parts and all(map(_is_part_of_a_result, parts))):
        return Content([as_text(value)])  # a tool's result is data, and JSON is its usual form
    if not isinstance(value, list) and not (isinstance(value, dict) and _is_typed(value)):
        if isinstance(value, dict) and value:
            changes.add(ANSWER_AS_JSON if role == "assistant" else OBJECT_AS_JSON)
        return Content([as_text(value)])
    content = Content()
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
    text = "\n\n".join(read_content(value, "system", changes).texts)
    if MARK.search(text):
        raise RowError("its system prompt has an image. Move that to the user's message")
    return text


def reasoning_text(value: Any) -> str:
    """The text in a provider's reasoning block, at whatever depth it keeps it."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(reasoning_text, value)))
    if isinstance(value, dict):
        keys = ("text", "value", "content", "thinking", "reasoning", "reasoningText", "summary")
        return next(filter(None, (reasoning_text(value.get(key)) for key in keys)), "")
    return as_text(value)


def _add_part(content: Content, part: dict[str, Any], changes: set[str]) -> None:
    name = _name_of_kind(part)
    kind, body = _simplified(name), first_present(part, ("text", "value", "content", name))
    if kind in _REASONINGS or (kind == "text" and part.get("thought") is True):
        content.reasoning += (text := reasoning_text(body))
        if not text:
            changes.add(HIDDEN_REASONING)
    elif kind == "guardcontent":
        content.texts.append(reasoning_text(body))
    elif kind in _TEXTS:
        content.texts.append(as_text(body))
    elif kind in _CALLS:
        content.calls += read_calls(part.get(name) or body or part)
    elif kind in _RESULTS:
        content.results.append(tool_result(part[name] if isinstance(part.get(name), dict) else part))
    elif "image" in kind or _mime_type(body).startswith("image/"):
        content.texts.append(mark_of_part(part))
    elif _MEDIA.search(kind):
        raise media_error(name)
    elif kind not in _WITHOUT_TEXT:
        raise RowError(f"it has a part of type {excerpt(name)}. Write it as text, reasoning or tool_call")


def _mime_type(body: Any) -> str:
    return as_text(first_present(body, ("mime_type", "mimeType"))) if isinstance(body, dict) else ""


def tool_result(block: dict[str, Any]) -> Message:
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


def is_structured_answer(value: Any) -> bool:
    """Whether content is data such as {"text": "Paris", "label": "LOC"}, and not a text part."""
    parts = value if isinstance(value, list) else [value]
    return any(
        isinstance(part, dict)
        and part.get("text") is not None
        and not part.get("type")
        and any(item is not None for key, item in part.items() if key != "text")
        for part in parts
    )
