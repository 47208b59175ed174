"""Real processes that start in a fraction of a second, since importing the libraries takes about eight.

    done = forks.run(["accelerate", "launch", "--num_processes", 2, "-m", "looptrain", "--config", file])

A server imports the libraries once, and each program runs in a fork of it. A launcher that runs in such a
fork starts its ranks as forks of itself. So pids, parents, signals, exit codes and gloo are all real.

Use `subprocess` to test what happens before or during the imports: which modules load, a missing library,
the seed of Python's hashes, a simulated card, or a variable that is read at import, such as HF_ENDPOINT.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy
import psutil
import torch

ROOT = Path(__file__).parent.parent
_MODULES = {"accelerate": "accelerate.commands.accelerate_cli", "looptrain": "looptrain"}  # of each command
_LAUNCHERS = "accelerate.commands.", "torch.distributed.run", "sagemaker_entry.py"
_READ_AT_IMPORT = "HF_ENDPOINT", "HF_HUB_", "MALLOC_", "PYTHONPATH", "PYTHONHASHSEED"
_open = subprocess.Popen.__init__

multiprocessing.set_forkserver_preload(
    [
        "looptrain.api",
        "looptrain.cli",
        "looptrain.trained_model",
        "bitsandbytes",
        "peft.tuners.lora.bnb",
        "torch.distributed.launcher",
        "transformers.models.llama.modeling_llama",
    ]
)


def run(command, *, cwd=ROOT, env=None, check=False, timeout=400):
    """As `subprocess.run` with `capture_output` and `text`.

    The command starts with `accelerate`, `looptrain`, or `sys.executable` and then `-m`, `-c` or a script.
    """
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        with start(command, stderr, stdout=stdout, cwd=cwd, env=env) as process:
            code = process.wait(timeout)
        done = subprocess.CompletedProcess(command, code, stdout.read_text(), stderr.read_text())
    assert not (check and code), done.stderr[-6000:]
    return done


def start(command, stderr, *, stdout=os.devnull, cwd=ROOT, env=None):
    """Start a process that leads its own process group and writes to these files.

    Use it in a `with` block, at whose end the process and its descendants are gone.
    """
    env = dict(os.environ if env is None else env)
    changed = [name for name, _ in env.items() ^ os.environ.items() if name.startswith(_READ_AT_IMPORT)]
    assert not changed, f"a fork would ignore {changed}: use subprocess"
    command = list(map(str, command))
    # Forking after the imports is safe only on Linux, and a fork cannot use a GPU that its parent has seen.
    if sys.platform != "linux" or torch.cuda.is_available():
        with open(stdout, "w") as out, open(stderr, "w") as err:
            return _Interpreter(command, stdout=out, stderr=err, cwd=cwd, env=env, start_new_session=True)
    Path(stderr).touch()
    process = _Fork(target=_become_program, args=(command, stdout, stderr, cwd, env))
    process.start()
    return process


def kill(process):
    """Kill a process that this one started, and all of its descendants."""
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            for member in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


class _Interpreter(subprocess.Popen):
    def __exit__(self, *_):
        kill(self)


class _Fork(multiprocessing.get_context("forkserver").Process):
    """A fork of the server, with the methods of `subprocess.Popen`."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        assert self.exitcode is not None, f"still running after {timeout} seconds"
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill(self)


def _open_by_forking(popen, args, env=None, **options):
    """A launcher's `Popen.__init__`. A Python command runs in the forked child, which never calls exec."""
    if args[0] == sys.executable:
        options["preexec_fn"] = partial(_become_rank, list(args), dict(env or os.environ))
    _open(popen, args, env=env, **options)


def _become_program(command, stdout, stderr, cwd, env):
    os.setsid()
    os.chdir(cwd)
    for number, file in (1, stdout), (2, stderr):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), number)
    _run_and_exit(command, env)


def _become_rank(command, env):
    """Drop what exec would drop: the launcher's files and signal handlers."""
    # Objects from before the fork still write to these descriptors, so their numbers must not be given out
    # again. Letting go of the files also tells Popen that the program has started.
    null = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):
        if number > 2:
            os.dup2(null, number)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _run_and_exit(command, env)


def _run_and_exit(command, env):
    code = 0
    try:
        _reset(env)
        _run_as_main(command)
    except SystemExit as ended:
        code = ended.code or 0
    except BaseException:
        code = traceback.format_exc()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _reset(env):
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)
    gc.freeze()
    gc.enable()
    for finalizer in list(weakref.finalize._registry):  # the server's, which take a while in PyTorch
        finalizer.atexit = False
    os.fsync = os.fstat  # as in conftest.py
    # Ranks that inherited one random state would agree even if looptrain forgot to seed them.
    torch.default_generator.seed()
    numpy.random.seed()


def _run_as_main(command):
    program, *words = command
    if program != sys.executable:
        words = ["-m", _MODULES[program], *words]
    if words[0] == "-u":
        sys.stdout.reconfigure(write_through=True, line_buffering=True)
        del words[0]
    option = words.pop(0) if words[0] in ("-m", "-c") else None
    is_launcher = option != "-c" and any(name in words[0] for name in _LAUNCHERS)
    subprocess.Popen.__init__ = _open_by_forking if is_launcher else _open
    sys.argv = words
    sys.path.insert(0, os.getcwd() if option else os.path.dirname(words[0]))
    if option == "-m":
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    elif option == "-c":
        exec(words[0], {"__name__": "__main__"})
    else:
        runpy.run_path(words[0], run_name="__main__")
