"""Turn a .gguf file into an ordinary model folder, once, so that nothing else has to know about GGUF."""

import hashlib
import struct
from pathlib import Path

from looptrain.compat import TRANSFORMERS_FOR_GGUF, require
from looptrain.errors import InputError
from looptrain.model.gguf import ollama_store
from looptrain.model.gguf.model import read_model
from looptrain.model.gguf.tokenizer import read_tokenizer
from looptrain.storage.files import atomic_folder, cache_folder, write_text
from looptrain.storage.locks import file_lock
from looptrain.terminal import say, warn

_CONVERSION_VERSION = 1  # part of the cache's key: raise it when a file would convert differently
_READ_ERRORS = (ValueError, LookupError, RuntimeError, OSError, struct.error)


def is_gguf(name: str) -> bool:
    """Whether `model.name` is a .gguf file or `ollama:NAME`."""
    return name.startswith(ollama_store.PREFIX) or (
        name.lower().endswith(".gguf") and not Path(name).is_dir()
    )


def require_gguf_libraries(key: str) -> None:
    """Refuse if a library for GGUF is missing or too old. `key` is the setting or flag that needs it."""
    require(f"{key}: GGUF", "transformers", TRANSFORMERS_FOR_GGUF)
    require(f"{key}: GGUF", "gguf")


def converted_folder(name: str) -> Path:
    """The cached Transformers folder for a .gguf file or `ollama:NAME`. The first call converts it."""
    in_store = name.startswith(ollama_store.PREFIX)
    file = (
        ollama_store.find_weights(name.removeprefix(ollama_store.PREFIX))
        if in_store
        else Path(name).expanduser()
    )
    if not file.is_file():
        present = ", ".join(sorted(path.name for path in file.parent.glob("*.gguf"))) or "none"
        raise InputError(f"model.name: there is no file {name} (.gguf files in that folder: {present}).")
    cache = cache_folder().resolve() / "models"
    cache.mkdir(parents=True, exist_ok=True)
    with file_lock(cache / ".lock"):
        folder = cache / f"{_content_hash(file, cache)}-{_CONVERSION_VERSION}"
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


def _content_hash(file: Path, cache: Path) -> str:
    """Hash the file. That is slow for gigabytes, so the hash is cached until the file changes."""
    stat = file.stat()
    identity = repr((str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    saved_hash = cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.txt"
    if not saved_hash.exists():
        with file.open("rb") as stream:
            write_text(saved_hash, hashlib.file_digest(stream, "sha256").hexdigest()[:24])
    return saved_hash.read_text(encoding="utf-8")
