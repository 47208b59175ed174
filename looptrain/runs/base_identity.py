"""Telling whether a base model is still the one that a run was trained on: its config and all its weights."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from looptrain.errors import InputError
from looptrain.model.base import Base, fetch_weights, find_base
from looptrain.model.stored.files import local_folder, weight_paths
from looptrain.runs.signature import BaseIdentity, Signature
from looptrain.runs.stored import StoredRun
from looptrain.storage.files import read_json
from looptrain.storage.hashes import cached_sha256
from looptrain.terminal import progress

UNIDENTIFIED = (
    "whether the base's config and all of its weights are unchanged, since an earlier looptrain stored only "
    "samples of the weights for this run"
)
_SAMPLED_BYTES = 2**16
_NOT_OF_THE_MODEL = ("transformers_version", "use_cache")  # keys of config.json
_NAMED_CHANGES = 4


def identify(base: Base) -> BaseIdentity:
    folder = local_folder(base)
    config = json.dumps(_essentials(read_json(folder / "config.json")), sort_keys=True)
    return BaseIdentity(config=config, files=_hashes(weight_paths(folder)), commit=base.commit)


def identity_changes(old: BaseIdentity, new: BaseIdentity) -> list[str]:
    """A phrase for each setting and each weight file that differs."""
    found = _config_changes(json.loads(old.config), json.loads(new.config))
    before, after = old.files, new.files
    if before and after and sorted(before.values()) != sorted(after.values()):
        changed = [name for name, digest in after.items() if digest not in before.values()]
        found += [f"{name} holds other weights" for name in changed] or ["a weight file is gone"]
    more = len(found) - _NAMED_CHANGES
    return [*found[:_NAMED_CHANGES], f"and {more} more"] if more > 0 else found


def changes_since(signature: Signature, base: Base) -> list[str]:
    """How the base differs from the one in a run's signature."""
    if signature.base and (found := identity_changes(signature.base, identify(base))):
        return found
    # The samples also catch a file that was overwritten in the Hub's cache, whose name is taken as its hash.
    sampled = signature.content.weights
    return ["its files hold other weights"] if sampled and weights_digest(base) not in (sampled, None) else []


def refuse_changed_base(signature: Signature, base: Base, trained: Path, where: str) -> None:
    """Refuse a base other than the one that `trained`, which has this signature, was trained on."""
    fetch_weights(base)
    if changes := changes_since(signature, base):
        name, commit = signature.settings["model.name"], signature.base and signature.base.commit
        remedy = f"Put the original {name} back, or name a copy of it as model.name"
        if commit:
            remedy = f'Set model.name = "{name}" and model.revision = "{commit}"'
        raise InputError(
            f"{base.location} no longer has the weights and config that {trained} was trained on: "
            f"{'; '.join(changes)}. {remedy} in {where}."
        )


def trained_base(run: StoredRun) -> Base:
    """The base that a run was trained on, with its weights downloaded. Refuses one that has changed."""
    try:
        base = find_base(run.config.model)
    except InputError as error:
        raise InputError(
            f"{error} If the run's base has moved, correct [model] in {run.config_file}."
        ) from None
    refuse_changed_base(run.signature, base, run.path, str(run.config_file))
    return base


def weights_digest(base: Base) -> str | None:
    """A hash of 16 samples from each weight file, as the first release stored. None if there are no files."""
    folder, digest = local_folder(base), hashlib.sha256()
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for part in range(16):
                stream.seek(size * part // 16)
                digest.update(stream.read(_SAMPLED_BYTES))
    return digest.hexdigest() if files else None


def _essentials(config: Any) -> Any:
    """The config without the keys that only say where it was saved, and by which version."""
    if not isinstance(config, dict) or "__float__" in config:
        return config
    kept = (key for key in config if key not in _NOT_OF_THE_MODEL and not str(key).startswith("_"))
    return {key: _essentials(config[key]) for key in kept}


def _config_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    if old == new:
        return []
    # Another version of Transformers writes the same settings under other keys, and adds defaults. A class
    # that rejects a config may raise anything, and the files are then compared as they are.
    with suppress(Exception):
        old, new = (_essentials(CONFIG_MAPPING[each["model_type"]](**each).to_dict()) for each in (old, new))
    before, after = _flattened(old), _flattened(new)
    return [
        f"{key} in config.json was {before.get(key, 'unset')} and is {after.get(key, 'unset')}"
        for key in sorted(before | after)
        if before.get(key) != after.get(key)
    ]


def _flattened(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        flat |= _flattened(value, f"{name}.") if isinstance(value, dict) else {name: json.dumps(value)}
    return flat


def _hashes(files: list[Path]) -> dict[str, str]:
    hashes, total = {}, sum(file.stat().st_size for file in files)
    with progress("Hashing the base's weights", total, "B") as advance, ThreadPoolExecutor(8) as pool:
        for file, digest in zip(files, pool.map(cached_sha256, files), strict=True):
            hashes[file.name] = digest
            advance(file.stat().st_size)
    return hashes
