"""How a chat template writes tool schemas, calls and results, read from prompts with placeholders in them."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

from looptrain.data.formats.records import Message
from looptrain.data.render.template import Tools
from looptrain.errors import InputError

Tool = dict[str, Any]
Render = Callable[[list[Message], str | None, Tools], str]  # training's prompt for a chat, system and tools

NAME, KEY, VALUE, NUMBER = "NAMEMARKER", "KEYMARKER", "VALUEMARKER", 918273645
DESCRIPTION = "DESCRIPTIONMARKER"
RESULT = 'RESULT"MARKER'  # its quote shows whether results are written as JSON strings
QUESTION = {"role": "user", "content": "TEXTMARKER"}
ARGUMENTS = {KEY: VALUE}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Finds it.",
            "parameters": {
                "type": "object",
                "properties": {"what": {"type": "string", "description": "The thing."}},
                "required": ["what"],
            },
        },
    }
    for name in ("FIRSTMARKER", "SECONDMARKER")
]
_NO_PARAMETERS = {"type": "object", "properties": {}}
_BARE_TOOL = {
    "type": "function",
    "function": {"name": NAME, "description": DESCRIPTION, "parameters": _NO_PARAMETERS},
}


class JsonStyle(NamedTuple):
    """The whitespace of a JSON text."""

    comma: str
    colon: str
    indent: int | None = None

    def dumps(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, separators=(self.comma, self.colon), indent=self.indent)


SPACED, COMPACT = JsonStyle(", ", ": "), JsonStyle(",", ":")
_STYLES = [SPACED, COMPACT, JsonStyle(",", ": ", 4), JsonStyle(",", ": ", 2)]


class JsonTool(NamedTuple):
    """A tool that is written as JSON."""

    style: JsonStyle
    is_wrapped: bool  # in {"type": "function", "function": ...}


@dataclass(frozen=True)
class Listing:
    """How tools are listed."""

    text: str  # how TOOLS is written
    separator: str
    trained: list[tuple[Tool, str]]  # how each trained tool is written
    # How any other tool is written: as JSON, or else as this text of one with a NAME and a DESCRIPTION.
    other: JsonTool | str


@dataclass(frozen=True)
class JsonCall:
    """A call whose arguments are one JSON object."""

    after_name: str
    style: JsonStyle

    @property
    def text(self) -> str:
        """How the call with ARGUMENTS is written, from its name to its last argument."""
        return NAME + self.after_name + self.style.dumps(ARGUMENTS)


@dataclass(frozen=True)
class TaggedCall:
    """A call whose arguments are written one at a time, as in XML or in Python."""

    after_name: str
    string: str  # how a string argument is written, with KEY and VALUE as placeholders
    other: str  # the same for a value that is no string, and is written as JSON
    style: JsonStyle
    separator: str
    is_pythonic: bool  # it writes True, False and None
    is_sorted: bool  # by the arguments' names

    @property
    def text(self) -> str:
        return NAME + self.after_name + self.string


@dataclass(frozen=True)
class Notation:
    listing: Listing
    call: JsonCall | TaggedCall
    quotes_results: bool
    call_tag: str  # what an answer with a call begins with, up to its name or its JSON


def call_of(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": NAME, "arguments": arguments}}


def read_notation(render: Render, trained: list[Tool]) -> Notation | None:
    """The template's notation, or None if it has none of the forms above. `trained` holds the rows' tools."""

    def with_call(arguments: dict[str, Any], *later: Message) -> str:
        calling = {"role": "assistant", "content": "", "tool_calls": [call_of(arguments)]}
        return render([QUESTION, calling, {"role": "tool", "content": RESULT}, *later], None, TOOLS)

    prompt = with_call(ARGUMENTS)
    listing = _listing(render, trained)
    each_type = [{KEY: value} for value in (VALUE, NUMBER, True, [NUMBER, NUMBER])]
    arguments: list[dict[str, Any]] = [{}, *each_type, {f"{KEY}2": VALUE} | ARGUMENTS]
    call = _json_call(prompt) or _tagged_call(*(with_call(each).partition(NAME)[2] for each in arguments))
    if not (listing and call):
        return None
    # In an earlier turn, no reasoning block stands before the call.
    answer = {"role": "assistant", "content": VALUE}
    openings = [
        earlier.partition(marker)[0].rpartition(QUESTION["content"])[2]
        for earlier, marker in (
            (with_call(ARGUMENTS, answer, QUESTION), NAME),
            (render([QUESTION, answer, QUESTION], None, TOOLS), VALUE),
        )
    ]
    tag = openings[0].removeprefix(commonprefix(openings)).partition("{")[0].strip()
    return Notation(listing, call, RESULT not in prompt, tag)


def _listing(render: Render, trained: list[Tool]) -> Listing | None:
    """Find each tool's text as what stands between the parts that all prompts with one tool share."""
    prompts = []
    for tool in trained:
        with suppress(InputError):
            prompts.append((tool, render([QUESTION], None, [tool])))
    first, second, bare = (render([QUESTION], None, [tool]) for tool in (*TOOLS, _BARE_TOOL))
    schemas = (
        (JsonTool(style, is_wrapped), style.dumps(TOOLS[0] if is_wrapped else TOOLS[0]["function"]))
        for is_wrapped, style in product((True, False), _STYLES)
    )
    schema, text = next((pair for pair in schemas if pair[1] in first), (None, ""))
    if schema:
        head, _, tail = first.partition(text)
    elif prompts:
        every = [first, second, bare, *(prompt for _, prompt in prompts)]
        head, tail = commonprefix(every), commonprefix([prompt[::-1] for prompt in every])[::-1]
    else:
        return None

    def entry(prompt: str) -> str:
        return prompt.removeprefix(head).removesuffix(tail)

    both = entry(render([QUESTION], None, TOOLS))
    if not (both.startswith(entry(first)) and both.endswith(entry(second))):
        return None
    separator = both[len(entry(first)) : -len(entry(second))]
    known = [(tool, entry(prompt)) for tool, prompt in prompts if prompt == head + entry(prompt) + tail]
    return Listing(both, separator, known, schema or entry(bare))


def _json_call(prompt: str) -> JsonCall | None:
    for style in _STYLES:
        after_name, found, _ = prompt.partition(NAME)[2].partition(style.dumps(ARGUMENTS))
        if found:
            return JsonCall(after_name, style)
    return None


def _tagged_call(
    empty: str, string: str, number: str, boolean: str, pair: str, two: str
) -> TaggedCall | None:
    """Find an argument's text as what it adds to a call without any. Each text starts after the name."""
    after_name = commonprefix([empty, string])
    tail = empty.removeprefix(after_name)
    string, number, two = (text.removeprefix(after_name).removesuffix(tail) for text in (string, number, two))
    style = COMPACT if COMPACT.dumps([NUMBER, NUMBER]) in pair else SPACED
    other = number.replace(str(NUMBER), VALUE)
    if not all(text.count(KEY) == text.count(VALUE) == 1 for text in (string, other)):
        return None
    second = string.replace(KEY, f"{KEY}2")
    for is_sorted, (head, tail) in (False, (second, string)), (True, (string, second)):
        if two.startswith(head) and two.endswith(tail):
            separator = two[len(head) : -len(tail)]
            return TaggedCall(after_name, string, other, style, separator, "True" in boolean, is_sorted)
    return None
