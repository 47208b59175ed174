"""Find the base model, and refuse one that cannot be fine-tuned before its weights download."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils.logging import set_tqdm_hook

from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError, cause_of
from looptrain.model.architecture import is_decoder_only, max_positions
from looptrain.model.gguf.base import converted_folder, is_gguf
from looptrain.model.quantization import refuse_unloadable
from looptrain.storage.files import read_json
from looptrain.storage.hub import Download, causes, fetch_ahead, with_hub_retries

_OPTIONAL_FILES = (  # Transformers looks for each of these, and goes on without it
    "adapter_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"  # in Transformers' order of preference


@dataclass(frozen=True)
class Base:
    """A base model that has been found. Its weights may not be downloaded yet."""

    location: str  # a folder or a Hub id, for `from_pretrained`
    options: dict[str, Any]  # keywords for `from_pretrained`: revision and trust_remote_code
    config: PreTrainedConfig

    @property
    def commit(self) -> str | None:
        """The commit on the Hub that every load of it is pinned to."""
        revision = self.options.get("revision") or ""
        is_pinned = re.fullmatch("[0-9a-f]{40}", revision) and not Path(self.location).is_dir()
        return revision if is_pinned else None

    @property
    def max_positions(self) -> int | None:
        return max_positions(self.config)


def find_base(settings: ModelConfig) -> Base:
    """Resolve `model.name` and read the model's config. A GGUF file or Ollama model is converted first.

    For a model on the Hub, this downloads the config and tokenizer, and pins later loads to their commit.
    """
    _hide_loading_bars()
    location = str(converted_folder(settings.name)) if is_gguf(settings.name) else settings.name
    folder = Path(location).expanduser()
    if folder.is_dir():
        # Absolute, so that a saved adapter finds its base from any working directory.
        location = str(folder.resolve())
        if not (folder / "config.json").exists():
            remedy = "Name a model's folder"
            if (folder / "adapter_config.json").exists():
                remedy = "Name its base here and this folder as lora.adapter"
            raise InputError(f"model.name: {settings.name} has no config.json. {remedy}.")
    options: dict[str, Any] = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    try:
        config = with_hub_retries(location, partial(AutoConfig.from_pretrained, location, **options))
    except (OSError, ValueError, hub_errors.StrictDataclassError) as error:
        raise InputError(f"model.name: {_why_not_found(settings, error)}") from None
    if not is_decoder_only(config):
        raise InputError(
            f"model.name: {settings.name} is a {config.model_type} model and not a causal language model; "
            "choose a decoder such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    refuse_unloadable(config, settings.name)
    if not folder.is_dir():
        fetch_ahead(location, settings.revision, lambda get: [get(file) for file in _OPTIONAL_FILES])
        options["revision"] = _cached_commit(location, settings.revision) or settings.revision
    return Base(location, options, config)


def fetch_weights(base: Base) -> None:
    """Download the weights that the cache lacks, with a progress bar."""

    def fetch(get: Download) -> None:
        get("generation_config.json")
        names = (name + suffix for name in WEIGHT_FILES for suffix in ("", ".index.json"))
        found = next(filter(None, map(get, names)), None)
        if found and found.suffix == ".json":
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(get, sorted(set(read_json(found)["weight_map"].values()))))

    _hide_loading_bars()
    fetch_ahead(base.location, base.options.get("revision"), fetch)


def _cached_commit(name: str, revision: str | None) -> str | None:
    """The commit of the cached config. Loading by commit saves asking the Hub where a branch points."""
    config, adapter = (
        try_to_load_from_cache(name, file, revision=revision)
        for file in ("config.json", "adapter_config.json")
    )
    # An adapter's repository is not pinned, since Transformers would ask its base model for the same commit.
    return Path(config).parent.name if isinstance(config, str) and not isinstance(adapter, str) else None


def _hide_loading_bars() -> None:
    """Hide Transformers' progress bars. Its `disable_progress_bar` would hide those of downloads too."""
    set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))


def _why_not_found(settings: ModelConfig, error: BaseException) -> str:
    """Turn an error from loading the config into a message with a remedy."""
    name = settings.name
    for cause in causes(error):
        if isinstance(cause, hub_errors.GatedRepoError):
            return f"{name} is gated: accept its terms at huggingface.co/{name}, then run `hf auth login`."
        if isinstance(cause, hub_errors.RevisionNotFoundError):
            return f"{name} has no revision {settings.revision}: correct model.revision."
    if "trust_remote_code" in str(error):
        return f"{name} comes with code of its own: read it, then set model.trust_remote_code = true."
    if isinstance(error, ValueError) and "model type" in str(error).replace("_", " "):
        return f"{name} has an architecture that Transformers does not know: upgrade transformers."
    if Path(name).expanduser().is_dir():
        return f"the config.json of {name} is not valid ({cause_of(error)}). Correct it, or fetch it again."
    return (
        f"{name} is not a folder, and the Hub did not supply it: check the spelling and the network, "
        "and run `hf auth login` if it is private or gated."
    )
