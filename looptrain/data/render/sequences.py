"""The sequences of a chat that fits its template: each trained answer after the prompt that it has."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from looptrain.data.formats.messages.turns import split_thinking
from looptrain.data.formats.records import Message
from looptrain.data.read.row import RowError
from looptrain.data.render.spans import MarkedText
from looptrain.data.render.template import REMEDY, Template, Tools, contains_calls, contains_text

_LONG_CHAT = 40  # messages. Rendering the whole chat again for each answer takes quadratic time.


class _Turn(NamedTuple):
    """What an answer adds to a sequence."""

    answer: str
    prompt: str  # all of it if the turn opens a sequence, and else what came since the answer before
    opens_sequence: bool


class ChatSequences:
    """Renders one chat, and raises a RowError if the template leaves any of it out."""

    def __init__(self, chat: list[Message], tools: Tools, template: Template, think: bool) -> None:
        self._chat, self._tools, self._template, self._think = chat, tools, template, think
        self._bare = [{key: value for key, value in message.items() if key != "train"} for message in chat]

    def whole(self, changes: set[str]) -> MarkedText:
        """The chat as one text, all of which is a target."""
        if len(self._chat) > 1 and self._chat[-1]["role"] == "assistant":
            text = "".join(self._last_turn(self._bare))
        else:
            text = self._template.render(self._bare, self._tools, think=self._think)
        _check_nothing_lost(text, self._chat, self._tools)
        if not all(contains_text(text, message.get("reasoning", "")) for message in self._chat):
            changes.add("the template leaves out the reasoning of earlier turns")
        return MarkedText(text, [(0, len(text))])

    def answers(self, max_length: int, count_tokens: Callable[[str], int]) -> list[MarkedText]:
        """Answers share a sequence as long as each prompt starts with the text so far.

        A template that rewrites earlier turns breaks that, and then a new sequence begins.
        """
        indices = [
            i for i, message in enumerate(self._chat) if message["role"] == "assistant" and message["train"]
        ]
        turns = None
        if len(self._chat) > _LONG_CHAT and indices:
            indices = self._within(indices, max_length, count_tokens)
            with suppress(RowError):  # a template may refuse a window of a chat that it takes whole
                turns = self._from_windows(indices)
        sequences: list[tuple[list[str], list[tuple[int, int]]]] = []
        for turn in turns or self._from_the_start(indices):
            sequences += [([], [])] * turn.opens_sequence
            pieces, spans = sequences[-1]
            start = (spans[-1][1] if spans else 0) + len(turn.prompt)
            pieces += turn.prompt, turn.answer
            spans.append((start, start + len(turn.answer)))
        return [MarkedText("".join(pieces), spans, follows_prompt=True) for pieces, spans in sequences]

    def _last_turn(self, messages: list[Message]) -> tuple[str, str]:
        return self._template.last_turn(messages, self._tools, think=self._think)

    def _checked_turn(self, index: int, checked: int) -> tuple[str, str]:
        """An answer's whole prompt and its text. The messages before `checked` have been checked already."""
        prompt, answer = self._last_turn(self._bare[: index + 1])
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
        """The same turns in linear time: each is rendered after only the chat's opening and the turn before.

        Each sequence is then compared with its last turn as rendered from the start. None if one differs.
        """
        opening = self._bare[: indices[0]]
        turns: list[_Turn] = []
        sequence: list[_Turn] = []
        for before, index in zip([-1, *indices], [*indices, None], strict=True):
            turn = self._in_window(opening, before, index) if sequence and index else None
            if turn is None and len(sequence) > 1:
                pieced = "".join(each.prompt + each.answer for each in sequence)
                if pieced != "".join(self._last_turn(self._bare[: before + 1])):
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
        text = "".join(self._last_turn([*opening, self._bare[before]]))
        prompt, answer = self._last_turn([*opening, *self._bare[before : index + 1]])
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
            prompt = self._template.render(self._bare[:index], self._tools, prompt=True, think=self._think)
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
            raise RowError(f"the chat template leaves out an answer's {what}. {REMEDY}")


def _check_nothing_lost(rendered: str, context: list[Message], tools: Tools) -> None:
    """Raise a RowError if the template left a message or a tool out of `rendered`."""
    position = 0  # each search goes on from the message before, so that a long chat is gone through once
    for message in context:
        text = split_thinking(message["content"])[1] if message["role"] == "assistant" else message["content"]
        if (found := rendered.find(text.strip(), position)) >= 0:
            position = found
        elif not contains_text(rendered, text) and "tool_calls" not in message:
            raise RowError(f"the chat template leaves out a message of the {message['role']}. {REMEDY}")
    if not all(tool["function"]["name"] in rendered for tool in tools or ()):
        raise RowError(f"the chat template leaves out a tool. {REMEDY}")
