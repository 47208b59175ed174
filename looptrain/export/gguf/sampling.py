"""Write a model's sampling settings into a GGUF file, where llama.cpp takes them as its defaults."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from looptrain.storage.files import read_json

if TYPE_CHECKING:
    from gguf import GGUFWriter


def sampling_settings(folder: Path) -> dict[str, Any]:
    """Those that the folder's generation_config.json names, and that llama.cpp and Ollama have too."""
    file = folder / "generation_config.json"
    settings = read_json(file) if file.exists() else {}
    names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
    return {name: settings[name] for name in names if isinstance(settings.get(name), int | float)}


def add_sampling(writer: "GGUFWriter", folder: Path) -> None:
    adders: dict[str, Any] = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for name, value in sampling_settings(folder).items():
        adders[name](value)
