"""Prompts for a trained model, built by the renderer that built its training rows."""

from os.path import commonprefix

from looptrain.config.schema import SourceConfig, SystemByColumn
from looptrain.data.records import Record
from looptrain.data.render.renderer import Renderer, Rendering
from looptrain.data.render.template import Template
from looptrain.data.render.tokenizer import added_bos, plain_template
from looptrain.data.store.cache import Facts
from looptrain.errors import InputError
from looptrain.inference.result import Result

_UNCUT = 2**20  # tokens
# How an answer begins, with a space or with reasoning, can change its prompt: the separator, or a switch
# in the template. The one that makes a prompt most like the trained ones is used.
_ANSWERS = [{"content": " a"}, {"content": "a"}, {"content": "a", "reasoning": "b"}]


class Prompter:
    def __init__(self, result: Result, trained: list[list[int]]) -> None:
        """`trained` are some of the run's own prompts."""
        self.prompting, self.is_chat = result.prompting, result.prompting.style == "chat"
        configured = result.config.data.system
        self.system = self.prompting.system or (
            configured.default if isinstance(configured, SystemByColumn) else None
        )
        self._tokenizer = tokenizer = result.tokenizer
        tokenizer.chat_template = tokenizer.chat_template or plain_template(tokenizer)
        rendering = Rendering(result.config, tokenizer, Template(tokenizer), self.is_chat, _UNCUT)
        source = SourceConfig(
            path="prompt", train_on="last", separator=self.prompting.separator, bad_rows="skip"
        )
        self._facts = Facts()
        self._renderer = Renderer(rendering, source, self._facts)

        def likeness(answer: dict[str, str]) -> int:
            mine = tokenizer.decode(self._before(answer, ["Z"], None))
            theirs = map(tokenizer.decode, trained)
            return sum(
                len(commonprefix([mine, text])) + len(commonprefix([mine[::-1], text[::-1]]))
                for text in theirs
            )

        self._answer = max(_ANSWERS if self.is_chat else _ANSWERS[:2], key=likeness)

    def tokens(self, turns: list[str], system: str | None = None) -> list[int]:
        """`turns` alternate between the user and the assistant. `system` replaces the trained one."""
        return self._before(self._answer, turns, system)

    def _before(self, answer: dict[str, str], turns: list[str], system: str | None) -> list[int]:
        """Render the turns as a training row, and keep the tokens that come before its last answer."""
        if self.prompting.style == "text":
            return list(
                self._tokenizer.encode(added_bos(self._tokenizer) + turns[-1], add_special_tokens=False)
            )
        messages = [
            *conversation(turns if self.is_chat else turns[-1:], None),
            {"role": "assistant"} | answer,
        ]
        record = Record(
            place="The message",
            messages=messages,
            system=self.system if system is None else system,
            is_pair=True,
        )
        self._facts.first_error = None
        [row] = self._renderer.rows(iter([record]))
        if not row.examples:
            raise InputError(self._facts.first_error or "The message is too long. Shorten it.")
        example = row.examples[-1]
        return list(example.input_ids[: example.is_target.argmax()].tolist())


def conversation(turns: list[str], system: str | None) -> list[dict[str, str]]:
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]
    return [{"role": "system", "content": system}, *messages] if system else messages
