"""Read the tool calls in an answer, in any of the notations that common chat templates give them."""

import ast
import json
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

Call = tuple[str, Any]  # a tool's name and its arguments

# Where the name stands outside the arguments: Qwen3-Coder, XML invocations, Mistral, DeepSeek, gpt-oss,
# Gemma and GLM.
_NAME = re.compile(
    r'(?:<function=|(?:invoke|function) name="|\[TOOL_CALLS\]'
    r"|<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?|to=functions\.|<\|tool_call>call:|<tool_call>)([\w.-]+)"
)
_TAGGED_ARGUMENT = re.compile(
    r'(?:parameter=|param(?:eter)? name="|<arg_key>)([^"<>]+)(?:>|"[^>]*>|</arg_key>\s*<arg_value>)'
    r"(?:<!\[CDATA\[)?(.*?)(?:\]\]>)?</(?:[^<>]*parameter|param|arg_value)>",
    re.DOTALL,
)
_PYTHON_CALLS = re.compile(
    r"(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end|</func|\Z)", re.S
)
_OPENING = re.compile(r"<\|?tool_call|<function(=| name=|_calls>)|\[TOOL_CALLS\]|<｜tool▁call|to=functions\.")
_GEMMA_STRING = re.compile(r'<\|"\|>(.*?)<\|"\|>', re.DOTALL)
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def tool_calls(text: str) -> list[Call]:
    """The calls in a form that can be compared."""
    return [(name, _comparable(arguments)) for name, arguments in calls_as_written(text)]


def attempts_a_call(text: str) -> bool:
    """Whether the text has a call, or the opening of one that is broken or cut off."""
    return bool(_OPENING.search(text) or calls_as_written(text))


def calls_as_written(text: str, strings: Container[tuple[str, str]] = ()) -> list[Call]:
    """`strings` has the tools' names with their string parameters. Some notations write no types."""
    calls: list[Call]
    if blocks := _PYTHON_CALLS.findall(text):
        calls = [call for block in blocks for call in _python_calls(block)]
    elif parts := _NAME.split(text)[1:]:
        calls = [
            (name, _arguments(name, body, strings))
            for name, body in zip(parts[::2], parts[1::2], strict=True)
        ]
    else:
        calls = [call for value in _json_objects(text) if (call := _json_call(value))]
    return calls


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except _UNREADABLE:
            end = start + 1
        else:
            yield value


def _json_call(value: dict[str, Any]) -> Call | None:
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name = value.get("name", value.get("tool_name"))
    for key in ("arguments", "parameters", "args"):
        if isinstance(name, str) and key in value:
            return name, _value(value[key]) if isinstance(value[key], str) else value[key]
    return None


def _arguments(name: str, body: str, strings: Container[tuple[str, str]]) -> Any:
    if tagged := _TAGGED_ARGUMENT.findall(body):
        return {
            key: text.removeprefix("\n").removesuffix("\n")
            if (name, key) in strings
            else _value(text.strip())
            for key, text in tagged
        }
    if "{" not in body:
        return {}
    body = _GEMMA_STRING.sub(lambda match: json.dumps(match[1]), body[body.index("{") :])
    with suppress(*_UNREADABLE):
        return json.JSONDecoder().raw_decode(body)[0]
    return _value(body[: body.rfind("}") + 1])


def _python_calls(block: str) -> list[Call]:
    try:
        nodes = ast.walk(ast.parse(block.strip()))
        return [
            (ast.unparse(node.func), {key: _literal(value) for key, value in _named_arguments(node)})
            for node in nodes
            if isinstance(node, ast.Call)
        ]
    except _UNREADABLE:
        return []


def _named_arguments(call: ast.Call) -> list[tuple[Any, ast.expr]]:
    """An argument without a name gets its position as one, which no tool takes."""
    unnamed = [(str(at), value) for at, value in enumerate(call.args)]
    return [*unnamed, *((keyword.arg, keyword.value) for keyword in call.keywords)]


def _value(text: str) -> Any:
    with suppress(*_UNREADABLE):
        return json.loads(text)
    with suppress(*_UNREADABLE):
        return _literal(ast.parse(text, mode="eval").body)
    return text


def _literal(node: ast.expr | None) -> Any:
    """A Python literal, in which JSON's constants and unquoted keys may stand. Nothing is run."""
    match node:
        case ast.Name(id=word):
            return {"true": True, "false": False, "null": None}.get(word, word)
        case ast.List(elts=items):
            return [_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_literal(key): _literal(value) for key, value in zip(keys, values, strict=True)}
    return ast.literal_eval(node or "")


def _comparable(value: Any) -> Any:
    """Wrap booleans, so that they do not equal 0 and 1 as they do in Python."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return (str(value),) if isinstance(value, bool) else value
