"""Prompts for a trained model, built by the renderer that built its training rows."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from os.path import commonprefix
from typing import Any

from looptrain.config.schema import DataConfig, SourceSettings, SystemByColumn
from looptrain.data.formats.messages.tools import with_call_ids
from looptrain.data.formats.records import (
    ChatRecord,
    DroppedRecord,
    ErrorRecord,
    Message,
    PairRecord,
    Record,
    TextRecord,
    TokensRecord,
)
from looptrain.data.prompting import Prompting
from looptrain.data.render.renderer import Renderer, RenderSettings
from looptrain.data.render.spans import added_bos
from looptrain.data.render.template import PROBE_TOOLS, Template, Tools
from looptrain.data.render.tokenizer import plain_template
from looptrain.errors import InputError
from looptrain.runs.result import TrainedFormat

_MAX_TOKENS = 2**20  # high enough that no prompt is cut
# A prompt can depend on how its answer starts: a leading space removes the separator, and reasoning can
# turn on the template's thinking mode. Each of these is tried, to find the one that training used.
_DUMMY_ANSWERS = [{"content": " a"}, {"content": "a"}, {"content": "a", "reasoning": "b"}]


class Prompter:
    """Builds the token ids of a prompt in the same way as the prompts that the model was trained on."""

    def __init__(self, result: TrainedFormat, trained: list[list[int]]) -> None:
        """`trained` holds the token ids of a few prompts from the run, to compare with."""
        self.prompting, self.is_chat = result.prompting, result.prompting.style == "chat"
        configured = result.config.data.system
        self.system = self.prompting.system or (
            configured.default if isinstance(configured, SystemByColumn) else None
        )
        self.tokenizer = tokenizer = result.tokenizer
        tokenizer.chat_template = tokenizer.chat_template or plain_template(tokenizer)
        self.template = Template(tokenizer, self.prompting.template_kwargs)
        settings = RenderSettings(
            tokenizer,
            self.template,
            result.config.model.added_tokens,
            _MAX_TOKENS,
            pairs_are_chats=self.is_chat,
        )
        source = SourceSettings(train_on="last", separator=self.prompting.separator, bad_rows="skip")
        self._renderer = Renderer(settings, source)

        def similarity(answer: dict[str, str]) -> int:
            """How many characters at the start and end of this answer's prompt match the trained prompts."""
            mine = []
            for system, tools in (
                product((None, "Z"), (None, PROBE_TOOLS)) if self.is_chat else [(None, None)]
            ):
                with suppress(InputError):  # a template may refuse these
                    ids = self._prompt_before(answer, conversation(["Z"], None), system, tools)
                    mine.append(tokenizer.decode(ids))
            theirs = map(tokenizer.decode, trained)
            return sum(max((_shared_ends(own, text) for own in mine), default=0) for text in theirs)

        self._answer = max(_DUMMY_ANSWERS if self.is_chat else _DUMMY_ANSWERS[:2], key=similarity)

    def tokens(self, turns: list[str], system: str | None = None) -> list[int]:
        """Build the prompt for `turns`, which alternate between the user and the assistant.

        `system` replaces the system prompt that was used in training.
        """
        return self.chat_tokens(conversation(turns, None), system)

    def chat_tokens(
        self, messages: list[Message], system: str | None = None, tools: Tools = None
    ) -> list[int]:
        """Build the prompt for messages that may hold reasoning, tool calls and their results."""
        return self._prompt_before(self._answer, messages, system, tools)

    def record_tokens(self, record: Record) -> list[int]:
        """Build the prompt for a row's last answer. If it has that answer already, it is left out."""
        match record:
            case ChatRecord(messages=messages):
                asked = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
                if asked:
                    inputs = {"documents": record.documents, "template_kwargs": record.template_kwargs}
                    return self._prompt_before(self._answer, asked, record.system, record.tools, **inputs)
            case TextRecord(segments=segments):
                return self.tokens(["".join(text for text, _ in _before_last_answer(segments))])
            case TokensRecord(sequences=[*_, (ids, is_target)]) if ids:
                return [token for token, _ in _before_last_answer(list(zip(ids, is_target, strict=True)))]
            case DroppedRecord(reason=problem) | ErrorRecord(problem=problem):
                raise InputError(f"{problem}.")
        raise InputError("it has no prompt.")

    def _prompt_before(
        self, answer: dict[str, str], messages: list[Message], system: str | None, tools: Tools, **inputs: Any
    ) -> list[int]:
        """Render the messages as a training row, and keep the tokens that come before its last answer."""
        if self.prompting.style == "text":
            text = added_bos(self.tokenizer) + messages[-1]["content"]
            return list(self.tokenizer.encode(text, add_special_tokens=False))
        record = PairRecord(
            [*with_call_ids(messages if self.is_chat else messages[-1:]), {"role": "assistant"} | answer],
            tools or [],
            system=self.system if system is None else system,
            place="The message",
            **inputs,
        )
        row = self._renderer.row(record)
        if not row.examples:
            raise InputError(row.error or "The message is too long. Shorten it.")
        example = row.examples[-1]
        return list(example.input_ids[: example.is_target.argmax()].tolist())


def refuse_unfillable_form(data: DataConfig, prompting: Prompting, remedy: str) -> None:
    """Refuse a bare message, where every trained prompt had a form that one message cannot fill."""
    forms = [source.prompt for source in data.all_sources()]
    if all(forms) and not prompting.form:
        raise InputError(
            f"This model learnt prompts of the form {' or '.join(map(repr, dict.fromkeys(forms)))}, which "
            f"looptrain cannot fill in from one message. {remedy}"
        )


def record_in_form(record: Record, prompting: Prompting) -> Record:
    """A bare text or chat, with each of the user's messages put into the trained form."""
    match record:
        case ChatRecord(messages=messages):
            return replace(record, messages=prompting.messages_in_form(messages))
        case TextRecord(segments=[(text, is_target)]):
            return replace(record, segments=[(prompting.in_form(text), is_target)])
    return record


def _before_last_answer(pieces: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
    """Cut off the targets at the end. Where all pieces are targets, all are the prompt."""
    last = max((index for index, (_, is_target) in enumerate(pieces) if not is_target), default=0)
    is_all_text = last == 0 and (pieces[0][1] or isinstance(pieces[0][0], int))
    return pieces if is_all_text else pieces[: last + 1]


def _shared_ends(first: str, second: str) -> int:
    return len(commonprefix([first, second])) + len(commonprefix([first[::-1], second[::-1]]))


def conversation(turns: list[str], system: str | None) -> list[Message]:
    """Turn alternating user and assistant texts into messages."""
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]
    return [{"role": "system", "content": system}, *messages] if system else messages
