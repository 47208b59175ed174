"""A temporary folder in the cache that a machine's processes share. A kill leaves none behind for long."""

import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from looptrain.storage.files import cache_folder
from looptrain.storage.locks import file_lock


class SharedScratch:
    """Each object holds a lock in the folder while it lives. The last to go deletes the folder."""

    def __init__(self, name: str) -> None:
        self.path = cache_folder() / "scratch" / name  # not /tmp, which may be too small for a whole model
        self.path.parent.mkdir(parents=True, exist_ok=True)
        held = ExitStack()
        with self.exclusively():
            for folder in filter(Path.is_dir, self.path.parent.iterdir()):
                _remove_if_unused(folder)
            self.path.mkdir(exist_ok=True)
            held.enter_context(file_lock(self.path / f"user-{uuid.uuid4().hex}.lock"))
        weakref.finalize(self, _leave, held, self.path)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Other processes wait meanwhile, so that only one fills the folder."""
        with file_lock(self.path.parent / "all.lock"):
            yield


def _leave(held: ExitStack, folder: Path) -> None:
    held.close()
    _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    with suppress(Timeout, OSError):
        for lock in folder.glob("user-*"):
            with file_lock(lock, wait=False):
                pass
        shutil.rmtree(folder)
