"""Prompts for a trained model, built by the renderer that built its training rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from looptrain.config.schema import DataConfig, SourceSettings, SystemByColumn
from looptrain.data.example import PlacedImages
from looptrain.data.formats.images import mark, references_of, with_marks_replaced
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
from looptrain.data.formats.tools import with_call_ids
from looptrain.data.prompting import Prompting
from looptrain.data.read.known_columns import named_paths
from looptrain.data.read.row import RowError
from looptrain.data.render.preamble import preamble_steps
from looptrain.data.render.processor import ImageProcessor
from looptrain.data.render.renderer import Renderer
from looptrain.data.render.template import Template, Tools
from looptrain.data.render.tokenizer import RenderSettings, added_bos, plain_template
from looptrain.errors import InputError
from looptrain.runs.result import TrainedFormat

_MAX_TOKENS = 2**20  # high enough that no prompt is cut


class Prompt(NamedTuple):
    tokens: list[int]
    images: PlacedImages = ()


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
        self._thinks = "thinking_on" in preamble_steps(tokenizer.get_chat_template())
        added_tokens = result.config.model.added_tokens
        self._settings = RenderSettings(
            tokenizer, self.template, added_tokens, _MAX_TOKENS, "drop", self.is_chat
        )
        self._source = SourceSettings(separator=self.prompting.separator)
        self._renderer = Renderer(self._settings, self._source, answer_start="a")
        if self.prompting.style == "completion":
            # Completions that start with a space got no newline before them. The trained prompts show which.
            own, *endings = (tokenizer.decode(ids)[-1:] for ids in (self.tokens(["Z"]), *trained))
            if endings.count(own) <= len(endings) / 2:
                self._renderer = Renderer(self._settings, self._source, answer_start=" a")

    @cached_property
    def answer_lead(self) -> str:
        """The white space that the chat template puts before every answer, as in `Assistant: Yes`."""
        if not self.is_chat:
            return ""
        example = self._renderer.row(ChatRecord(conversation(["Q", "Z"], None))).examples[-1]
        lead: str = self.tokenizer.decode(example.input_ids[example.is_target].tolist()).partition("Z")[0]
        return lead if lead.isspace() else ""

    def take_images(self, processor: ImageProcessor) -> None:
        """From now on, also build the prompts of records whose images have been opened."""
        self._renderer = Renderer(
            replace(self._settings, processor=processor), self._source, answer_start="a"
        )

    def tokens(self, turns: list[str], system: str | None = None) -> list[int]:
        """Build the prompt for `turns`, which alternate between the user and the assistant.

        `system` replaces the system prompt that was used in training.
        """
        return self.chat_tokens(conversation(turns, None), system)

    def chat_tokens(
        self, messages: list[Message], system: str | None = None, tools: Tools = None
    ) -> list[int]:
        """Build the prompt for messages that may hold reasoning, tool calls and their results."""
        return self.prompt(ChatRecord(messages, tools or [], system, is_prompt=True)).tokens

    def prompt(self, record: Record) -> Prompt:
        """Build the prompt for a row's last answer. If it has that answer already, it is left out."""
        match record:
            case ChatRecord(messages=[*asked, {"role": "assistant"}], is_prompt=False):
                return self.prompt(replace(record, messages=asked, is_prompt=True))
            case ChatRecord(messages=[*_, last]) if self.prompting.style == "text":
                text = added_bos(self.tokenizer) + last["content"]
                return Prompt(list(self.tokenizer.encode(text, add_special_tokens=False)))
            case ChatRecord(messages=[_, *_]):
                return self._rendered(record)
            case TextRecord(segments=segments):
                return Prompt(self.tokens(["".join(text for text, _ in _before_last_answer(segments))]))
            case TokensRecord(sequences=[*_, (ids, weights)]) if ids:
                return Prompt(
                    [token for token, _ in _before_last_answer(list(zip(ids, weights, strict=True)))]
                )
            case DroppedRecord(reason=problem) | ErrorRecord(problem=problem):
                raise InputError(f"{problem}.")
        raise InputError("it has no prompt.")

    def as_chat(self, record: Record) -> ChatRecord:
        """What `prompt` renders of a record, as the chat that an episode begins with."""
        if isinstance(record, ChatRecord) and record.messages:
            has_answer = record.messages[-1]["role"] == "assistant" and not record.is_prompt
            chat = replace(record, messages=record.messages[:-1]) if has_answer else record
        elif isinstance(record, TextRecord):
            asked = "".join(text for text, _ in _before_last_answer(record.segments))
            chat = ChatRecord(conversation([asked], None), place=record.place, row_json=record.row_json)
        else:
            self.prompt(record)  # raises if the record has no prompt of any kind
            raise InputError("it has tokens, and an episode needs a prompt or messages.")
        return replace(chat, system=self.system if chat.system is None else chat.system, is_prompt=True)

    def _rendered(self, chat: ChatRecord) -> Prompt:
        prompt = PairRecord(
            with_call_ids(chat.messages if self.is_chat else chat.messages[-1:]),
            chat.tools,
            self.system if chat.system is None else chat.system,
            chat.documents,
            chat.template_kwargs,
            other_side_reasons=self._thinks,
            is_prompt=True,
            images=chat.images,
        )
        try:
            row = self._renderer.row(prompt)
        except RowError as error:
            raise InputError(f"The message: {error}.") from None
        if not row.examples:
            raise InputError("The message is too long. Shorten it.")
        return Prompt(row.examples[-1].prompt.tolist(), row.examples[-1].images)


def refuse_unfillable_form(data: DataConfig, prompting: Prompting, remedy: str) -> None:
    """Refuse a plain message if the run's `data.prompt` needs more than one value."""
    forms = [source.prompt for source in data.all_sources()]
    if all(forms) and not prompting.form and not fixed_question(data):
        raise InputError(
            f"This model learnt prompts of the form {' or '.join(map(repr, dict.fromkeys(forms)))}, which "
            f"looptrain cannot fill in from one message. {remedy}"
        )


def fixed_question(data: DataConfig) -> str:
    """The run's `data.prompt` if it is the same text for every row, as it may be beside an image. Or ""."""
    first, *others = {source.prompt or "" for source in data.all_sources()}
    return "" if others or named_paths(first) else first


def record_in_form(record: Record, prompting: Prompting) -> Record:
    """A text or chat, with the run's `data.prompt` template applied to each user message."""
    match record:
        case ChatRecord(messages=messages) if prompting.form:
            texts = prompting.messages_in_form(with_marks_replaced(messages, lambda _: ""))
            images = ("".join(map(mark, references_of([each]))) for each in messages)  # before the form
            pairs = zip(texts, images, strict=True)
            return replace(
                record, messages=[each | {"content": marks + each["content"]} for each, marks in pairs]
            )
        case TextRecord(segments=[(text, is_target)]):
            return replace(record, segments=[(prompting.in_form(text), is_target)])
    return record


def _before_last_answer(pieces: Sequence[tuple[Any, float]]) -> Sequence[tuple[Any, float]]:
    """Remove the targets at the end. If every piece is a target, keep them all as the prompt."""
    last = max((index for index, (_, is_target) in enumerate(pieces) if not is_target), default=0)
    is_all_text = last == 0 and (pieces[0][1] or isinstance(pieces[0][0], int))
    return pieces if is_all_text else pieces[: last + 1]


def conversation(turns: list[str], system: str | None) -> list[Message]:
    """Turn alternating user and assistant texts into messages."""
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]
    return [{"role": "system", "content": system}, *messages] if system else messages
