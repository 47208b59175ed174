"""The folder that an export is written to."""

import os
from pathlib import Path

from looptrain.config.schema import Config
from looptrain.errors import InputError
from looptrain.storage.files import entries_of, read_json

RECORD = "looptrain-export.json"  # marks a folder as an export, and says what was checked


def refuse_unreplaceable(out: Path, config: Config) -> None:
    """An export replaces its whole folder, so that may hold nothing but an earlier export."""
    remedy = "Name a new or empty folder with --out"
    existing = next(path for path in (out.resolve(), *out.resolve().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {out}: {existing} is not a writable folder. {remedy}.")
    if not out.exists():
        return
    base = Path(config.model.name).expanduser()
    if base.exists() and base.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out} holds this run's base model, which the run still needs. {remedy}.")
    try:
        ours = {RECORD, *read_json(out / RECORD)["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if others := sorted({path.name for path in entries_of(out)} - ours):
        raise InputError(f"{out} holds {others[0]}, which no export wrote. {remedy}, or move that away.")
