"""The folder that an export is written to."""

import os
from pathlib import Path

from looptrain.errors import InputError
from looptrain.storage.files import entries_of, read_json, write_json

RECORD_FILE = "looptrain-export.json"  # marks a folder as an export, and lists its files and checks


def refuse_unreplaceable(out: Path, base_name: str) -> None:
    """Refuse a folder that holds anything but an earlier export, since an export replaces all of it."""
    remedy = "Name a new or empty folder with --out"
    existing = next(path for path in (out.resolve(), *out.resolve().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {out}: {existing} is not a writable folder. {remedy}.")
    if not out.exists():
        return
    base = Path(base_name).expanduser()
    if base.exists() and base.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out} holds this run's base model, which the run still needs. {remedy}.")
    try:
        exported = {RECORD_FILE, *read_json(out / RECORD_FILE)["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        exported = set()
    if others := sorted({path.name for path in entries_of(out)} - exported):
        raise InputError(f"{out} holds {others[0]}, which no export wrote. {remedy}, or move that away.")


def write_record(out: Path, format: str, checks: list[str]) -> None:
    """List the export's files, so that a later export can tell them from the user's own."""
    files = [path.name for path in entries_of(out)]
    write_json(out / RECORD_FILE, {"format": format, "files": files, "checks": checks})
