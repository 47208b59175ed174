"""What a chat template gets beside the messages' text: tools and their calls, documents and variables."""

import io
import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from looptrain.config.schema import TEMPLATE_INPUTS
from looptrain.data.formats.records import Message
from looptrain.data.read.cells import (
    as_structure,
    as_text,
    excerpt,
    first_present,
    is_blank,
    is_missing,
    parsed_if_json,
)
from looptrain.data.read.json_rows import JsonStream
from looptrain.data.read.row import RowError
from looptrain.errors import InputError

# Where Anthropic, Bedrock and Gemini keep what OpenAI calls `parameters`.
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_GEMINI_TYPES = ("OBJECT", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "NULL")
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)

Document = dict[str, Any]


def template_inputs(fields: dict[str, Any]) -> dict[str, Any]:
    """A row's tools, documents and variables, as the arguments of a ChatRecord."""
    if fields.keys().isdisjoint(("tools", "tool_config", "documents", "template_kwargs")):
        return {}
    variables = _read_template_kwargs(fields.get("template_kwargs"))
    tool_config = parsed_if_json(fields.get("tool_config"))  # Bedrock's has the tools; Gemini's has a mode
    listed = tool_config.get("tools") if isinstance(tool_config, dict) else None
    tools, documents = variables.pop("tools", listed), variables.pop("documents", None)
    return {
        "tools": read_tools(fields.get("tools")) or read_tools(tools),
        "documents": _read_documents(fields.get("documents")) or _read_documents(documents),
        "template_kwargs": variables,
    }


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Convert a list of tools, or its JSON text, to OpenAI's form."""
    tools = []
    for tool in _listed_tools(as_structure(value, "the list of tools") or []):
        function = first_present(tool, ("function", "toolSpec")) or tool if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"the tool {excerpt(tool)} has no name. Give it a name and parameters")
        function = {
            "parameters" if key in _SCHEMA_KEYS else key: part
            for key, part in function.items()
            if key not in ("type", "cache_control") and not (key in _SCHEMA_KEYS and part is None)
        }
        if isinstance(function.get("parameters"), str):
            function["parameters"] = as_structure(function["parameters"], "a tool's parameters") or {}
        schema = function.get("parameters")
        if "toolSpec" in tool and isinstance(schema, dict) and schema.keys() == {"json"}:  # as Bedrock has it
            function["parameters"] = as_structure(schema["json"], "a tool's parameters")
        tools.append({"type": "function", "function": function})
    return tools


def _listed_tools(items: Any) -> Iterator[Any]:
    """Each tool, also from inside Gemini's groups and Bedrock's `toolConfig`."""
    for item in items if isinstance(items, list) else [items]:
        tool = as_structure(item, "a tool")
        if not isinstance(tool, dict) or "name" in tool:
            yield tool
        elif group := first_present(tool, ("functionDeclarations", "function_declarations")):
            yield from _listed_tools(_with_json_schema_types(group))
        elif "tools" in tool:
            yield from _listed_tools(tool["tools"] or [])
        elif not tool.get("cachePoint"):
            yield tool


