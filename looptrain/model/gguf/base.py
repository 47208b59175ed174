"""Turn a .gguf file or an Ollama model into an ordinary model folder, once, for the rest to load."""

import os
import struct
from pathlib import Path

from looptrain.compat import TRANSFORMERS_FOR_GGUF, require
from looptrain.errors import InputError
from looptrain.model.gguf.read import read_model, read_tokenizer
from looptrain.storage.files import atomic_folder, cache_folder, read_json
from looptrain.storage.hashes import cached_sha256
from looptrain.storage.locks import file_lock
from looptrain.terminal import say, warn

OLLAMA_PREFIX = "ollama:"
_DEFAULT_HOST_AND_NAMESPACE = ("registry.ollama.ai", "library")
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."
_CONVERSION_VERSION = 1  # part of the cache's key: raise it when a file would convert differently
_READ_ERRORS = (ValueError, LookupError, RuntimeError, OSError, struct.error)


def is_gguf(name: str) -> bool:
    """Whether `model.name` is a .gguf file or `ollama:NAME`."""
    return name.startswith(OLLAMA_PREFIX) or (name.lower().endswith(".gguf") and not Path(name).is_dir())


def require_gguf_libraries(key: str) -> None:
    """Refuse if a library for GGUF is missing or too old. `key` is the setting or flag that needs it."""
    require(f"{key}: GGUF", "transformers", TRANSFORMERS_FOR_GGUF)
    require(f"{key}: GGUF", "gguf")


def converted_folder(name: str) -> Path:
    """The cached Transformers folder for a .gguf file or `ollama:NAME`. The first call converts it."""
    if name.startswith(OLLAMA_PREFIX):
        file = _find_in_ollama(name.removeprefix(OLLAMA_PREFIX))
    else:
        file = Path(name).expanduser()
    if not file.is_file():
        present = ", ".join(sorted(path.name for path in file.parent.glob("*.gguf"))) or "none"
        raise InputError(f"model.name: there is no file {name} (.gguf files in that folder: {present}).")
    cache = cache_folder().resolve() / "models"
    cache.mkdir(parents=True, exist_ok=True)
    with file_lock(cache / ".lock"):
        folder = cache / f"{cached_sha256(file)[:24]}-{_CONVERSION_VERSION}"
        if not folder.exists():
            require_gguf_libraries("model.name")
            say(f"Converting {name} to safetensors, once.")
            try:
                model, tokenizer = read_model(file), read_tokenizer(file)
            except _READ_ERRORS as error:
                raise InputError(
                    f"model.name: {name} cannot be read: {str(error).rstrip('.')}. "
                    "If it is damaged, download it again. Otherwise name the Hub model that it came from."
                ) from None
            if not tokenizer.chat_template:
                warn(f"{name} holds no Jinja chat template. If it had one, name it as model.chat_template.")
            with atomic_folder(folder) as draft:
                model.save_pretrained(draft)
                tokenizer.save_pretrained(draft)
    return folder


def full_ollama_name(name: str) -> str:
    """Expand a name to `host/namespace/model/tag`, as in the store. Lower case, since Ollama ignores case."""
    *origin, model = name.lower().split("/")
    model, _, tag = model.partition(":")
    return "/".join(
        [*_DEFAULT_HOST_AND_NAMESPACE[: max(2 - len(origin), 0)], *origin, model, tag or "latest"]
    )


def _find_in_ollama(name: str) -> Path:
    """The model's GGUF file in the local Ollama store. The server need not be running."""
    manifests = {
        "/".join(path.parts[-4:]): path for store in _stores() for path in store.glob("manifests/*/*/*/*")
    }
    manifest = next((path for key, path in manifests.items() if key.lower() == full_ollama_name(name)), None)
    if manifest is None:
        present = ", ".join(sorted(map(_short_name, manifests))) or "none"
        raise InputError(
            f"model.name: Ollama has no model {name} in {_stores()[0]} (present: {present}). "
            f"Run `ollama pull {name}`, or set OLLAMA_MODELS to the store's folder."
        )
    blobs = manifest.parents[4] / "blobs"
    try:
        layers = {
            layer["mediaType"].removeprefix(_MEDIA_TYPE_PREFIX): blobs / layer["digest"].replace(":", "-")
            for layer in read_json(manifest)["layers"] or []
        }
    except (OSError, ValueError, KeyError, TypeError):
        layers = {}
    if "model" not in layers or not layers["model"].is_file():
        raise InputError(f"model.name: {name} has no GGUF weights on this machine. Run `ollama pull {name}`.")
    if "adapter" in layers:
        raise InputError(f"model.name: {name} is another model plus an adapter. Name that other model.")
    if "system" in layers:
        warn(f"{name}'s system prompt is not carried over. To train with it, put it in data.system.")
    return layers["model"]


def _stores() -> list[Path]:
    if folder := os.environ.get("OLLAMA_MODELS"):
        return [Path(folder)]
    service = Path("/usr/share/ollama/.ollama/models")  # where the Linux installer's service keeps them
    return [Path.home() / ".ollama" / "models", *([service] if os.access(service, os.R_OK) else [])]


def _short_name(key: str) -> str:
    """The name that `ollama list` shows for a full name."""
    for part in _DEFAULT_HOST_AND_NAMESPACE:
        key = key.removeprefix(f"{part}/")
    return ":".join(key.rsplit("/", 1))
