"""From a conversation to text, with the span of each answer that is trained."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from looptrain.data.formats.messages import split_thinking
from looptrain.data.records import Message, Record, RowError
from looptrain.data.render.template import REMEDY, Template, Tools, holds, holds_calls

# While a row is rendered, a cuneiform numeral stands for the first character of each marker in its own text.
_STAND_INS = 0x12400
_LONG_CHAT = 200  # messages


@dataclass
class Text:
    """One sequence before it is tokenized."""

    text: str
    spans: list[tuple[int, int]]  # the targets
    follows_prompt: bool = False  # each span must start on the tokens that its prompt has by itself
    literals: list[int] = field(default_factory=list)  # where a marker's spelling is only text
    bos: list[int] = field(default_factory=list)  # as an id, since its spelling would change the next token
    characters_cut: int = 0


class ChatRenderer:
    def __init__(self, tokenizer: Any, template: Template, own_tokens: list[str], max_length: int) -> None:
        self._template, self._max_length = template, max_length
        ends = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} - {None}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        turn_markers = (template.turn_markers | ends) - {"<think>", "</think>"}
        any_markers = turn_markers | (special - {"<think>", "</think>", *own_tokens})
        # System prompts and answers are the author's, and may well use a model's special tokens.
        self._authored, self._foreign = _any_of(turn_markers), _any_of(any_markers)
        initials = sorted({marker[0] for marker in any_markers})
        self._hide = {initial: chr(_STAND_INS + index) for index, initial in enumerate(initials)}
        self._restore = {ord(stand_in): initial for initial, stand_in in self._hide.items()}
        self._bos, self._endings = tokenizer.bos_token or "", (*template.stops, tokenizer.eos_token)

    def render(self, record: Record, train_on: str) -> list[Text]:
        chat = [{"role": "system", "content": record.system}] if record.system else []
        chat += [dict(message) for message in record.messages]
        trained = self._choose_answers(chat, train_on, record.changes)
        if not (trained or train_on == "all"):
            return []
        marks: set[str] = set()
        chat[0]["content"] = chat[0]["content"].removeprefix(self._bos)
        chat = [
            self._defuse(m, self._foreign if m["role"] in ("user", "tool") else self._authored, marks)
            for m in chat
        ]
        tools = self._defuse(record.tools, self._authored, marks)
        think = self._place_reasoning(chat, record.changes)
        chat, tools = self._place_tools(chat, tools, record.changes)
        try:
            if not self._template.has_system:
                chat = _fold_system(chat, record.changes)
            texts = self._texts(chat, tools, think, train_on, record.changes)
        except RowError:
            if not any(message["role"] == "system" for message in chat):
                raise
            first = chat[:1] if any(message["role"] == "system" for message in chat[1:]) else []
            chat = first + _fold_system(chat[len(first) :], record.changes)
            texts = self._texts(chat, tools, think, train_on, record.changes)
        for text in texts if marks else ():
            record.changes.add("a special token's spelling inside a message was kept as plain text")
            text.literals = [found.start() for found in re.finditer(f"[{''.join(marks)}]", text.text)]
            text.text = text.text.translate({ord(mark): self._restore[ord(mark)] for mark in marks})
        return texts

    def _choose_answers(self, chat: list[Message], train_on: str, changes: set[str]) -> bool:
        """Leave `train` true on the answers that are targets, and say whether there are any."""
        answers = [message for message in chat if message["role"] == "assistant"]
        for message in answers:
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

    def _defuse(self, value: Any, markers: re.Pattern[str], marks: set[str]) -> Any:
        """Disguise the markers in a value's strings, so that neither template nor tokenizer obeys them."""

        def hide(found: re.Match[str]) -> str:
            marks.add(self._hide[found[0][0]])
            return self._hide[found[0][0]] + found[0][1:]

        if isinstance(value, str):
            return markers.sub(hide, value)
        if isinstance(value, dict):
            return {key: self._defuse(item, markers, marks) for key, item in value.items()}
        return [self._defuse(item, markers, marks) for item in value] if isinstance(value, list) else value

    def _place_reasoning(self, chat: list[Message], changes: set[str]) -> bool:
        """Put reasoning where the template reads it, and say whether the template must be asked to think."""
        reasons = False
        for message in (message for message in chat if message["role"] == "assistant"):
            inline, rest = split_thinking(message["content"])
            given = message.pop("reasoning", "").strip("\n")
            reasoning = "\n".join(dict.fromkeys(filter(None, (given, inline))))
            reasons |= bool(reasoning)
            if self._template.has_reasoning:
                message |= {"content": rest} | ({"reasoning": reasoning} if reasoning else {})
            elif given:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{rest}"
                changes.add("the template has no field for reasoning, so it was written inside <think> tags")
        if reasons and self._template.must_ask_to_think:
            changes.add("rendered with enable_thinking=True, which inference must pass too")
        return reasons and self._template.must_ask_to_think

    def _place_tools(
        self, chat: list[Message], tools: Tools, changes: set[str]
    ) -> tuple[list[Message], Tools]:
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
    ) -> list[Text]:
        """Answers share a sequence for as long as each prompt continues the text so far."""
        bare = [{key: value for key, value in message.items() if key != "train"} for message in chat]
        if train_on == "all":
            ends_in_answer = len(chat) > 1 and chat[-1]["role"] == "assistant"
            whole = (
                "".join(self._template.turn(bare, tools, think=think))
                if ends_in_answer
                else self._template.render(bare, tools, think=think)
            )
            _check(whole, chat, tools)
            if not all(holds(whole, message.get("reasoning", "")) for message in chat):
                changes.add("the template leaves out the reasoning of earlier turns")
            return [Text(whole, [(0, len(whole))])]
        texts: list[Text] = []
        checked, is_past_cut = 0, False
        answers = [
            index for index, message in enumerate(chat) if message["role"] == "assistant" and message["train"]
        ]
        for index in answers:
            if is_past_cut and index != answers[-1]:  # the last one tells the row's length
                continue
            message = chat[index]
            prompt, answer = self._template.turn(bare[: index + 1], tools, think=think)
            _check(prompt, chat[checked:index], tools)
            for what, kept in (
                ("text", holds(answer, message["content"])),
                ("reasoning", holds(answer, message.get("reasoning", ""))),
                ("tool calls", "tool_calls" not in message or holds_calls(answer, message["tool_calls"])),
            ):
                if not kept:
                    raise RowError(f"the chat template leaves out an answer's {what}. {REMEDY}")
            spans = texts.pop().spans if texts and prompt.startswith(texts[-1].text) else []
            texts.append(Text(prompt + answer, [*spans, (len(prompt), len(prompt) + len(answer))], True))
            checked = index + 1
            # Rendering each turn takes quadratic time, which a long chat need not spend beyond max_length.
            is_past_cut = index > _LONG_CHAT and len(prompt.split()) > 2 * self._max_length
        return texts


def _check(rendered: str, context: list[Message], tools: Tools) -> None:
    for message in context:
        is_answer = message["role"] == "assistant"
        text = split_thinking(message["content"])[1] if is_answer else message["content"]
        if not holds(rendered, text) and "tool_calls" not in message:
            raise RowError(f"the chat template leaves out a message of the {message['role']}. {REMEDY}")
    if not all(tool["function"]["name"] in rendered for tool in tools or ()):
        raise RowError(f"the chat template leaves out a tool. {REMEDY}")


def _fold_system(chat: list[Message], changes: set[str]) -> list[Message]:
    folded: list[Message] = []
    waiting: list[str] = []
    for message in chat:
        if message["role"] == "system":
            changes.add("the template takes no system message there, so it opens the next user turn")
            waiting.append(message["content"])
            continue
        if waiting and message["role"] == "user":
            message = message | {"content": "\n\n".join([*waiting, message["content"]])}
        elif waiting:
            folded.append({"role": "user", "content": "\n\n".join(waiting)})
        folded.append(message)
        waiting = []
    return folded


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=lambda marker: (-len(marker), marker)))))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