def _with_json_schema_types(value: Any) -> Any:
    """Gemini writes `STRING` where JSON Schema, and so a chat template, has `string`."""
    if isinstance(value, dict):
        return {
            key: item.lower() if key == "type" and item in _GEMINI_TYPES else _with_json_schema_types(item)
            for key, item in value.items()
        }
    return [_with_json_schema_types(item) for item in value] if isinstance(value, list) else value


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Convert one tool call, a list of them, or the JSON text of either."""
    calls = []
    items = as_structure(value, "a tool call")
    for item in items if isinstance(items, list) else [items]:
        call = as_structure(item, "a tool call")
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"the tool call {excerpt(call)} has no name. Give it a name and arguments")
        written = first_present(function, ("arguments", "parameters", "input", "args"))
        arguments = as_structure(written, "a call's arguments") or {}
        if not isinstance(arguments, dict):
            raise RowError(f"a call's arguments are {excerpt(arguments)}. Write them as a JSON object")
        # A Responses item has two ids, and its result refers to `call_id`.
        call_id = call.get("call_id") or call.get("toolUseId") or call.get("id")
        identity = {"id": as_text(call_id)} if call_id else {}
        function = {"name": function["name"], "arguments": arguments}
        calls.append({**identity, "type": "function", "function": function})
    return calls


def without_result_tags(messages: list[Message]) -> list[Message]:
    """Remove the <tool_response> tags that Hermes data sets have, since the chat template adds its own."""
    plain = []
    for message in messages:
        is_tagged = message["role"] == "tool" and message["content"].rstrip().endswith("</tool_response>")
        if is_tagged and not _TAGGED_RESULT.sub("", message["content"]).strip():
            results = _TAGGED_RESULT.findall(message["content"])
            plain += [message | {"content": result.strip()} for result in results]
        else:
            plain.append(message)
    return plain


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
            with_its_id = (call for call in unanswered if call["id"] == message.get("tool_call_id"))
            with_its_name = (call for call in unanswered if call["function"]["name"] == message.get("name"))
            call = next(with_its_id, None) or next(with_its_name, unanswered[0])
            unanswered.remove(call)
            message = _with_defaults(message, tool_call_id=call["id"], name=call["function"]["name"])
        linked.append(message)
    return linked


def _with_defaults(item: dict[str, Any], **defaults: str) -> dict[str, Any]:
    """Add missing keys at the end. Key order matters, since some templates print the object as JSON."""
    return item | {key: value for key, value in defaults.items() if key not in item}


def read_tool_file(path: Path) -> list[dict[str, Any]]:
    """The tools in a JSON file: a list, an object with a list under "tools", or tools one after another."""
    tools = []
    try:
        data = path.read_bytes()
        stream = JsonStream(path, io.StringIO(data.decode(json.detect_encoding(data))))
        while stream.peek():
            if isinstance(value := stream.read_value().value, RowError):
                raise value
            tools += read_tools(value)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except RowError as error:
        raise InputError(f"{path}: {error}.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a JSON file of tools.") from None
    if not tools:
        raise InputError(f"{path} holds no tool. Write a list of schemas, each with a name and parameters.")
    return tools


def _read_documents(value: Any) -> list[Document]:
    """Convert a list of documents, each a text or an object such as {"title": ..., "text": ...}."""
    items = parsed_if_json(value)
    items, documents = items if isinstance(items, list) else [items], []
    for item in items if any(map(_has_text, items)) else ():  # without text, they are counts or ids
        if is_blank(item):
            continue
        if isinstance(item, dict) and isinstance(item.get("data"), dict):  # as Cohere wraps them
            item = item["data"]
        fields = item if isinstance(item, dict) else {"text": as_text(item)}
        if isinstance(item, list) or not document_text(fields):
            raise RowError(
                f'the document {excerpt(item)} has no text. Write it as {{"title": ..., "text": ...}}, '
                'or leave the column out with documents = "" in data.columns'
            )
        documents.append({key: part for key, part in fields.items() if not is_missing(part)})
    return documents


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not value.strip().isdigit()


def document_text(document: Document) -> str:
    """A document as plain text, with a line for each part, for a chat template without documents."""
    return "\n".join(part for part in document.values() if isinstance(part, str) and part)


def _read_template_kwargs(value: Any) -> dict[str, Any]:
    """Convert a row's `chat_template_kwargs`. It may also hold tools and documents."""
    variables = as_structure(value, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise RowError(f"chat_template_kwargs is {excerpt(variables)}. Write it as an object")
    variables = {name: item for name, item in variables.items() if not is_missing(item)}
    if refused := variables.keys() & set(TEMPLATE_INPUTS) - {"tools", "documents", "add_generation_prompt"}:
        raise RowError(f"chat_template_kwargs cannot set {refused.pop()}. Remove it")
    variables.pop("add_generation_prompt", None)  # training renders each answer both with and without it
    return dict(json.loads(as_text(variables)))  # a Parquet date, for one, becomes its text
