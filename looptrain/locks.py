"""A lock between processes that never outlives its holder."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLease

LEASE_SECONDS = 30.0


@contextmanager
def holding(file: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises filelock's Timeout where a living process holds it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(file, blocking=wait, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
            # As on some Lustre and NFS mounts. A plain marker would stay for good when its host dies.
            timeout = -1 if wait else 1.5 * LEASE_SECONDS
            lease = SoftFileLease(file.with_suffix(".lease"), lease_duration=LEASE_SECONDS, timeout=timeout)
            stack.enter_context(lease)
        yield
