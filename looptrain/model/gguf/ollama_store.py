"""Find a model's weights in the local Ollama store. The server need not be running."""

import os
from pathlib import Path

from looptrain.errors import InputError
from looptrain.storage.files import read_json
from looptrain.terminal import warn

PREFIX = "ollama:"
_DEFAULT_HOST_AND_NAMESPACE = ("registry.ollama.ai", "library")
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."


def full_name(name: str) -> str:
    """Expand a name to `host/namespace/model/tag`, as in the store. Lower case, since Ollama ignores case."""
    *origin, model = name.lower().split("/")
    model, _, tag = model.partition(":")
    return "/".join(
        [*_DEFAULT_HOST_AND_NAMESPACE[: max(2 - len(origin), 0)], *origin, model, tag or "latest"]
    )


def find_weights(name: str) -> Path:
    """The GGUF file of the Ollama model with this name."""
    manifests = {
        "/".join(path.parts[-4:]): path for store in _stores() for path in store.glob("manifests/*/*/*/*")
    }
    manifest = next((path for key, path in manifests.items() if key.lower() == full_name(name)), None)
    if manifest is None:
        present = ", ".join(sorted(map(_short_name, manifests))) or "none"
        raise InputError(
            f"model.name: Ollama has no model {name} in {_stores()[0]} (present: {present}). "
            f"Run `ollama pull {name}`, or set OLLAMA_MODELS to the store's folder."
        )
    try:
        layers = {
            layer["mediaType"].removeprefix(_MEDIA_TYPE_PREFIX): manifest.parents[4]
            / "blobs"
            / layer["digest"].replace(":", "-")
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
