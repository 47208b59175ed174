"""Read a chat template: its gaps, the text between the parts of a chat, and its notation for tools.

Both are read from test chats whose parts are placeholders. A gap may depend on the parts before and
after it, on its place in the chat, and on whether the request has a system prompt or tools.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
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
TOOLS: list[Tool] = [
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
SYSTEM, LISTING = "SYSTEMMARKER", "TOOLSMARKER"  # stand in a gap for the system prompt and the tools
_ANSWER, _THOUGHT = "ANSWERMARKER", "THOUGHTMARKER"

# The test chats. A word is a message, and its letters are the message's parts.
_PARTS = {"U": "user", "T": "thought", "A": "answer", "C": "call", "R": "result"}
_PLAIN_CHATS = ["U", "U A U", "U A U A U"]
_CALL_CHATS = ["U C R C R", "U C R C R A U", "U A U C R"]
# A template may refuse these, and then no such row was trained.
_RARER_CALL_CHATS = ["U CC R R", "U CC R R A U", "U AC R AC R", "U AC R AC R A U", "U C R U", "U C R U A U"]
_THOUGHT_CHATS = ["U TC R TC R", "U TAC R", "U TC R TAC R TA U"]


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


class Place(NamedTuple):
    """Where a gap stands."""

    before: str  # the part that precedes it, or "start"
    after: str  # the part that follows it, or "end"
    phase: str  # "last" after the last answer; or else "current" from the last question on; or else "earlier"
    has_system: bool
    has_tools: bool


@dataclass(frozen=True)
class Gaps:
    texts: dict[Place, str]
    notation: Notation | None = None  # None if tools are left out

    def between(self, place: Place) -> str:
        """The gap at this place. Where no test chat had one, it is that of the most similar place."""

        def similarity(known: Place) -> tuple[bool, ...]:
            same = [mine == theirs for mine, theirs in zip(place, known, strict=True)]
            return same[1], same[0], same[3], same[4], same[2]

        return self.texts[place if place in self.texts else max(self.texts, key=similarity)]


def read_gaps(render: Render, *, is_chat: bool, with_thoughts: bool, tools: list[Tool] | None) -> Gaps:
    """Find the gaps of plain chats, and those around tools and reasoning where the template allows it.

    `tools` holds the trained tools, if there are any. None leaves tools out altogether.
    """
    gaps = Gaps({})
    for chat, has_system in product(_PLAIN_CHATS if is_chat else ["U"], (False, True)):
        if not (found := _gaps_in(chat, render, None, has_system, False)):
            raise InputError(
                "The chat template does not print each message once, so Ollama cannot follow it. "
                "Export as gguf, or train with another model.chat_template."
            )
        gaps = Gaps(dict(found) | gaps.texts)
    if tools is not None:
        with suppress(InputError):  # the template refuses tools
            gaps = _with_tools(gaps, render, tools) or gaps
    if with_thoughts:
        for chat, has_system, has_tools in _variants(["U TA U", *_THOUGHT_CHATS], gaps.notation):
            with suppress(InputError):
                found = _gaps_in(chat, render, gaps.notation, has_system, has_tools)
                near = {place: text for place, text in found if "thought" in (place.before, place.after)}
                gaps = replace(gaps, texts=near | gaps.texts)
    return gaps


def _with_tools(plain: Gaps, render: Render, trained: list[Tool]) -> Gaps | None:
    """Add the gaps of chats with tools. None if a gap depends on more than its place."""
    if not (found_notation := _read_notation(render, trained)):
        return None
    texts = dict(plain.texts)
    for chat, *request in _variants([*_PLAIN_CHATS, *_CALL_CHATS, *_RARER_CALL_CHATS], found_notation):
        found = []
        with suppress(InputError):
            found = _gaps_in(chat, render, found_notation, *request)
        if not found and chat not in _RARER_CALL_CHATS:
            return None
        if any(texts.setdefault(place, text) != text for place, text in found):
            return None
    return Gaps(texts, found_notation)


def _variants(chats: list[str], tools: Notation | None) -> list[tuple[str, bool, bool]]:
    """Each chat with and without a system prompt and tools. Without a notation, none has tools or calls."""
    variants = product(chats, (False, True), (False, True))
    return [
        (chat, system, listed) for chat, system, listed in variants if tools or not (listed or "C" in chat)
    ]


def _gaps_in(
    chat: str, render: Render, tools: Notation | None, has_system: bool, has_tools: bool
) -> list[tuple[Place, str]]:
    """The gaps of one test chat. None are given unless each part but reasoning is printed once, in order."""
    words = chat.split()
    prompt = render([*map(_message, words)], SYSTEM if has_system else None, TOOLS if has_tools else None)
    printed = {"U": QUESTION["content"], "A": _ANSWER, "T": _THOUGHT}
    if tools:
        prompt = prompt.replace(tools.listing.text, LISTING)
        printed |= {"C": tools.call.text, "R": json.dumps(RESULT) if tools.quotes_results else RESULT}
    pieces = re.split(f"({'|'.join(map(re.escape, printed.values()))})", prompt)
    texts, parts = pieces[::2], pieces[1::2]
    question = max(index for index, word in enumerate(words) if word == "U")
    answer = max((index for index, word in enumerate(words) if word not in "UR"), default=-1)
    places: list[Place] = []
    before = "start"
    for index, word in enumerate(words):
        phase = "last" if index > answer else "current" if index >= question else "earlier"
        for letter in word:
            if parts[len(places) : len(places) + 1] == [printed[letter]]:
                places.append(Place(before, _PARTS[letter], phase, has_system, has_tools))
                before = _PARTS[letter]
            elif letter != "T":
                return []
    places.append(Place(before, "end", "last", has_system, has_tools))
    # Any other placeholder that is left in a gap, such as a call's id, would be printed for every request.
    rest = re.sub(f"{SYSTEM}|{LISTING}|{NAME}", "", "".join(texts))
    if len(places) != len(texts) or (tools and re.search("[A-Z]MARKER|call0000", rest)):
        return []
    return list(zip(places, texts, strict=True))


def _message(word: str) -> Message:
    if word in "UR":
        return QUESTION if word == "U" else {"role": "tool", "content": RESULT}
    message: Message = {"role": "assistant", "content": _ANSWER if "A" in word else ""}
    if "T" in word:
        message["reasoning"] = _THOUGHT
    if "C" in word:
        message["tool_calls"] = [_call_of(ARGUMENTS)] * word.count("C")
    return message


def _call_of(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": NAME, "arguments": arguments}}


def _read_notation(render: Render, trained: list[Tool]) -> Notation | None:
    """The template's notation, or None if it has none of the forms above. `trained` holds the rows' tools."""

    def with_call(arguments: dict[str, Any], *later: Message) -> str:
        calling = {"role": "assistant", "content": "", "tool_calls": [_call_of(arguments)]}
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
