"""From a conversation to text, with the span of each answer that is trained."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from looptrain.data.formats.records import ChatRecord, Message
from looptrain.data.read.row import RowError
from looptrain.data.render import adaptations
from looptrain.data.render.sequences import ChatSequences
from looptrain.data.render.spans import MarkedText, SpanTokenizer
from looptrain.data.render.template import REMEDY, Template, Tools, contains_text
from looptrain.data.render.terminators import (
    ENDS_OF_TEXT,
    ENDS_OF_TURN,
    REMOVED_TERMINATOR,
    without_terminators,
)

# A special token inside a message, such as <|im_end|>, must not end the turn. While the template runs, its
# first character is swapped for a placeholder from this Unicode block (cuneiform numbers), unused in chats.
_FIRST_PLACEHOLDER = 0x12400
_PLAIN_KEYS = frozenset(("role", "content", "train"))
# These are made only to a chat that the template refuses as it is.
_REPAIRS = (
    (adaptations.open_thinking, adaptations.THINKING_OPENED),
    (adaptations.join_repeated_roles, adaptations.REPEATS_JOINED),
)


class ChatRenderer:
    """Renders chats, adapting them where the template lacks a feature such as system messages or tools."""

    def __init__(
        self,
        tokenizer: Any,
        template: Template,
        added_tokens: list[str],
        spans: SpanTokenizer,
        max_length: int,
        stored_format: int | None,
    ) -> None:
        self._checks_system = stored_format != 1  # a run that began in format 1 needs the tokens that it had
        self._template, self._spans, self._max_length = template, spans, max_length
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
        self._foreign_endings = tuple(end for end in ENDS_OF_TEXT + ENDS_OF_TURN if end not in added_tokens)

    def variables_of(self, record: ChatRecord) -> dict[str, Any]:
        """The variables that the template gets for this chat, and reads."""
        own = {name: value for name, value in record.template_kwargs.items() if name in self._template.words}
        return self._template.variables | own

    def render(self, record: ChatRecord, train_on: str) -> tuple[list[MarkedText], set[str]]:
        """Return the chat's sequences, and a phrase for each change that was made to it."""
        try:
            return self._render(record, train_on)
        except RowError as error:
            for repair, change in _REPAIRS:
                if (messages := repair(record.messages)) != record.messages:
                    texts, changes = self.render(replace(record, messages=messages), train_on)
                    return texts, changes | {change}
            raise _with_likely_cause(error, record.messages) from None

    def _render(self, record: ChatRecord, train_on: str) -> tuple[list[MarkedText], set[str]]:
        changes: set[str] = set()
        chat = [{"role": "system", "content": record.system}] if record.system else []
        chat += [dict(message) for message in record.messages]
        trained = self._choose_answers(chat, train_on, changes)
        if not (trained or train_on == "all"):
            return [], changes
        placeholders: set[str] = set()
        chat[0]["content"] = chat[0]["content"].removeprefix(self._bos)
        for index, message in enumerate(chat):
            markers = self._all_markers if message["role"] in ("user", "tool") else self._turn_markers
            if not message.keys() <= _PLAIN_KEYS or markers.search(message["content"]):
                chat[index] = self._escape(message, markers, placeholders)
        tools = self._escape(record.tools, self._turn_markers, placeholders)
        template = self._template
        if record.template_kwargs:
            template = template.with_variables(
                self._escape(record.template_kwargs, self._turn_markers, placeholders)
            )
            if not record.template_kwargs.keys() <= template.words:
                changes.add("chat_template_kwargs has a variable that the template does not read")
        think = adaptations.adapt_reasoning(chat, template, changes)
        think |= record.rival_reasons and template.needs_thinking_flag
        if documents := self._escape(record.documents, self._all_markers, placeholders):
            with_documents = template.with_documents(documents, chat, tools)
            chat = chat if with_documents else adaptations.list_documents(chat, documents, changes)
            template = with_documents or template
        chat, tools = adaptations.adapt_tools(chat, tools, template, changes)
        texts = self._texts(chat, tools, template, think, train_on, changes)
        if placeholders:
            changes.add("a special token inside a message was kept as plain text")
            texts = [self._unescape(text, placeholders) for text in texts]
        return texts, changes

    def _choose_answers(self, chat: list[Message], train_on: str, changes: set[str]) -> bool:
        """Set `train` on each answer to whether it is a target, and return whether any is."""
        answers = [message for message in chat if message["role"] == "assistant"]
        for message in answers:
            # The template adds the end-of-turn token, so remove any that the data already has.
            text = without_terminators(
                message["content"], self._endings, self._foreign_endings, is_answer=True
            )
            if text != message["content"]:
                changes.add(REMOVED_TERMINATOR)
                message["content"] = text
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

    def _texts(
        self,
        chat: list[Message],
        tools: Tools,
        template: Template,
        think: bool,
        train_on: str,
        changes: set[str],
    ) -> list[MarkedText]:
        """Render the chat, with its system messages moved into the user's if the template refuses them."""

        def rendered(chat: list[Message]) -> list[MarkedText]:
            sequences = ChatSequences(chat, tools, template, think)
            if train_on == "all":
                return [sequences.whole(changes)]
            texts = sequences.answers(self._max_length, self._spans.count)
            # Mistral's template prints the system prompt only while the user has the last word.
            system = chat[0]["content"] if chat[0]["role"] == "system" and self._checks_system else ""
            if not all(contains_text(each.text, system) for each in texts[1:]):
                raise RowError(f"the chat template leaves out a message of the system. {REMEDY}")
            return texts

        if not template.has_system:
            return rendered(adaptations.merge_system_into_user(chat, changes))
        try:
            return rendered(chat)
        except RowError:
            # Some templates accept a system message only at the start, or only in some chats. Try without.
            if not any(message["role"] == "system" for message in chat):
                raise
        first = chat[:1] if any(message["role"] == "system" for message in chat[1:]) else []
        if not first:
            changes.add(adaptations.FIRST_SYSTEM_FOLDED)
        return rendered(first + adaptations.merge_system_into_user(chat[len(first) :], changes))


def _with_likely_cause(error: RowError, messages: list[Message]) -> RowError:
    """Add what is unusual about the order of roles, since a template's own error seldom says where."""
    roles = [message["role"] for message in messages if message["role"] != "system"]
    repeated = next((first for first, second in pairwise(roles) if first == second != "tool"), None)
    if "rejects it" not in str(error) or not (repeated or roles[:1] != ["user"]):
        return error
    cause = (
        f"two messages of the {repeated} in a row" if repeated else "no message of the user's at its start"
    )
    return RowError(str(error).replace(REMEDY, f"The chat has {cause}. {REMEDY}"))


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the markers, preferring the longest."""
    return re.compile("|".join(map(re.escape, sorted(markers, key=lambda marker: (-len(marker), marker)))))
