"""The hashes of large files, such as weights, which are cached since reading those takes long."""

import hashlib
import re
import time
from contextlib import suppress
from pathlib import Path

from looptrain.storage.files import cache_folder, sha256, write_text
from looptrain.storage.locks import lock_if_possible

_SETTLED_SECONDS = 2  # some file systems cannot tell two writes within that time apart


def known_sha256(file: Path) -> str | None:
    """A file's hash, if it is known without reading the file. The Hub's cache names a file by its hash."""
    target = file.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name
    with suppress(OSError, ValueError):
        return _cache_entry(file).read_text(encoding="ascii")
    return None


def cached_sha256(file: Path) -> str:
    """Hash the file, and remember that until it changes. Of several ranks, only the first reads it."""
    entry = _cache_entry(file)
    with lock_if_possible(entry.with_suffix(".lock")):
        if known := known_sha256(file):
            return known
        is_settled = time.time() - file.stat().st_ctime > _SETTLED_SECONDS
        digest = sha256(file)
        if is_settled:
            with suppress(OSError):
                write_text(entry, digest)
        return digest


def _cache_entry(file: Path) -> Path:
    """Where a file's hash is cached. Any write changes this path, even one that restores the mtime."""
    stat = file.stat()
    state = repr((str(file.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return cache_folder() / "hashes" / f"{hashlib.sha256(state.encode()).hexdigest()[:32]}.txt"
