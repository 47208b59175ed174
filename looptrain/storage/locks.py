"""What a machine's processes share: locks and temporary folders. A killed process leaves neither behind."""

import errno
import shutil
import sys
import uuid
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import filelock
from filelock import Timeout

from looptrain.compat import FILELOCK_FOR_LEASES, require
from looptrain.errors import InputError
from looptrain.storage.files import cache_folder

LEASE_SECONDS = 30.0


@contextmanager
def file_lock(file: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock inside the block. Without `wait`, raises filelock's Timeout if it is taken."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock: filelock.BaseFileLock
    if _has_locks(file.parent):
        lock = filelock.FileLock(file, timeout=-1 if wait else 0)
    else:
        # Some Lustre and NFS mounts have no locks. A lease expires if its holder dies; a marker would not.
        require(f"{file.parent} has no file locks, and working there", "filelock", FILELOCK_FOR_LEASES)
        timeout = -1 if wait else 1.5 * LEASE_SECONDS
        lock = filelock.SoftFileLease(
            file.with_suffix(".lease"), lease_duration=LEASE_SECONDS, timeout=timeout
        )
    with lock:
        yield


@contextmanager
def lock_if_possible(file: Path) -> Iterator[None]:
    """Hold a lock that only saves repeated work. A read-only cache cannot have one, and may still serve."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(file_lock(file))
        yield


def _has_locks(folder: Path) -> bool:
    """Whether the file system has locks. filelock cannot tell us: some versions hang where it has none."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        with TemporaryFile(dir=folder) as scratch:
            fcntl.flock(scratch, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
    return True


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other runs out of it inside the block."""
    with ExitStack() as stack:
        try:
            stack.enter_context(file_lock(folder / ".lock", wait=False))
        except Timeout:
            raise InputError(
                f"Another run is using {folder}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
        yield


class SharedScratch:
    """A temporary folder that processes share by name. It is deleted when no such object is left."""

    def __init__(self, name: str) -> None:
        self.path = cache_folder() / "scratch" / name  # not /tmp, which may be too small for a whole model
        held = ExitStack()
        held.callback(_remove_if_unused, self.path)  # once this object's own lock is released
        with self.exclusively():
            for folder in filter(Path.is_dir, self.path.parent.iterdir()):
                _remove_if_unused(folder)
            held.enter_context(file_lock(self.path / f"user-{uuid.uuid4().hex}.lock"))
        weakref.finalize(self, held.close)

    def exclusively(self) -> AbstractContextManager[None]:
        """Make other processes wait inside the block, so that only one fills the folder."""
        return file_lock(self.path.parent / "all.lock")


def _remove_if_unused(folder: Path) -> None:
    with suppress(Timeout, OSError):
        for lock in folder.glob("user-*"):
            with file_lock(lock, wait=False):
                pass
        shutil.rmtree(folder)
