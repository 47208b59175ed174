"""An episode's turns under one chat template: reading an answer, and building the next context.

Both follow the template that is saved with the model, so that training sees what a server will build.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from looptrain.config.schema import ModelConfig, SourceSettings
from looptrain.data.example import Example, PlacedImages
from looptrain.data.formats.records import ChatRecord, Message
from looptrain.data.formats.tools import with_call_ids
from looptrain.data.read.row import RowError
from looptrain.data.render.preamble import SavedTemplate
from looptrain.data.render.processor import ImageProcessor
from looptrain.data.render.renderer import Renderer
from looptrain.data.render.tokenizer import RenderSettings
from looptrain.errors import InputError
from looptrain.scoring.tool_calls import Call, attempts_a_call, calls_as_written

_MAX_TOKENS = 2**20  # high enough that no context is cut
_PROMPT_END = 8  # the tokens that are searched for an opened reasoning block
# The test chat. Its texts are nonsense, so that they are easy to find in the template's output.
_QUESTION, _ANSWER = {"role": "user", "content": "Zq1"}, {"role": "assistant", "content": "Za1"}
_ARGUMENTS = {"zk1": "12", "zk2": 3}
_CALL = "zf1", _ARGUMENTS
_PARAMETERS = {
    key: {"type": kind, "description": "Zp1"}
    for key, kind in zip(_ARGUMENTS, ("string", "integer"), strict=True)
}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "zf1", "description": "Zd1", "parameters": _SCHEMA}}]

Schemas = list[dict[str, Any]]


class Reading(NamedTuple):
    message: Message  # as TRL gives it to a reward
    calls: list[Call]
    has_broken_call: bool = False


def calling(calls: Sequence[Call], content: str = "") -> Message:
    made = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    return {"role": "assistant", "content": content, "tool_calls": made}


def with_reasoning_field(messages: list[Message]) -> list[Message]:
    """An episode's messages, with their reasoning also under the key that the renderer reads."""
    return [
        each | {"reasoning": each["reasoning_content"]} if "reasoning_content" in each else each
        for each in messages
    ]


