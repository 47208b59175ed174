"""Loading the tokenizer, with the chat template that the settings ask for."""

from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer

from looptrain.config.schema import ModelConfig
from looptrain.data.render.spans import added_bos
from looptrain.errors import InputError
from looptrain.storage.files import read_json
from looptrain.storage.hub import with_hub_retries

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message['role'] | capitalize + '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}"
)


def load_tokenizer(settings: ModelConfig, location: str) -> Any:
    """Load the tokenizer, with the added tokens and the chat template that `[model]` asks for."""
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
        try:
            tokenizer.chat_template = (
                Path(settings.chat_template).expanduser().read_text(encoding="utf-8-sig")
            )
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
    return "{{ bos_token }}" * bool(added_bos(tokenizer)) + _PLAIN_TEMPLATE
