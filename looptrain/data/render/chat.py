"""From a chat to text, with the span of each answer that is trained."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from looptrain.data.formats.records import ChatRecord, Message, weight_of
from looptrain.data.formats.turns import split_thinking
from looptrain.data.read.row import RowError
from looptrain.data.render.preamble import AdaptedChat, join_repeated_roles
from looptrain.data.render.rows import Adaptation, Change
from looptrain.data.render.spans import MarkedText, Span
from looptrain.data.render.template import Tools, UnsupportedChat, contains_calls, contains_text
from looptrain.data.render.tokenizer import ENDS_OF_TEXT, ENDS_OF_TURN, RenderSettings, without_end_tokens

# A special token inside a message, such as <|im_end|>, must not end the turn. While the template runs, its
# first character is swapped for a placeholder from this Unicode block (cuneiform numbers), unused in chats.
_FIRST_PLACEHOLDER = 0x12400
IS_RESULT = "is_result"  # marks a user's message that an environment wrote, to be escaped as a tool's is
_LONG_CHAT = 40  # In messages. Rendering the whole chat again for each answer takes quadratic time.


class ChatRenderer:
    """Renders chats, adapting them where the template lacks a feature such as system messages or tools."""

    def __init__(self, settings: RenderSettings, train_on: str) -> None:
        tokenizer, template, added_tokens = settings.tokenizer, settings.template, settings.added_tokens
        self._template, self._train_on, self._max_length = template, train_on, settings.max_length
        self._count_tokens = settings.span_tokenizer.count
        self._checks_system = settings.stored_format != 1  # format 1 must keep its tokens
        ends = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} - {None}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        turn_markers = (template.turn_markers | ends) - {"<think>", "</think>"}
        self._image_token = ""
        if processor := settings.processor:  # in a text, these would pass for an image
            self._image_token = processor.token
            turn_markers |= {processor.token, tokenizer.convert_ids_to_tokens(processor.placeholder_id)}
        any_markers = turn_markers | (special - {"<think>", "</think>", *added_tokens})
        # In user and tool messages every special token is escaped. System prompts and answers may use
        # special tokens on purpose, so there only those that start or end a turn are escaped.
        self._turn_markers, self._all_markers = _any_of(turn_markers), _any_of(any_markers)
        result_markers = any_markers | template.result_markers
        self._markers_by_role = {"user": self._all_markers, "tool": _any_of(result_markers)}
        initials = sorted({marker[0] for marker in result_markers})
        self._hide = {initial: chr(_FIRST_PLACEHOLDER + index) for index, initial in enumerate(initials)}
        self._bos, self._endings = tokenizer.bos_token or "", (*template.stops, tokenizer.eos_token)
        self._foreign_endings = tuple(end for end in ENDS_OF_TEXT + ENDS_OF_TURN if end not in added_tokens)

    def render(self, record: ChatRecord) -> tuple[list[MarkedText], set[str]]:
        """Return the chat's sequences, and the changes that were made to it."""
        try:
            return self._render(record)
        except RowError:
            # These repairs are made only to a chat that the template refuses as it is.
            for repair, change in (
                (_with_thinking_opened, Change.THINKING_OPENED),
                (join_repeated_roles, Adaptation.REPEATS_JOINED),
            ):
                if (messages := repair(record.messages)) != record.messages:
                    texts, changes = self.render(replace(record, messages=messages))
                    return texts, changes | {change}
            raise

    def _render(self, record: ChatRecord) -> tuple[list[MarkedText], set[str]]:
        changes: set[str] = set()
        hidden: dict[str, str] = {}  # the character that each placeholder stands for
        messages = [{"role": "system", "content": record.system}] if record.system else []
        messages += [dict(message) for message in record.messages]
        weights = self._take_weights(messages, changes)
        if not (any(weights) or self._train_on == "all"):
            return [], changes
        messages[0]["content"] = messages[0]["content"].removeprefix(self._bos)
        for index, message in enumerate(messages):
            role = "tool" if message.pop(IS_RESULT, False) else message["role"]
            markers = self._markers_by_role.get(role, self._turn_markers)
            if len(message) > 2 or markers.search(message["content"]):  # most need no escaping, which is slow
                messages[index] = self._escape(message, markers, hidden)
        template = self._template
        if variables := record.template_kwargs:
            template = template.with_variables(self._escape(variables, self._turn_markers, hidden))
            if not variables.keys() <= template.words:
                changes.add(Change.UNREAD_VARIABLE)
        if record.images:
            texts_by_hash = {digest: text for digest, (_, text) in record.images.items()}
            template = template.with_images(self._image_token, texts_by_hash)
        tools = record.tools and self._escape(record.tools, self._turn_markers, hidden)
        chat = AdaptedChat(messages, weights, tools, template, changes)
        chat.adapt_reasoning()
        chat.think |= record.other_side_reasons and template.needs_thinking_flag
        if record.documents:
            chat.add_documents(self._escape(record.documents, self._all_markers, hidden))
        chat.adapt_tools()
        texts = self._texts_with_system(chat)
        if hidden:
            changes.add(Change.SPECIAL_TOKEN_ESCAPED)
            texts = [_unescaped(text, hidden) for text in texts]
        return texts, changes

    def _take_weights(self, messages: list[Message], changes: set[str]) -> list[float]:
        """Return each answer's weight, or 0 if it is not trained. The messages lose their weights."""
        weights = []
        for message in messages:
            weight = weight_of(message) if message["role"] == "assistant" else None
            message.pop("train", None)
            message.pop("weight", None)
            if weight is None:
                continue
            # The template adds the end-of-turn token, so remove any that the data already has.
            text = without_end_tokens(
                message["content"], self._endings, self._foreign_endings, is_answer=True
            )
            if text != message["content"]:
                changes.add(Change.END_TOKEN_REMOVED)
                message["content"] = text
            is_empty = not (text.strip() or "tool_calls" in message or "reasoning" in message)
            if weight and (is_empty or message is messages[0]):
                changes.add(Change.UNTRAINABLE_ANSWER)
                weight = 0
            weights.append(weight)
        if self._train_on == "all":
            if not set(weights) <= {0, 1}:
                raise RowError(
                    'a turn has a weight, which data.train_on = "all" cannot use. Remove one of them'
                )
        elif any(weights) and messages[-1]["role"] == "user":
            changes.add(Change.UNANSWERED_PROMPT)
        if self._train_on == "last":
            for index in [index for index, weight in enumerate(weights) if weight][:-1]:
                weights[index] = 0
        return weights

    def _escape(self, value: Any, markers: re.Pattern[str], hidden: dict[str, str]) -> Any:
        """Hide the markers in a value's strings, and add each placeholder that is used to `hidden`."""

        def hide(found: re.Match[str]) -> str:
            initial = found[0][0]
            hidden[self._hide[initial]] = initial
            return self._hide[initial] + found[0][1:]

        if isinstance(value, dict):
            return {key: self._escape(item, markers, hidden) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item, markers, hidden) for item in value]
        return markers.sub(hide, value) if isinstance(value, str) else value

    def _texts_with_system(self, chat: AdaptedChat) -> list[MarkedText]:
        """Render the chat, with its system messages moved into the user's if the template refuses them."""
        systems = [index for index, message in enumerate(chat.messages) if message["role"] == "system"]
        if not systems:
            return self._texts(chat)
        if chat.template.has_system:
            # Some templates accept a system message only at the start, or only in some chats.
            with suppress(RowError):
                return self._texts(chat)
            if systems == [0]:
                chat.changes.add(Adaptation.FIRST_SYSTEM_MERGED)
        chat.merge_system_into_user(keep_first=chat.template.has_system and systems != [0])
        return self._texts(chat)

    def _texts(self, chat: AdaptedChat) -> list[MarkedText]:
        if self._train_on == "all":
            return [_Sequences(chat).whole()]
        texts = _Sequences(chat).answers(self._max_length, self._count_tokens)
        # Mistral's template prints the system prompt only while the user has the last word.
        first = chat.messages[0]
        system = first["content"] if first["role"] == "system" and self._checks_system else ""
        if not all(contains_text(each.text, system) for each in texts[1:]):
            raise UnsupportedChat("the chat template leaves out a system message")
        return texts


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the markers, preferring the longest."""
    return re.compile("|".join(map(re.escape, sorted(markers, key=lambda marker: (-len(marker), marker)))))


def _unescaped(text: MarkedText, hidden: dict[str, str]) -> MarkedText:
    """Put the hidden markers back, and record where they are so that they are tokenized as plain text."""
    positions = [found.start() for found in re.finditer(f"[{''.join(hidden)}]", text.text)]
    return replace(text, text=text.text.translate(str.maketrans(hidden)), literal_markers=positions)


def _with_thinking_opened(messages: list[Message]) -> list[Message]:
    """Add the <think> that an answer lacks. It was in the prompt of the model that wrote the answer."""

    def lacks_it(message: Message) -> bool:
        return message["role"] == "assistant" and "</think>" in message["content"].partition("<think>")[0]

    return [m | {"content": f"<think>\n{m['content']}"} if lacks_it(m) else m for m in messages]


class _Turn(NamedTuple):
    """What an answer adds to a sequence."""

    answer: str
    prompt: str  # the whole prompt in a sequence's first turn; later, the text since the last answer
    opens_sequence: bool


class _Sequences:
    """Puts each trained answer after the prompt that it has at inference.

    Raises UnsupportedChat if the template leaves any of the chat out.
    """

    def __init__(self, chat: AdaptedChat) -> None:
        self._chat, self._tools, self._template = chat.messages, chat.tools, chat.template
        self._think, self._weights, self._changes = chat.think, chat.weights, chat.changes

    def whole(self) -> MarkedText:
        """The chat as one text, all of which is a target."""
        if len(self._chat) > 1 and self._chat[-1]["role"] == "assistant":
            text = "".join(self._last_turn(self._chat))
        else:
            text = self._template.render(self._chat, self._tools, think=self._think)
        _check_nothing_lost(text, self._chat, self._tools)
        if not all(contains_text(text, message.get("reasoning", "")) for message in self._chat):
            self._changes.add(Change.EARLIER_REASONING_LOST)
        return MarkedText(text, [Span(0, len(text))])

    def answers(self, max_length: int, count_tokens: Callable[[str], int]) -> list[MarkedText]:
        """Answers share a sequence as long as each prompt starts with the text so far.

        A template that rewrites earlier turns breaks that, and then a new sequence begins.
        """
        answers = (index for index, message in enumerate(self._chat) if message["role"] == "assistant")
        weights = {index: weight for index, weight in zip(answers, self._weights, strict=True) if weight}
        indices, turns = list(weights), None
        if len(self._chat) > _LONG_CHAT and indices:
            indices = self._within(indices, max_length, count_tokens)
            with suppress(RowError):  # a template may refuse a window of a chat that it takes whole
                turns = self._from_windows(indices)
        sequences: list[tuple[list[str], list[Span]]] = []
        for index, turn in zip(indices, turns or self._from_the_start(indices), strict=True):
            if turn.opens_sequence:
                sequences.append(([], []))
            pieces, spans = sequences[-1]
            start = (spans[-1].end if spans else 0) + len(turn.prompt)
            pieces += turn.prompt, turn.answer
            spans.append(Span(start, start + len(turn.answer), weights[index]))
        return [MarkedText("".join(pieces), spans, follows_prompt=True) for pieces, spans in sequences]

    def _last_turn(self, messages: list[Message]) -> tuple[str, str]:
        return self._template.last_turn(messages, self._tools, think=self._think)

    def _checked_turn(self, index: int, checked: int) -> tuple[str, str]:
        """An answer's whole prompt and its text. The messages before `checked` have been checked already."""
        prompt, answer = self._last_turn(self._chat[: index + 1])
        _check_nothing_lost(prompt, self._chat[checked:index], self._tools)
        _check_answer(answer, self._chat[index])
        return prompt, answer

    def _from_the_start(self, indices: list[int]) -> Iterator[_Turn]:
        text, checked = None, 0
        for index in indices:
            prompt, answer = self._checked_turn(index, checked)
            continues = text is not None and prompt.startswith(text)
            yield _Turn(answer, prompt[len(text or "") :] if continues else prompt, not continues)
            text, checked = prompt + answer, index + 1

    def _from_windows(self, indices: list[int]) -> list[_Turn] | None:
        """Render the turns in linear time, each after only the chat's opening and the turn before it.

        Each sequence is then compared with its last turn as rendered from the start. None if one differs.
        """
        opening = self._chat[: indices[0]]
        turns: list[_Turn] = []
        sequence: list[_Turn] = []
        for before, index in zip([-1, *indices], [*indices, None], strict=True):
            turn = self._in_window(opening, before, index) if sequence and index else None
            if turn is None and len(sequence) > 1:
                pieced = "".join(each.prompt + each.answer for each in sequence)
                if pieced != "".join(self._last_turn(self._chat[: before + 1])):
                    return None
            if turn is None and index:
                prompt, answer = self._checked_turn(index, before + 1)
                turn, sequence = _Turn(answer, prompt, True), []
            if turn:
                sequence.append(turn)
                turns.append(turn)
        return turns

    def _in_window(self, opening: list[Message], before: int, index: int) -> _Turn | None:
        """The turn that continues from the answer at `before`, or None if the template rewrites that."""
        text = "".join(self._last_turn([*opening, self._chat[before]]))
        prompt, answer = self._last_turn([*opening, *self._chat[before : index + 1]])
        if not prompt.startswith(text):
            return None
        _check_nothing_lost(prompt, self._chat[before + 1 : index], self._tools)
        _check_answer(answer, self._chat[index])
        return _Turn(answer, prompt[len(text) :], False)

    def _within(self, indices: list[int], max_length: int, count_tokens: Callable[[str], int]) -> list[int]:
        """Leave out answers that are sure to be cut away, but keep the last, which gives the row's length."""
        last_question = max(
            (i for i, message in enumerate(self._chat) if message["role"] == "user"), default=0
        )
        next_check = _LONG_CHAT // 2
        for position, index in enumerate(indices[:-1]):
            # A later question can shorten the prompt: many templates then drop the reasoning of each call.
            if index < next_check or (index < last_question and self._chat[index - 1]["role"] != "user"):
                continue
            prompt = self._template.render(self._chat[:index], self._tools, prompt=True, think=self._think)
            if count_tokens(prompt[: 32 * max_length]) > 1.1 * max_length + 64:
                return [*indices[:position], indices[-1]]
            next_check = index * 3 // 2
        return indices


def _check_answer(rendered: str, message: Message) -> None:
    for what, kept in (
        ("text", contains_text(rendered, message["content"])),
        ("reasoning", contains_text(rendered, message.get("reasoning", ""))),
        ("tool calls", "tool_calls" not in message or contains_calls(rendered, message["tool_calls"])),
    ):
        if not kept:
            raise UnsupportedChat(f"the chat template leaves out an answer's {what}")


def _check_nothing_lost(rendered: str, context: list[Message], tools: Tools) -> None:
    """Refuse the chat if the template left a message or a tool out of `rendered`."""
    position = 0  # each search goes on from the message before, so that a long chat is gone through once
    for message in context:
        text = split_thinking(message["content"])[1] if message["role"] == "assistant" else message["content"]
        if (found := rendered.find(text.strip(), position)) >= 0:
            position = found
        elif not contains_text(rendered, text) and "tool_calls" not in message:
            raise UnsupportedChat(f"the chat template leaves out a message with the role {message['role']}")
    if not all(tool["function"]["name"] in rendered for tool in tools or ()):
        raise UnsupportedChat("the chat template leaves out a tool")
