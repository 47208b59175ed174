"""The run folder's lock, on file systems with locks and without."""

import errno
import importlib.metadata
import subprocess
import sys

import pytest

from looptrain import InputError
from looptrain.compat import FILELOCK_FOR_LEASES, missing_library
from looptrain.storage import locks
from looptrain.storage.locks import locked_folder

fcntl = pytest.importorskip("fcntl")

ON_ANOTHER_HOST = """
import errno, fcntl, pathlib, socket, sys
socket.gethostname = lambda: "another-host"
from looptrain.storage import locks
def unsupported(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, locks.LEASE_SECONDS = unsupported, 2.0
with locks.locked_folder(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def take_locks_away(monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, "No locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)


@pytest.mark.oldest
def test_with_locks_a_second_run_is_refused_until_the_first_ends(tmp_path):
    with (
        locked_folder(tmp_path),
        pytest.raises(InputError, match="Another run is using"),
        locked_folder(tmp_path),
    ):
        pass
    with locked_folder(tmp_path):
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_filelock_without_leases_is_refused_by_name(tmp_path, monkeypatch, code):
    take_locks_away(monkeypatch, code)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "3.29.7")
    message = 'no file locks.*3.29.7 is installed. Run `pip install "filelock>=3.30"`'
    with pytest.raises(InputError, match=message), locked_folder(tmp_path):
        pass


def test_a_living_run_keeps_others_out_and_a_dead_one_does_not(tmp_path, monkeypatch):
    if reason := missing_library("A lease", "filelock", FILELOCK_FOR_LEASES):
        pytest.skip(reason)
    take_locks_away(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    command = [sys.executable, "-c", ON_ANOTHER_HOST, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(InputError, match="Another run is using"), locked_folder(tmp_path):
            pass
        holder.kill()
    assert list(tmp_path.glob(".*.lease"))
    with locked_folder(tmp_path):
        pass
    assert not list(tmp_path.glob(".*.lease"))
