"""Prompts for a trained model, built by the renderer that built its training rows."""

from os.path import commonprefix

from looptrain.config.schema import SourceSettings, SystemByColumn
from looptrain.data.formats.records import PairRecord
from looptrain.data.render.renderer import Renderer, RenderSettings
from looptrain.data.render.template import Template
from looptrain.data.render.tokenizer import added_bos, plain_template
from looptrain.errors import InputError
from looptrain.inference.result import Result

_MAX_TOKENS = 2**20  # high enough that no prompt is cut
# A prompt can depend on how its answer starts: a leading space removes the separator, and reasoning can
# turn on the template's thinking mode. Each of these is tried, to find the one that training used.
_DUMMY_ANSWERS = [{"content": " a"}, {"content": "a"}, {"content": "a", "reasoning": "b"}]


class Prompter:
    """Builds the token ids of a prompt in the same way as the prompts that the model was trained on."""

    def __init__(self, result: Result, trained: list[list[int]]) -> None:
        """`trained` holds the token ids of a few prompts from the run, to compare with."""
        self.prompting, self.is_chat = result.prompting, result.prompting.style == "chat"
        configured = result.config.data.system
        self.system = self.prompting.system or (
            configured.default if isinstance(configured, SystemByColumn) else None
        )
        self._tokenizer = tokenizer = result.tokenizer
        tokenizer.chat_template = tokenizer.chat_template or plain_template(tokenizer)
        settings = RenderSettings(
            tokenizer,
            Template(tokenizer),
            result.config.model.added_tokens,
            _MAX_TOKENS,
            pairs_are_chats=self.is_chat,
        )
        source = SourceSettings(train_on="last", separator=self.prompting.separator, bad_rows="skip")
        self._renderer = Renderer(settings, source)

        def similarity(answer: dict[str, str]) -> int:
            """How many characters at the start and end of this answer's prompt match the trained prompts."""
            mine = tokenizer.decode(self._prompt_before(answer, ["Z"], None))
            theirs = map(tokenizer.decode, trained)
            return sum(
                len(commonprefix([mine, text])) + len(commonprefix([mine[::-1], text[::-1]]))
                for text in theirs
            )

        self._answer = max(_DUMMY_ANSWERS if self.is_chat else _DUMMY_ANSWERS[:2], key=similarity)

    def tokens(self, turns: list[str], system: str | None = None) -> list[int]:
        """Build the prompt for `turns`, which alternate between the user and the assistant.

        `system` replaces the system prompt that was used in training.
        """
        return self._prompt_before(self._answer, turns, system)

    def _prompt_before(self, answer: dict[str, str], turns: list[str], system: str | None) -> list[int]:
        """Render the turns as a training row, and keep the tokens that come before its last answer."""
        if self.prompting.style == "text":
            return list(
                self._tokenizer.encode(added_bos(self._tokenizer) + turns[-1], add_special_tokens=False)
            )
        messages = [
            *conversation(turns if self.is_chat else turns[-1:], None),
            {"role": "assistant"} | answer,
        ]
        record = PairRecord(messages, system=self.system if system is None else system, place="The message")
        [row] = self._renderer.rows(iter([record]))
        if not row.examples:
            raise InputError(row.error or "The message is too long. Shorten it.")
        example = row.examples[-1]
        return list(example.input_ids[: example.is_target.argmax()].tolist())


def conversation(turns: list[str], system: str | None) -> list[dict[str, str]]:
    """Turn alternating user and assistant texts into messages."""
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]
    return [{"role": "system", "content": system}, *messages] if system else messages
