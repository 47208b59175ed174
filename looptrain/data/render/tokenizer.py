"""The tokenizer: loading it with the chat template that the settings ask for, and its BOS and end tokens."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import try_to_load_from_cache

from looptrain.config.schema import ModelConfig
from looptrain.data.render.processor import ImageProcessor
from looptrain.data.render.spans import SpanTokenizer
from looptrain.data.render.template import Template
from looptrain.errors import InputError
from looptrain.storage.files import read_json
from looptrain.storage.hub import with_hub_retries

# Data that was made for another model often ends in that model's token.
ENDS_OF_TEXT = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
ENDS_OF_TURN = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<end_of_turn>",
    "<turn|>",
    "<|end|>",
    "<|return|>",
    "<|END_OF_TURN_TOKEN|>",
)
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message['role'] | capitalize + '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class RenderSettings:
    """The tokenizer, template and limits that all sources of a run are rendered with."""

    tokenizer: Any
    template: Template
    added_tokens: list[str]
    max_length: int
    too_long: Literal["truncate", "drop", "error"] = "truncate"
    pairs_are_chats: bool = True  # False joins a prompt and its completion as plain text
    block_length: int | None = None  # the block size for plain text, if `max_length` is "auto"
    stored_format: int | None = None  # a resumed run's format version, to get the same tokens again
    processor: ImageProcessor | None = None  # loaded once a row is found to have an image
    is_blind: bool = False  # the model is known to take no images
    tools: list[dict[str, Any]] | None = None  # an agent's, which every prompt lists; it may have none

    @cached_property
    def span_tokenizer(self) -> SpanTokenizer:
        return SpanTokenizer(self.tokenizer, self.max_length)

    @cached_property
    def tokenizer_digest(self) -> str:
        return hashlib.sha256(self.tokenizer.backend_tokenizer.to_str().encode()).hexdigest()

    @cached_property
    def chat_stop_ids(self) -> list[int]:
        """The tokens that end an answer in a chat: the template's own, then EOS."""
        added = self.tokenizer.get_added_vocab()
        ends = [added[stop] for stop in self.template.stops if stop in added]
        return list(dict.fromkeys([*ends, self.tokenizer.eos_token_id]))


def load_tokenizer(settings: ModelConfig, location: str) -> Any:
    """Load the tokenizer, with the added tokens and the chat template that `[model]` asks for."""
    from transformers import AutoTokenizer  # slow to import, and the workers import this module

    options = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    try:
        tokenizer = with_hub_retries(location, lambda: AutoTokenizer.from_pretrained(location, **options))
    except (OSError, ValueError, TypeError, ImportError) as error:
        why = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: the tokenizer of {settings.name} does not load ({why})") from None
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer("a", add_special_tokens=False).input_ids:
        raise InputError(f"model.name: {settings.name} has no tokenizer.json. Save its tokenizer beside it.")
    if tokenizer.eos_token is None:
        raise InputError(f"model.name: {settings.name} names no eos_token. Set one in tokenizer_config.json.")
    tokenizer.add_tokens(settings.added_tokens)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if settings.chat_template == "none":
        tokenizer.chat_template = None
    elif settings.chat_template == "auto":
        tokenizer.chat_template = tokenizer.chat_template or _processors_template(location, settings.revision)
    else:
        path = Path(settings.chat_template).expanduser()
        try:
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError):
            raise InputError(
                f"model.chat_template: cannot read {settings.chat_template}. "
                'Write "auto", "none" or the path of a .jinja file.'
            ) from None
    return tokenizer


def _processors_template(location: str, revision: str | None) -> str | None:
    """The template of a multimodal model that has it in its processor's file alone."""
    name = "chat_template.json"
    file = (
        Path(location, name)
        if Path(location).is_dir()
        else try_to_load_from_cache(location, name, revision=revision)
    )
    if not isinstance(file, str | Path) or not Path(file).is_file():
        return None
    try:
        return str(read_json(Path(file))["chat_template"])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"model.name: {file} holds no template. Fetch it again, or set model.chat_template."
        ) from None


def plain_template(tokenizer: Any) -> str:
    """The built-in chat template, for a model that has none."""
    return "{{ bos_token }}" + _PLAIN_TEMPLATE if added_bos(tokenizer) else _PLAIN_TEMPLATE


def added_bos(tokenizer: Any) -> str:
    """The BOS token if this tokenizer adds one to each text, or else ""."""
    adds = tokenizer.bos_token and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return tokenizer.bos_token if adds else ""


def without_end_tokens(
    text: str, own: tuple[str, ...], foreign: tuple[str, ...], is_answer: bool = False
) -> str:
    """Strip this model's end tokens, and those of other models, so that exactly one can be trained.

    After `<s>`, a foreign `</s>` is HTML and stays, unless that `<s>` opens a whole text as its BOS.
    """
    endings, end = (*own, *foreign), len(text)
    if not text.rstrip().endswith(endings):
        return text
    if "</s>" not in own and text.rfind("<s>") >= (0 if is_answer else 1):
        endings = tuple(ending for ending in endings if ending != "</s>")
    while True:
        last = end
        while last and text[last - 1].isspace():
            last -= 1
        if not (found := next((ending for ending in endings if text.endswith(ending, 0, last)), None)):
            return text[:end]
        end = last - len(found)
