"""Taking local paths out of a model's config files, before they leave the machine."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

from looptrain.storage.files import read_json


def without_local_paths(file: Path, base_name: str | None = None) -> bytes | None:
    """The file's content with each path cut to its last part. None if it has no such path.

    `base_name` stands in for the path of an adapter's base.
    """

    def cleaned(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(name, each) for name, each in value.items()}
        names_a_file = key.endswith(("_path", "_file", "_dir")) and isinstance(value, str)
        if not names_a_file or not _is_path(value):
            return value
        return base_name if base_name and key == "base_model_name_or_path" else PureWindowsPath(value).name

    settings = read_json(file) if file.name.endswith("config.json") else None
    public = cleaned("", settings)
    return None if public == settings else json.dumps(public, indent=2).encode()


def _is_path(name: str) -> bool:
    """Whether it is more than a file's name or a Hub id. PureWindowsPath splits at either kind of slash."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or len(path.parts) > 2 or name.startswith(("~", "."))
