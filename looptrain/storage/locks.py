"""A lock between processes that never outlives its holder."""

import errno
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import filelock
from filelock import Timeout

from looptrain.compat import FILELOCK_FOR_LEASES, require
from looptrain.errors import InputError

LEASE_SECONDS = 30.0


@contextmanager
def file_lock(file: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock inside the block. Without `wait`, raises filelock's Timeout if it is taken."""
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
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(file_lock(folder / ".lock", wait=False))
        except Timeout:
            raise InputError(
                f"Another run is using {folder}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
        yield
