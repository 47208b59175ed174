"""A model's chat template. What it supports is found by rendering small test chats with it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from looptrain.data.formats.images import MARK, has_images, mark, references_of
from looptrain.data.formats.records import Message
from looptrain.data.formats.turns import split_thinking
from looptrain.data.read.row import RowError
from looptrain.data.render.sandbox import compile_template
from looptrain.errors import InputError

THINKING = {"enable_thinking": True, "thinking": True}
REMEDY = "Change the row, or set model.chat_template to one that takes it"
# What an earlier run put before the model's own template: see preamble.py.
PREAMBLE_END = "{#- The model's own template follows. #}\n"  # Jinja drops this newline, and no more than that
PREAMBLE = re.compile(r"\{#- Added by looptrain: .*?" + re.escape(PREAMBLE_END), re.DOTALL)

# The test chats. Their texts, such as Zq1, are nonsense so that they are easy to find in the output.
_SYSTEM = {"role": "system", "content": "Zs1"}
_QUESTION = {"role": "user", "content": "Zq1"}
_ANSWER = {"role": "assistant", "content": "Za1"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "zf1", "arguments": {"zk1": "Zv1"}}}
_OTHER_CALL = _CALL | {"id": "call00002", "function": {"name": "zf1", "arguments": {"zk1": "Zv2"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_REPLY = {"role": "tool", "content": "Zt1", "name": "zf1", "tool_call_id": "call00001"}
_SCHEMA = {"type": "object", "properties": {"zk1": {"type": "string", "description": "Zp1"}}, "required": []}
PROBE_TOOLS = [{"type": "function", "function": {"name": "zf1", "description": "Zd1", "parameters": _SCHEMA}}]
_REWRITTEN = re.compile(f"</?think>|{mark('[0-9a-f]+')}")  # what a template need not print as it is given
_VARIANTS_KEPT = 64

Tools = list[dict[str, Any]] | None


class UnsupportedChat(RowError):
    """A chat that the template cannot render whole."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. {REMEDY}")
        self.problem = problem