class TurnFormat:
    """How a template writes reasoning, text and calls. That is found by rendering test answers."""

    def __init__(
        self,
        tokenizer: Any,
        variables: dict[str, Any],
        added_tokens: list[str],
        processor: ImageProcessor | None = None,
    ) -> None:
        self.tokenizer, self._template = tokenizer, SavedTemplate(tokenizer, variables)
        settings = RenderSettings(tokenizer, self._template, added_tokens, _MAX_TOKENS, processor=processor)
        self._renderer = Renderer(settings, SourceSettings())
        self._find_reasoning()
        self._find_text()
        self._find_calls()

    def _find_reasoning(self) -> None:
        self._think, self._end_think = "<think>", "</think>"
        if self._template.has_reasoning:
            before, _, after = self._written(_ANSWER | {"reasoning": "Zr1"}, think=True).partition("Zr1")
            if before.strip() and (tag := re.search(r"<[^<>]+>|\[/[A-Z_]+\]", after)):
                self._think, self._end_think = before.strip(), tag[0]

    def _find_text(self) -> None:
        """Find what comes before an answer's text. That may open a block, as in gpt-oss's channels."""
        self._lead = self._after_reasoning(self._written(_ANSWER)).partition("Za1")[0]
        beside_a_call, openings = self._after_reasoning(self._written(calling([_CALL], "Za1"))), [self._lead]
        openings += [beside_a_call.partition("Za1")[0]] if "Za1" in beside_a_call else []
        starts = "|".join(re.escape(each.strip()) for each in openings)
        self._text_block = (
            re.compile(rf"(?:{starts})(.*?)(?=<\|\w+\|>|\Z)", re.S) if self._lead.strip() else None
        )

    def _find_calls(self) -> None:
        """Find the tags that an answer's calls begin and end with, if there are any."""
        written = self._after_reasoning(self._written(calling([_CALL]))).strip()
        self._call_start = "".join(re.findall(r'^<[^<>="]*>?|^\[[A-Z_]+\]', written))
        self._call_end = "".join(re.findall(r"<[^<>]+>$", written))
        twice = self._written(calling([_CALL] * 2))
        self._starts_each_call = bool(self._call_start) and twice.count(self._call_start) == 2

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def prompt(self, chat: ChatRecord) -> Example:
        """The tokens that a server would give the model. Raises RowError if the template refuses the chat."""
        messages = with_call_ids(with_reasoning_field(chat.messages))
        row = self._renderer.row(replace(chat, messages=messages, is_prompt=True, row_json=""))
        if not row.examples:
            raise RowError(f"it gives no prompt ({row.dropped})")
        return row.examples[-1]

    def read(self, prompt: Sequence[int], text: str, tools: Schemas, has_ended: bool = True) -> Reading:
        """The message that a sampled text stands for. Only an answer that has ended can make calls."""
        if self.decode(prompt[-_PROMPT_END:]).rstrip().endswith(self._think):
            text = self._think + text
        rest = self._after_reasoning(text)
        thought = text[: len(text) - len(rest)]
        content, written = self._text_and_calls(rest) if has_ended else (rest, "")
        if written and not tools:  # as a server, it looks for calls only where it has offered tools
            content, written = rest, ""
        calls = _checked(calls_as_written(written, _text_parameters(tools)))
        is_broken = bool(written) and (
            not calls or (self._starts_each_call and written.count(self._call_start) > len(calls))
        )
        if is_broken:
            content, calls = rest, []
        message = calling(calls, content.strip()) if calls else {"role": "assistant", "content": content}
        if not self._template.has_reasoning:
            message["content"] = thought + message["content"]
        elif thought:
            message["content"] = message["content"].lstrip()
            reasoning = thought.strip().removeprefix(self._think).removesuffix(self._end_think).strip("\n")
            message |= {"reasoning_content": reasoning} if reasoning else {}
        return Reading(message, calls, is_broken)

    def after(
        self, chat: ChatRecord, results: int, sampled: list[int], stop_ids: Collection[int]
    ) -> tuple[list[int], PlacedImages, list[int]]:
        """The next context, its images, and those of its tokens that follow the last answer.

        The chat ends in that answer and its `results`. `sampled` is the last context with the answer's ids.
        Wherever the template writes the same text again, those ids stay, since it may tokenize differently.
        """
        context = self.prompt(chat)
        served, kept, replaced = context.input_ids.tolist(), list[int](), 0
        for own, theirs in zip(_pieces(sampled, stop_ids), _pieces(served, stop_ids), strict=False):
            if own != theirs and self.decode(own) != self.decode(theirs):
                break
            kept, replaced = kept + own, replaced + len(theirs)
        added = served[replaced:]
        if len(kept) == len(sampled):
            return kept + added, context.images, added
        # The template has rewritten a turn. What follows the answer is what another answer would not change.
        *earlier, answer = chat.messages[:-results]
        other = [(each["function"]["name"], {"z": "Za1"}) for each in answer.get("tool_calls", ())]
        changed = [
            *earlier,
            calling(other, answer["content"]) if other else _ANSWER,
            *chat.messages[-results:],
        ]
        others = self.prompt(replace(chat, messages=changed)).input_ids.tolist()
        ending = list(commonprefix([served[::-1], others[::-1]]))[::-1]
        return kept + added, context.images, ending[len(next(_pieces(ending, stop_ids), [])) :]

    def refuse_unfit_template(self, model: ModelConfig, stop_ids: Collection[int]) -> None:
        if fault := self.fault(stop_ids):
            name = f"of {model.name}" if model.chat_template in ("auto", "none") else model.chat_template
            raise InputError(
                f"The chat template {name} cannot hold an episode: {fault}. Name another template as "
                "model.chat_template."
            )

    def fault(self, stop_ids: Collection[int]) -> str | None:
        """Why the template cannot hold an episode, if it cannot."""
        call = calling([_CALL])
        results = [{"role": "tool", "name": "zf1", "content": text} for text in ("Zt1", "Zt2")]
        if not set(self.tokenizer.convert_tokens_to_ids(self._template.stops)) <= set(stop_ids):
            return "no stop token ends a call"
        if self.read([], self._written(call), _TOOLS).calls != [_CALL]:
            return "a call in its notation cannot be read back"
        try:
            chat = ChatRecord([_QUESTION, call, results[0], call, results[1]], _TOOLS)
            text = self.decode(self.prompt(chat).input_ids.tolist()).partition("Zq1")[2]
        except RowError as error:
            return getattr(error, "problem", str(error))
        if not re.search("zk2.*Zt1.*zk2.*Zt2", text, re.S):
            return "it leaves a call or its result out of later turns"
        return None

    @cached_property
    def role_for_unreadable_calls(self) -> str:
        """Who says that a call cannot be read. Some templates take a tool's message only after a call."""
        with suppress(RowError):
            result = {"role": "tool", "name": "zf1", "content": "Zt1"}
            if "Zt1" in self._template.render([_QUESTION, _ANSWER, result], _TOOLS, prompt=True):
                return "tool"
        return "user"

    def _written(self, message: Message, think: bool = False) -> str:
        """How the model would write this answer, without its stop token. Empty if the template refuses it."""
        with suppress(RowError):
            prompt, text = self._template.last_turn(with_call_ids([_QUESTION, message]), _TOOLS, think=think)
            opened = self._think if prompt.rstrip().endswith(self._think) else ""
            return opened + text.removesuffix(self._template.stops[-1 if "tool_calls" in message else 0])
        return ""

    def _after_reasoning(self, text: str) -> str:
        """The text after its reasoning. Reasoning that is never closed has none."""
        is_opened = text.lstrip().startswith(self._think)
        return text.partition(self._end_think)[2] if is_opened else text

    def _text_and_calls(self, text: str) -> tuple[str, str]:
        if self._text_block:
            written = self._text_block.sub("", text)
            return "".join(self._text_block.findall(text)), written if attempts_a_call(written) else ""
        if not self._call_start:  # a call is then the whole answer, as a JSON object
            is_call = re.match(r"\s*(<\|python_tag\|>)?\s*\{", text) and calls_as_written(text)
            return ("", text) if is_call else (text.removeprefix(self._lead), "")
        before, start, rest = text.partition(self._call_start)
        after = rest.rpartition(self._call_end)[2] if self._call_end and self._call_end in rest else ""
        after = "" if self._call_start in after else after
        return before.removeprefix(self._lead) + after, start + rest.removesuffix(after)


def _text_parameters(tools: Schemas) -> set[tuple[str, str]]:
    """Each tool's name with each of its parameters that is a string."""
    return {
        (tool["function"]["name"], key)
        for tool in tools
        for key, schema in tool["function"].get("parameters", {}).get("properties", {}).items()
        if schema.get("type") == "string"
    }


def _checked(calls: list[Call]) -> list[Call]:
    """The calls, or none if any has arguments that are no JSON object."""
    with suppress(TypeError, ValueError, RecursionError):
        plain = json.loads(json.dumps(calls, ensure_ascii=False).encode())
        if all(isinstance(arguments, dict) for _, arguments in plain):
            return [(name, arguments) for name, arguments in plain]
    return []


def _pieces(tokens: list[int], stop_ids: Collection[int]) -> Iterator[list[int]]:
    """The stretches that each end in a stop token."""
    start = 0
    for end, token in enumerate(tokens, 1):
        if token in stop_ids:
            yield tokens[start:end]
            start = end
