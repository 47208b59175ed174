"""A model's chat template. All that is known of it comes from rendering small chats with it."""

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from looptrain.data.formats.messages import split_thinking
from looptrain.data.records import Message, RowError
from looptrain.errors import InputError

DATE = datetime(2025, 1, 1)  # what a template takes for today, so that a resumed run has the same tokens
THINKING = {"enable_thinking": True, "thinking": True}
REMEDY = "Change the row, or set model.chat_template to one that takes it"

_QUESTION = {"role": "user", "content": "Zq1"}
_ANSWER = {"role": "assistant", "content": "Za1"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "zf1", "arguments": {"zk1": "Zv1"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_REPLY = {"role": "tool", "content": "Zt1", "name": "zf1", "tool_call_id": "call00001"}
_SCHEMA = {"type": "object", "properties": {"zk1": {"type": "string", "description": "Zp1"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "zf1", "description": "Zd1", "parameters": _SCHEMA}}]

Tools = list[dict[str, Any]] | None


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._eos: str = tokenizer.eos_token
        self._variables = tokenizer.special_tokens_map | {"strftime_now": DATE.strftime, "documents": None}
        self._tokens = {token for token in tokenizer.get_added_vocab() if token.strip()}
        spellings = map(re.escape, sorted(self._tokens, key=len, reverse=True))
        self._marker = re.compile("|".join([*spellings, r"<[^<>\s]+>", r"\[/?[A-Z_]+\]"]))
        self._wants_parts = self._wants_argument_text = False
        self._thought: list[str] = []  # what stands before and after reasoning, where we must write it
        try:
            sources = [tokenizer.get_chat_template(tools=tools) for tools in (None, _TOOLS)]
            self._compiled = [_compile(source) for source in sources]
            self._wants_parts = not self._shows("Zq1", lambda: self.render([_QUESTION, _ANSWER]))
            self._learn_turns()
        except (RowError, TemplateError, ValueError) as error:
            why = str(error).removesuffix(REMEDY).rstrip(". ")
            raise InputError(
                f"The chat template cannot render a plain chat: {why}. "
                'Set model.chat_template to another .jinja file, or to "none".'
            ) from None
        self.reads_date = any("strftime_now" in source for source in sources)
        system = {"role": "system", "content": "Zs1"}
        self.has_system = self._shows("Zs1", lambda: self.render([system, _QUESTION], prompt=True))
        self._learn_tools()
        self._learn_reasoning()

    def render(
        self, chat: list[Message], tools: Tools = None, *, prompt: bool = False, think: bool = False
    ) -> str:
        try:
            return self._compiled[bool(tools)].render(
                self._variables | THINKING if think else self._variables,
                messages=[self._spelled(message) for message in chat],
                tools=tools or None,
                add_generation_prompt=prompt,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(f"the chat template rejects it ({str(error)[:200]}). {REMEDY}") from None

    def turn(self, chat: list[Message], tools: Tools = None, *, think: bool = False) -> tuple[str, str]:
        """The prompt that the last message follows at inference, and that message up to its stop token."""
        message = chat[-1]
        prompt = self.render(chat[:-1], tools, prompt=True, think=think)
        answer = self._after(prompt, self.render(chat, tools, think=think), think)
        if answer is None:  # a finished chat has another history than its prompt, so render the answer alone
            alone = self.render([_QUESTION], tools, prompt=True, think=think)
            answer = self._after(alone, self.render([_QUESTION, message], tools, think=think), think)
        if answer is None:
            raise RowError(f"the chat template's answers do not continue its generation prompt. {REMEDY}")
        # Some templates strip reasoning even from the last turn, and some open a block that they never close.
        inline = split_thinking(message["content"])[0]
        is_open = prompt[-16:].rstrip().endswith("<think>")
        answer = answer.removeprefix("<think>") if is_open else answer
        if is_open and "</think>" not in answer:
            answer = f"{inline}\n</think>\n\n" + answer.lstrip("\n")
        elif inline and not holds(answer, inline):
            answer = inline + answer if is_open else f"<think>\n{inline}\n</think>\n\n" + answer.lstrip("\n")
        if self._thought and "reasoning" in message and not answer.startswith(self._thought[0]):
            answer = message["reasoning"].join(self._thought) + answer
        closer = self._call_closer if "tool_calls" in message else self._closer
        answer = answer.removesuffix(self._trailer)
        return prompt, answer + closer if closer else answer.rstrip()

    def _after(self, prompt: str, whole: str, think: bool) -> str | None:
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The generation prompt may end in a reasoning block that a finished turn spells otherwise.
        header = self._headers[think]
        start = max(len(prompt) - len(header), 0)
        if not whole.startswith(prompt[:start]):
            return None
        fork = start + len(commonprefix([prompt[start:], whole[start : len(prompt)]]))
        fork = next(
            (m.start() for m in self._marker.finditer(prompt, start) if m.start() < fork < m.end()), fork
        )
        return (
            whole[fork:]
            if re.fullmatch(r"\s*|.*(think|thought).*", prompt[fork:], re.DOTALL | re.I)
            else None
        )

    def _spelled(self, message: Message) -> Message:
        if "reasoning" in message:
            message = message | dict.fromkeys(("reasoning_content", "thinking"), message["reasoning"])
        if self._wants_argument_text and "tool_calls" in message:
            calls = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
            for call in calls:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            message = message | {"tool_calls": calls}
        return (
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if self._wants_parts
            else message
        )

    @staticmethod
    def _shows(text: str, render: Callable[[], str]) -> bool:
        with suppress(RowError):
            return text in render()
        return False

    def _learn_turns(self) -> None:
        """Find what ends an answer: `_closer` is added to each, once `_trailer` is taken off."""
        prompts = [self.render([_QUESTION], prompt=True, think=think) for think in (False, True)]
        self._headers = [prompt.rpartition("Zq1")[2] for prompt in prompts]
        longer = self.render([_QUESTION, _ANSWER, {"role": "user", "content": "Zq2"}], prompt=True)
        _, found, tail = self.render([_QUESTION, _ANSWER]).rpartition("Za1")
        if not found or "Zq1" not in prompts[0]:
            raise ValueError("it leaves the messages' text out")
        self.turn_markers = {m for m in self._marker.findall(longer + tail) if m in self._tokens}
        between = longer.partition("Za1")[2].partition("Zq2")[0]
        marks = list(self._marker.finditer(tail))
        if marks and (rest := tail[marks[0].end() :]).strip() and prompts[0].endswith(rest):
            marks = marks[:1]  # the rest is a generation prompt that nobody asked for
        always = [mark for mark in marks if between.startswith(tail[: mark.end()])]
        if always and (always[-1][0] in self._tokens or marks[-1][0] not in self._tokens):
            marks = always  # the rest ends the whole chat, and not a turn
        self._trailer = tail[marks[-1].end() :] if marks else tail
        self._closer = self._call_closer = "" if marks else self._opener(between)
        self.end_of_turn: str = marks[-1][0] if marks else self._closer.strip()
        self.stops = [self.end_of_turn]
        if not holds(self.turn([_QUESTION, _ANSWER])[1], "Za1"):
            raise ValueError("its generation prompt holds the answer")

    def _opener(self, following: str) -> str:
        """Where turns have no end of their own, the model stops at the token that opens the next."""
        mark = self._marker.match(following, len(following) - len(following.lstrip()))
        return following[: mark.end()] if mark and mark[0] in self._tokens else self._eos

    def _learn_tools(self) -> None:
        chat: list[Message] = [_QUESTION, _CALLING, _REPLY]
        self.lists_tools = self._shows("Zd1", lambda: self.render(chat[:1], _TOOLS, prompt=True))
        self._wants_argument_text = not self._shows("Zv1", lambda: self.turn(chat[:2], _TOOLS)[1])
        self.has_calls = self._shows("Zv1", lambda: self.turn(chat[:2], _TOOLS)[1]) and self._shows(
            "Zt1", lambda: self.render(chat, _TOOLS, prompt=True)
        )
        if self.has_calls:
            if self._closer:
                called = self.render(chat[:2], _TOOLS).removesuffix(self._trailer)
                self._call_closer = self._opener(self.render(chat, _TOOLS).removeprefix(called))
            self.stops += self._marker.findall(self.turn(chat[:2], _TOOLS)[1])[-1:]

    def _learn_reasoning(self) -> None:
        chat: list[Message] = [_QUESTION, _ANSWER | {"reasoning": "Zr1"}]

        def continued(think: bool) -> str:
            prompt, whole = self.render(chat[:1], prompt=True, think=think), self.render(chat, think=think)
            return whole[len(prompt) :] if whole.startswith(prompt) else ""

        by_default = self._shows("Zr1", lambda: continued(False))
        when_asked = self._shows("Zr1", lambda: continued(True))
        prompts = {self.render(chat[:1], prompt=True, think=think) for think in (False, True)}
        self.must_ask_to_think = not by_default and (when_asked or len(prompts) > 1)
        if self.has_calls and not (by_default or when_asked):  # some print reasoning only before a call
            with suppress(RowError):
                call = self.turn([_QUESTION, _CALLING], _TOOLS, think=True)[1]
                reasoned = self.turn([_QUESTION, _CALLING | {"reasoning": "Zr1"}], _TOOLS, think=True)[1]
                if "Zr1" in reasoned and reasoned.endswith(call):
                    self._thought = reasoned.removesuffix(call).split("Zr1")
        self.has_reasoning = by_default or when_asked or bool(self._thought)


@lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    """Transformers' own sandbox, with its verdict on each attribute remembered for speed."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox = _compile_jinja_template("").environment
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe(owner: Any, name: str, value: Any) -> bool:
        if (type(owner), name) not in verdicts:
            verdicts[type(owner), name] = sandbox.is_safe_attribute(owner, name, value)
        return verdicts[type(owner), name]

    environment = sandbox.overlay()
    environment.is_safe_attribute = is_safe
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap is slow to copy for each rendering
    return template


def holds(rendered: str, text: str) -> bool:
    """Whether a text reached the output. A template may trim it, or write it as a JSON string."""
    if text in rendered:
        return True
    squeezed = "".join(rendered.split())
    return all(
        any(
            "".join(form.split()) in squeezed for form in (piece, json.dumps(piece, ensure_ascii=False)[1:-1])
        )
        for piece in map(str.strip, re.split("</?think>", text))
    )


def holds_calls(rendered: str, calls: list[dict[str, Any]]) -> bool:
    words = Counter(word for c in calls for word in (c["function"]["name"], *c["function"]["arguments"]))
    return all(rendered.count(word) >= count for word, count in words.items())
