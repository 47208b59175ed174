"""The run folder's lock on a file system that has no locks."""

import errno
import subprocess
import sys

import pytest

from looptrain import InputError, locks
from looptrain.rundir import locked

fcntl = pytest.importorskip("fcntl")

ON_ANOTHER_HOST = """
import errno, fcntl, pathlib, socket, sys
socket.gethostname = lambda: "another-host"
from looptrain import locks, rundir
def unsupported(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, locks.LEASE_SECONDS = unsupported, 2.0
with rundir.locked(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_living_run_keeps_others_out_and_a_dead_one_does_not(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    command = [sys.executable, "-c", ON_ANOTHER_HOST, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(InputError, match="Another run is using"), locked(tmp_path):
            pass
        holder.kill()
    assert list(tmp_path.glob(".*.lease"))
    with locked(tmp_path):
        pass
    assert not list(tmp_path.glob(".*.lease"))