class Template:
    """Renders chats, and says what the template supports.

    A preamble from an earlier run is left off, so that a result that is trained again is adapted only once.

    Attributes:
        end_of_turn: the token that ends an answer.
        stops: that token, and the one that ends a tool call.
        turn_markers: the special tokens that start or end a turn.
        has_system, lists_tools, has_calls, has_parallel_calls, has_reasoning: whether each is in the output.
        needs_thinking_flag: whether reasoning needs `enable_thinking=True`.
        has_thinking_prompt: whether that flag changes the prompt.
        needs_content_parts, needs_arguments_as_json: whether a plain text, or an object, is not printed.
        words: every word in its source, which includes the variables that it reads.
        variables: the variables that it is given, such as `enable_thinking`.
    """

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        self._eos: str = tokenizer.eos_token
        self._image_token = ""
        self._image_texts: Mapping[str, str] = {}
        self._defaults = tokenizer.special_tokens_map | {"documents": None}
        self._tokens = {token for token in tokenizer.get_added_vocab() if token.strip()}
        patterns = map(re.escape, sorted(self._tokens, key=len, reverse=True))
        # A marker is an added token, or any text that looks like one, such as <end> or [INST].
        self._marker = re.compile("|".join([*patterns, r"<[^<>\s]+>", r"\[/?[A-Z_]+\]"]))
        try:
            self._sources = [  # without tools, and with them
                self._source_to_use(tokenizer.get_chat_template(tools=tools), variables or {})
                for tools in (None, PROBE_TOOLS)
            ]
            for source in self._sources:
                compile_template(source)
            self.words = set(re.findall(r"\w+", " ".join(self._sources)))
            self._probe(variables or {})
        except (UnsupportedChat, TemplateError, ValueError) as error:
            why = error.problem if isinstance(error, UnsupportedChat) else str(error).rstrip(". ")
            check = "Check model.template_kwargs, or set" if variables else "Set"
            raise InputError(
                f"The chat template cannot render a plain chat: {why}. "
                f'{check} model.chat_template to another .jinja file, or to "none".'
            ) from None

    def _source_to_use(self, source: str, variables: Mapping[str, Any]) -> str:
        return PREAMBLE.sub("", source, count=1)

    @property
    def result_markers(self) -> set[str]:
        """Tokens that are not special, and that a tool's result must still not be read as."""
        return set()

    def variables_with(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The template's variables, overridden by those of the given ones that it reads."""
        return self.variables | {name: value for name, value in variables.items() if name in self.words}

    def with_variables(self, variables: Mapping[str, Any]) -> "Template":
        """The template with these variables over its own. It is probed again, since they can change it."""
        if (variables := self.variables_with(variables)) == self.variables:
            return self
        if (key := repr(variables)) not in self._variants:
            variant = copy(self)
            try:
                variant._probe(variables)
            except UnsupportedChat as error:
                raise RowError(f"with its chat_template_kwargs, {error.problem}. Correct those") from None
            if len(self._variants) == _VARIANTS_KEPT:
                self._variants.clear()
            self._variants[key] = variant
        return self._variants[key]

    def with_documents(
        self, documents: list[dict[str, Any]], chat: list[Message], tools: Tools
    ) -> "Template | None":
        """The template with these documents, or None if it would not print them in this chat."""
        variant = copy(self)
        variant._given = self._given | {"documents": documents}
        system = [_SYSTEM] if self.has_system and chat[0]["role"] == "system" else []
        with suppress(RowError):
            prompt = variant.render([*system, _QUESTION], tools if self.lists_tools else None, prompt=True)
            texts = (
                max((part for part in each.values() if isinstance(part, str)), key=len) for each in documents
            )
            return variant if all(contains_text(prompt, text) for text in texts) else None
        return None

    def with_images(self, token: str, texts: Mapping[str, str]) -> "Template":
        """The template for a chat with images. It writes `token` for each, which becomes the image's text."""
        variant = copy(self)
        variant._image_token, variant._image_texts = token, texts
        return variant

    def _probe(self, variables: Mapping[str, Any]) -> None:
        self.variables = {name: value for name, value in variables.items() if name in self.words}
        self._given = self._defaults | self.variables
        self._variants: dict[str, Template] = {}
        self._reasoning_delimiters: list[str] = []  # the tags to add if the template drops reasoning
        self.needs_content_parts = self.needs_arguments_as_json = False
        self.needs_content_parts = not self._prints("Zq1", lambda: self.render([_QUESTION, _ANSWER]))
        self._probe_turns()
        self.has_system = self._prints("Zs1", lambda: self.render([_SYSTEM, _QUESTION], prompt=True))
        self._probe_tools()
        self._probe_reasoning()

    def render(
        self, chat: list[Message], tools: Tools = None, *, prompt: bool = False, think: bool = False
    ) -> str:
        """Render a chat as `apply_chat_template` does. `prompt` adds the generation prompt."""
        given = self._given | THINKING if think else self._given
        try:
            messages = list(map(self._in_template_form, chat))
            request = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
            text: str = compile_template(self._sources[bool(tools)])(given | request)
        except Exception as error:  # a template is a program, and can raise anything
            raise UnsupportedChat(f"the chat template rejects it ({str(error)[:200]})") from None
        if not self._image_texts:
            return text
        pieces = text.split(self._image_token)
        images = [self._image_texts[each] for each in references_of(chat)]
        if len(pieces) != len(images) + 1:
            raise UnsupportedChat(f"the chat template does not write {self._image_token} once for each image")
        return "".join(piece + image for piece, image in zip(pieces, [*images, ""], strict=True))

    def last_turn(self, chat: list[Message], tools: Tools = None, *, think: bool = False) -> tuple[str, str]:
        """Return the prompt for the last message as at inference, and that message up to its stop token."""
        message = chat[-1]
        prompt = self.render(chat[:-1], tools, prompt=True, think=think)
        answer = self._continuation(prompt, self.render(chat, tools, think=think), think)
        if answer is None:
            # The template rewrote earlier turns once the answer was added, so render it after a test prompt.
            alone = self.render([_QUESTION], tools, prompt=True, think=think)
            answer = self._continuation(alone, self.render([_QUESTION, message], tools, think=think), think)
        if answer is None:
            raise UnsupportedChat("the chat template's answers do not continue its generation prompt")
        # Put back reasoning that the template stripped, and close a <think> block that it left open.
        inline = split_thinking(message["content"])[0]
        is_open = prompt[-16:].rstrip().endswith("<think>")
        answer = answer.removeprefix("<think>") if is_open else answer
        if is_open and "</think>" not in answer:
            answer = f"{inline}\n</think>\n\n" + answer.lstrip("\n")
        elif inline and not contains_text(answer, inline):
            answer = inline + answer if is_open else f"<think>\n{inline}\n</think>\n\n" + answer.lstrip("\n")
        if (
            self._reasoning_delimiters
            and "reasoning" in message
            and not answer.startswith(self._reasoning_delimiters[0])
        ):
            answer = message["reasoning"].join(self._reasoning_delimiters) + answer
        added_stop = self._added_call_stop if "tool_calls" in message else self._added_stop
        answer = answer.removesuffix(self._text_after_stop)
        return prompt, answer + added_stop if added_stop else answer.rstrip()

    def _continuation(self, prompt: str, whole: str, think: bool) -> str | None:
        """The text that `whole` adds to `prompt`, or None if it does not continue the prompt."""
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The generation prompt may end in a reasoning block that a finished turn writes differently.
        generation_prompt = self._generation_prompts[think]
        start = max(len(prompt) - len(generation_prompt), 0)
        if not whole.startswith(prompt[:start]):
            return None
        first_difference = start + len(commonprefix([prompt[start:], whole[start : len(prompt)]]))
        for marker in self._marker.finditer(prompt, start):
            if marker.start() < first_difference < marker.end():  # never split a special token
                first_difference = marker.start()
                break
        is_reasoning = re.fullmatch(r"\s*|.*(think|thought).*", prompt[first_difference:], re.DOTALL | re.I)
        return whole[first_difference:] if is_reasoning else None

    def _in_template_form(self, message: Message) -> Message:
        """Rewrite a message with the keys and types that this template expects."""
        if "reasoning" in message:
            message = message | dict.fromkeys(("reasoning_content", "thinking"), message["reasoning"])
        if self.needs_arguments_as_json and "tool_calls" in message:
            calls = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
            for call in calls:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            message = message | {"tool_calls": calls}
        if self._image_texts and has_images([message]):
            pieces = enumerate(MARK.split(message["content"]))  # every second one is an image's hash
            parts = [{"type": "image"} if at % 2 else {"type": "text", "text": p} for at, p in pieces if p]
            message = message | {"content": parts}
        elif self.needs_content_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    @staticmethod
    def _prints(text: str, render: Callable[[], str]) -> bool:
        """Whether `render` succeeds and its output has `text`."""
        with suppress(RowError):
            return text in render()
        return False

    def _probe_turns(self) -> None:
        """Find how an answer ends: the text to remove after its stop token, or the stop token to add."""
        prompts = [self.render([_QUESTION], prompt=True, think=think) for think in (False, True)]
        self._generation_prompts = [prompt.rpartition("Zq1")[2] for prompt in prompts]
        self.has_thinking_prompt = prompts[0] != prompts[1]
        longer = self.render([_QUESTION, _ANSWER, {"role": "user", "content": "Zq2"}], prompt=True)
        _, found, tail = self.render([_QUESTION, _ANSWER]).rpartition("Za1")
        if not found or "Zq1" not in prompts[0]:
            raise UnsupportedChat("it leaves the messages' text out")
        self.turn_markers = {m for m in self._marker.findall(longer + tail) if m in self._tokens}
        between = longer.partition("Za1")[2].partition("Zq2")[0]
        markers = list(self._marker.finditer(tail))
        if markers and (rest := tail[markers[0].end() :]).strip() and prompts[0].endswith(rest):
            markers = markers[:1]  # this template always appends a generation prompt, so ignore it
        in_every_turn = [marker for marker in markers if between.startswith(tail[: marker.end()])]
        if in_every_turn and (in_every_turn[-1][0] in self._tokens or markers[-1][0] not in self._tokens):
            markers = in_every_turn  # later markers end the whole chat, and not each turn
        self._text_after_stop = tail[markers[-1].end() :] if markers else tail
        self._added_stop = self._added_call_stop = "" if markers else self._next_turn_token(between)
        self.end_of_turn: str = markers[-1][0] if markers else self._added_stop.strip()
        self.stops = [self.end_of_turn]
        if not contains_text(self.last_turn([_QUESTION, _ANSWER])[1], "Za1"):
            raise UnsupportedChat("its generation prompt contains the answer")

    def _next_turn_token(self, following: str) -> str:
        """The stop token for a template with no end-of-turn: the token that starts the next turn, or EOS."""
        marker = self._marker.match(following, len(following) - len(following.lstrip()))
        return following[: marker.end()] if marker and marker[0] in self._tokens else self._eos

    def _probe_tools(self) -> None:
        """Find whether the template prints tools, calls and replies, and what ends a call."""
        chat: list[Message] = [_QUESTION, _CALLING, _REPLY]
        self.lists_tools = self._prints("Zd1", lambda: self.render(chat[:1], PROBE_TOOLS, prompt=True))
        self.needs_arguments_as_json = not self._prints("Zv1", lambda: self._answer(_CALLING))
        prints_replies = self._prints("Zt1", lambda: self.render(chat, PROBE_TOOLS, prompt=True))
        self.has_calls = prints_replies and self._prints("Zv1", lambda: self._answer(_CALLING))
        twice = _CALLING | {"tool_calls": [_CALL, _OTHER_CALL]}
        self.has_parallel_calls = self._prints("Zv2", lambda: self._answer(twice))
        if self.has_calls:
            if self._added_stop:
                called = self.render(chat[:2], PROBE_TOOLS).removesuffix(self._text_after_stop)
                self._added_call_stop = self._next_turn_token(
                    self.render(chat, PROBE_TOOLS).removeprefix(called)
                )
            self.stops += self._marker.findall(self._answer(_CALLING))[-1:]

    def _answer(self, message: Message, think: bool = False) -> str:
        """How this answer is written in a test chat that has tools."""
        return self.last_turn([_QUESTION, message], PROBE_TOOLS, think=think)[1]

    def _probe_reasoning(self) -> None:
        """Find whether the template prints reasoning, and whether it needs `enable_thinking` to do so."""
        chat: list[Message] = [_QUESTION, _ANSWER | {"reasoning": "Zr1"}]

        def continued(think: bool) -> str:
            prompt, whole = self.render(chat[:1], prompt=True, think=think), self.render(chat, think=think)
            return whole[len(prompt) :] if whole.startswith(prompt) else ""

        by_default = self._prints("Zr1", lambda: continued(False))
        when_asked = self._prints("Zr1", lambda: continued(True))
        self.needs_thinking_flag = not by_default and (when_asked or self.has_thinking_prompt)
        if self.has_calls and not (by_default or when_asked):  # some print it only with a tool call
            with suppress(RowError):
                call = self._answer(_CALLING, think=True)
                reasoned = self._answer(_CALLING | {"reasoning": "Zr1"}, think=True)
                if "Zr1" in reasoned and reasoned.endswith(call):
                    self._reasoning_delimiters = reasoned.removesuffix(call).split("Zr1")
        self.has_reasoning = by_default or when_asked or bool(self._reasoning_delimiters)


def contains_text(rendered: str, text: str) -> bool:
    """Whether a text is in the output, even if the template trimmed it or wrote it as a JSON string."""
    if text in rendered:
        return True
    without_spaces = _without_spaces(rendered)
    return all(
        any(
            "".join(form.split()) in without_spaces
            for form in (piece, json.dumps(piece, ensure_ascii=False)[1:-1])
        )
        for piece in map(str.strip, _REWRITTEN.split(text))
    )


@lru_cache(maxsize=1)  # a long chat's text is searched for each of its messages
def _without_spaces(text: str) -> str:
    return "".join(text.split())


def contains_calls(rendered: str, calls: list[dict[str, Any]]) -> bool:
    """Whether the output has each call's name and the names of its arguments."""
    words = Counter(word for c in calls for word in (c["function"]["name"], *c["function"]["arguments"]))
    return all(rendered.count(word) >= count for word, count in words.items())
