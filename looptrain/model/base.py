"""Find the base model, and refuse one that cannot be fine-tuned before its weights download."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)
from transformers.utils import cached_file
from transformers.utils.logging import set_tqdm_hook

from looptrain.config.schema import ModelConfig
from looptrain.errors import InputError
from looptrain.model.gguf_base import converted_folder, is_gguf
from looptrain.storage.files import read_json
from looptrain.storage.hub import Download, causes, fetch_ahead, with_hub_retries

WEIGHTS = "the base model's weights"  # the key of their digest in summary.json and in checkpoints
_SAMPLED_BYTES = 2**16
_OPTIONAL_FILES = (  # Transformers looks for each of these, and goes on without it
    "adapter_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)
_WEIGHT_FILES = (  # in Transformers' order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Base:
    """A base model that has been found. Its weights may not be downloaded yet."""

    location: str  # a folder or a Hub id, for `from_pretrained`
    options: dict[str, Any]  # keywords for `from_pretrained`: revision and trust_remote_code
    config: PreTrainedConfig

    @property
    def max_positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)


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
            adapter = (folder / "adapter_config.json").exists()
            remedy = (
                "Name its base here and this folder as lora.adapter" if adapter else "Name a model's folder"
            )
            raise InputError(f"model.name: {settings.name} has no config.json. {remedy}.")
    options: dict[str, Any] = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    try:
        config = with_hub_retries(location, partial(AutoConfig.from_pretrained, location, **options))
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: {_why_not_found(settings, error)}") from None
    if not _is_causal(config):
        raise InputError(
            f"model.name: {settings.name} is a {config.model_type} model and not a causal language model; "
            "choose a decoder such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if not folder.is_dir():
        fetch_ahead(location, settings.revision, lambda get: [get(file) for file in _OPTIONAL_FILES])
        options["revision"] = _cached_commit(location, settings.revision) or settings.revision
    return Base(location, options, config)


def fetch_weights(base: Base) -> None:
    """Download the weights that the cache lacks, with a progress bar."""

    def fetch(get: Download) -> None:
        get("generation_config.json")
        found = next(filter(None, map(get, _WEIGHT_FILES)), None)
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
    # An adapter's repository is not pinned: Transformers would look for that commit in its base's too.
    return Path(config).parent.name if isinstance(config, str) and not isinstance(adapter, str) else None


def _hide_loading_bars() -> None:
    """Hide Transformers' progress bars. Its `disable_progress_bar` would hide those of downloads too."""
    set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))


def weights_digest(base: Base) -> str | None:
    """A hash of 16 samples from each weight file, which is quick at any size. None if there are no files."""
    config = cached_file(base.location, "config.json", revision=base.options["revision"])
    folder, digest = Path(config).parent, hashlib.sha256()
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for part in range(16):
                stream.seek(size * part // 16)
                digest.update(stream.read(_SAMPLED_BYTES))
    return digest.hexdigest() if files else None


def _is_causal(config: PreTrainedConfig) -> bool:
    if getattr(config, "is_encoder_decoder", False):
        return False
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        return False  # encoders have a causal class too, but their weights were not trained for it
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return remote or config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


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
    return (
        f"{name} is not a folder, and the Hub did not supply it: check the spelling and the network, "
        "and run `hf auth login` if it is private or gated."
    )
