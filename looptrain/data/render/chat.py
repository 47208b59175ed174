"""From a conversation to text, with the span of each answer that is trained."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from looptrain.data.formats.messages import split_thinking
from looptrain.data.formats.records import ChatRecord, Message
from looptrain.data.read.row import RowError
from looptrain.data.render.template import REMEDY, Template, Tools, contains_calls, contains_text
from looptrain.data.render.tokenizer import MarkedText

# A special token inside a message, such as <|im_end|>, must not end the turn. While the template runs, its
# first character is swapped for a placeholder from this Unicode block (cuneiform numbers), unused in chats.
_FIRST_PLACEHOLDER = 0x12400
_LONG_CHAT = 200  # messages


class ChatRenderer:
    """Renders chats, adapting them where the template lacks a feature such as system messages or tools."""

    def __init__(self, tokenizer: Any, template: Template, added_tokens: list[str], max_length: int) -> None:
        self._template, self._max_length = template, max_length
        ends = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} - {None}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        turn_markers = (template.turn_markers | ends) - {"<think>", "</think>"}
        any_markers = turn_markers | (special - {"<think>", "</think>", *added_tokens})
        # In user and tool messages every special token is escaped. System prompts and answers may use
        # special tokens on purpose, so there only those that start or end a turn are escaped.
        self._turn_markers, self._all_markers = _any_of(turn_markers), _any_of(any_markers)
        initials = sorted({marker[0] for marker in any_markers})
        self._hide = {initial: chr(_FIRST_PLACEHOLDER + index) for index, initial in enumerate(initials)}
        self._restore = {ord(placeholder): initial for initial, placeholder in self._hide.items()}
        self._bos, self._endings = tokenizer.bos_token or "", (*template.stops, tokenizer.eos_token)

    def render(self, record: ChatRecord, train_on: str) -> tuple[list[MarkedText], set[str]]:
        """Return the chat's sequences, and a phrase for each change that was made to it."""
        changes: set[str] = set()
        chat = [{"role": "system", "content": record.system}] if record.system else []
        chat += [dict(message) for message in record.messages]
        trained = self._choose_answers(chat, train_on, changes)
        if not (trained or train_on == "all"):
            return [], changes
        placeholders: set[str] = set()
        chat[0]["content"] = chat[0]["content"].removeprefix(self._bos)
        chat = [
            self._escape(
                m, self._all_markers if m["role"] in ("user", "tool") else self._turn_markers, placeholders
            )
            for m in chat
        ]
        tools = self._escape(record.tools, self._turn_markers, placeholders)
        think = self._adapt_reasoning(chat, changes)
        chat, tools = self._adapt_tools(chat, tools, changes)
        try:
            if not self._template.has_system:
                chat = _merge_system_into_user(chat, changes)
            texts = self._texts(chat, tools, think, train_on, changes)
        except RowError:
            # Some templates accept a system message only at the start, or only in some chats. Try without.
            if not any(message["role"] == "system" for message in chat):
                raise
            first = chat[:1] if any(message["role"] == "system" for message in chat[1:]) else []
            chat = first + _merge_system_into_user(chat[len(first) :], changes)
            texts = self._texts(chat, tools, think, train_on, changes)
        if placeholders:
            changes.add("a special token inside a message was kept as plain text")
            texts = [self._unescape(text, placeholders) for text in texts]
        return texts, changes

    def _choose_answers(self, chat: list[Message], train_on: str, changes: set[str]) -> bool:
        """Set `train` on each answer to whether it is a target, and return whether any is."""
        answers = [message for message in chat if message["role"] == "assistant"]
        for message in answers:
            # The template adds the end-of-turn token, so remove any that the data already has.
            while ending := next((e for e in self._endings if message["content"].rstrip().endswith(e)), None):
                message["content"] = message["content"].rstrip().removesuffix(ending)
            is_empty = not (message["content"].strip() or "tool_calls" in message or "reasoning" in message)
            if message.setdefault("train", True) and (is_empty or message is chat[0]):
                changes.add("an answer that is empty, or that nothing precedes, is not trained")
                message["train"] = False
        chosen = [message for message in answers if message["train"]]
        for message in chosen[:-1] if train_on == "last" else ():
            message["train"] = False
        if chosen and train_on != "all" and chat[-1]["role"] == "user":
            changes.add("a last prompt that has no answer was left out")
        return bool(chosen)

    def _escape(self, value: Any, markers: re.Pattern[str], placeholders: set[str]) -> Any:
        """Hide the markers in a value's strings, and add each placeholder that is used to `placeholders`."""

        def hide(found: re.Match[str]) -> str:
            placeholders.add(self._hide[found[0][0]])
            return self._hide[found[0][0]] + found[0][1:]

        if isinstance(value, str):
            return markers.sub(hide, value)
        if isinstance(value, dict):
            return {key: self._escape(item, markers, placeholders) for key, item in value.items()}
        return (
            [self._escape(item, markers, placeholders) for item in value]
            if isinstance(value, list)
            else value
        )

    def _unescape(self, text: MarkedText, placeholders: set[str]) -> MarkedText:
        """Put the hidden markers back, and record where they are so that they are tokenized as plain text."""
        positions = [found.start() for found in re.finditer(f"[{''.join(placeholders)}]", text.text)]
        originals = {ord(placeholder): self._restore[ord(placeholder)] for placeholder in placeholders}
        return replace(text, text=text.text.translate(originals), literal_markers=positions)

    def _adapt_reasoning(self, chat: list[Message], changes: set[str]) -> bool:
        """Move reasoning to where the template reads it. Return whether to pass `enable_thinking`."""
        has_reasoning = False
        for message in (message for message in chat if message["role"] == "assistant"):
            inline, rest = split_thinking(message["content"])
            given = message.pop("reasoning", "").strip("\n")
            reasoning = "\n".join(dict.fromkeys(filter(None, (given, inline))))
            has_reasoning |= bool(reasoning)
            if self._template.has_reasoning:
                message |= {"content": rest} | ({"reasoning": reasoning} if reasoning else {})
            elif given:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{rest}"
                changes.add("the template has no field for reasoning, so it was written inside <think> tags")
        if has_reasoning and self._template.needs_thinking_flag:
            changes.add("rendered with enable_thinking=True, which inference must pass too")
        return has_reasoning and self._template.needs_thinking_flag

    def _adapt_tools(
        self, chat: list[Message], tools: Tools, changes: set[str]
    ) -> tuple[list[Message], Tools]:
        """Write tools, calls and replies into the text of messages, if the template would leave them out."""
        if tools and not self._template.lists_tools:
            changes.add("the template does not list tools, so they were written into the system prompt")
            listing = "\n".join(["You can call these tools:", *(_json(tool["function"]) for tool in tools)])
            own = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
            chat, tools = [{"role": "system", "content": "\n\n".join([*own, listing])}, *chat], None
        if self._template.has_calls or not any(m["role"] == "tool" or "tool_calls" in m for m in chat):
            return chat, tools
        changes.add("the template has no tool calls, so they were written inside <tool_call> tags")
        plain: list[Message] = []
        after_reply = False
        for message in chat:
            is_reply = message["role"] == "tool"
            if is_reply:
                message = {
                    "role": "user",
                    "content": f"<tool_response>\n{message['content']}\n</tool_response>",
                }
            elif calls := message.pop("tool_calls", None):
                tagged = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls)
                message["content"] = "\n".join(filter(None, [message["content"].rstrip("\n"), *tagged]))
            if after_reply and message["role"] == "user":
                plain[-1]["content"] += "\n" + message["content"]
            else:
                plain.append(message)
            after_reply = is_reply
        return plain, tools

    def _texts(
        self, chat: list[Message], tools: Tools, think: bool, train_on: str, changes: set[str]
    ) -> list[MarkedText]:
        """Render each trained answer after its prompt.

        Answers share a sequence as long as each prompt starts with the text so far. A template that rewrites
        earlier turns breaks that, and then a new sequence begins.
        """
        bare = [{key: value for key, value in message.items() if key != "train"} for message in chat]
        if train_on == "all":
            ends_in_answer = len(chat) > 1 and chat[-1]["role"] == "assistant"
            whole = (
                "".join(self._template.last_turn(bare, tools, think=think))
                if ends_in_answer
                else self._template.render(bare, tools, think=think)
            )
            _check_nothing_lost(whole, chat, tools)
            if not all(contains_text(whole, message.get("reasoning", "")) for message in chat):
                changes.add("the template leaves out the reasoning of earlier turns")
            return [MarkedText(whole, [(0, len(whole))])]
        texts: list[MarkedText] = []
        checked, is_past_cut = 0, False
        answers = [
            index for index, message in enumerate(chat) if message["role"] == "assistant" and message["train"]
        ]
        for index in answers:
            if is_past_cut and index != answers[-1]:  # the last answer is needed for the row's length
                continue
            message = chat[index]
            prompt, answer = self._template.last_turn(bare[: index + 1], tools, think=think)
            _check_nothing_lost(prompt, chat[checked:index], tools)
            for what, kept in (
                ("text", contains_text(answer, message["content"])),
                ("reasoning", contains_text(answer, message.get("reasoning", ""))),
                ("tool calls", "tool_calls" not in message or contains_calls(answer, message["tool_calls"])),
            ):
                if not kept:
                    raise RowError(f"the chat template leaves out an answer's {what}. {REMEDY}")
            spans = texts.pop().spans if texts and prompt.startswith(texts[-1].text) else []
            texts.append(
                MarkedText(prompt + answer, [*spans, (len(prompt), len(prompt) + len(answer))], True)
            )
            checked = index + 1
            # Rendering every turn takes quadratic time, so in a long chat skip turns well past max_length.
            is_past_cut = index > _LONG_CHAT and len(prompt.split()) > 2 * self._max_length
        return texts


