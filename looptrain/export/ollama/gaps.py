"""Find the gaps of a chat template: the text that it prints between the parts of a chat.

They are read from test chats whose parts are placeholders. A gap may depend on the parts before and after
it, on its place in the chat, and on whether the request has a system prompt or tools.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from looptrain.data.formats.records import Message
from looptrain.errors import InputError
from looptrain.export.ollama import tool_notation
from looptrain.export.ollama.tool_notation import NAME, QUESTION, RESULT, TOOLS, Notation, Render, Tool

SYSTEM, LISTING = "SYSTEMMARKER", "TOOLSMARKER"  # stand in a gap for the system prompt and the tools
_ANSWER, _THOUGHT = "ANSWERMARKER", "THOUGHTMARKER"

# The test chats. A word is a message, and its letters are the message's parts.
_PARTS = {"U": "user", "T": "thought", "A": "answer", "C": "call", "R": "result"}
_PLAIN_CHATS = ["U", "U A U", "U A U A U"]
_CALL_CHATS = ["U C R C R", "U C R C R A U", "U A U C R"]
# A template may refuse these, and then no such row was trained.
_RARER_CALL_CHATS = ["U CC R R", "U CC R R A U", "U AC R AC R", "U AC R AC R A U", "U C R U", "U C R U A U"]
_THOUGHT_CHATS = ["U TC R TC R", "U TAC R", "U TC R TAC R TA U"]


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
    if not (found_notation := tool_notation.read_notation(render, trained)):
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
        message["tool_calls"] = [tool_notation.call_of(tool_notation.ARGUMENTS)] * word.count("C")
    return message