def _check_nothing_lost(rendered: str, context: list[Message], tools: Tools) -> None:
    """Raise a RowError if the template left a message or a tool out of `rendered`."""
    for message in context:
        is_answer = message["role"] == "assistant"
        text = split_thinking(message["content"])[1] if is_answer else message["content"]
        if not contains_text(rendered, text) and "tool_calls" not in message:
            raise RowError(f"the chat template leaves out a message of the {message['role']}. {REMEDY}")
    if not all(tool["function"]["name"] in rendered for tool in tools or ()):
        raise RowError(f"the chat template leaves out a tool. {REMEDY}")


def _merge_system_into_user(chat: list[Message], changes: set[str]) -> list[Message]:
    """Move each system message to the start of the next user message."""
    merged: list[Message] = []
    system_texts: list[str] = []
    for message in chat:
        if message["role"] == "system":
            changes.add("the template takes no system message there, so it opens the next user turn")
            system_texts.append(message["content"])
            continue
        if system_texts and message["role"] == "user":
            message = message | {"content": "\n\n".join([*system_texts, message["content"]])}
        elif system_texts:
            merged.append({"role": "user", "content": "\n\n".join(system_texts)})
        merged.append(message)
        system_texts = []
    return merged


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the markers, preferring the longest."""
    return re.compile("|".join(map(re.escape, sorted(markers, key=lambda marker: (-len(marker), marker)))))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
