"""Stopping early, on a signal, a STOP file or the time limit. All ranks agree to stop at the same point."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from looptrain.config.fields import seconds
from looptrain.runtime.launcher import launcher
from looptrain.runtime.processes import Processes

_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]
# One Ctrl-C arrives twice: from the terminal and from the launcher. Within this time, two count as one.
_ECHO_SECONDS = 0.5
# The launcher kills its processes 30 s after a signal, so a longer step than this is not finished first.
_LONG_STEP_SECONDS = 5.0
_replaced_handlers: dict[int, Any] = {}  # the earlier handlers, while ours are installed
_at_fork = threading.local()


def _before_fork() -> None:
    """Block our signals during a fork, or the child could get one before it has reset its handlers."""
    _at_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced_handlers))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _at_fork.mask)


def _in_forked_child() -> None:
    """Restore the signal handlers, so that a process which a user's reward forks ends on `terminate()`."""
    while _replaced_handlers:
        number, handler = _replaced_handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)


class Stopped(BaseException):
    """Ends the run early. It is no `Exception`, so that no library's `except` swallows it."""

    def __init__(self, reason: str, on_every_rank: bool = False) -> None:
        super().__init__(reason)
        self.on_every_rank = on_every_rank


class StopRequests:
    """Collects the reasons to stop, and raises `Stopped` where that is safe."""

    def __init__(
        self,
        processes: Processes,
        stop_file: Path,
        time_limit: str | None,
        started: float,
        owns_process: bool = True,
    ) -> None:
        self._processes, self._file, self._owns_process = processes, stop_file, owns_process
        self._deadline = started + seconds(time_limit) if time_limit else None
        self._signal: str | None = None
        self._first_interrupt: float | None = None
        self._may_raise = False
        self._longest_step: float | None = None
        self._launcher = launcher()

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
        under_nohup = [n for n in numbers if n.name == "SIGHUP" and signal.getsignal(n) is signal.SIG_IGN]
        previous = {
            number: signal.signal(number, self._on_signal) for number in numbers if number not in under_nohup
        }
        is_outermost = bool(previous) and not _replaced_handlers
        if is_outermost:
            _replaced_handlers.update(previous)
        try:
            yield
        finally:
            if is_outermost:
                _replaced_handlers.clear()
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self, alone: bool = False) -> Iterator[None]:
        """Let a signal interrupt the work inside, which must change no weight.

        With several ranks that would leave the others waiting, so it happens only if `alone` is set.
        """
        self._may_raise = alone or self._processes.world_size == 1
        try:
            if self._may_raise and self._signal:
                raise Stopped(self._signal)
            yield
        finally:
            self._may_raise = False

    def record_step_time(self, duration: float) -> None:
        """Record a step's duration. Every rank must pass the same value, so that all decide alike."""
        self._longest_step = max(self._longest_step or 0, duration)

    def raise_if_requested(self, save_seconds: float = 0) -> None:
        """Raise `Stopped` on every rank if any rank has a reason to stop. Call it on every rank."""
        # Each start takes one step at least, or a short limit would never let the run finish.
        self.raise_before(None if self._longest_step is None else self._longest_step + 2 * save_seconds)

    def raise_before(self, work_seconds: float | None) -> None:
        """Like `raise_if_requested`, before work of this duration. With None, ignore the time limit."""
        reason = self._reason(work_seconds)
        if self._processes.any_rank(reason is not None):
            raise Stopped(next(filter(None, self._processes.all_gather(reason))), on_every_rank=True)

    def check_between_micro_batches(self) -> None:
        """Look for a signal on any rank. That syncs with the device, so it is done in long steps only."""
        long_steps = self._longest_step is None or self._longest_step > _LONG_STEP_SECONDS
        processes = self._processes
        if processes.world_size > 1 and long_steps and processes.any_rank(self._signal is not None):
            self.raise_if_requested()

    def _reason(self, work_seconds: float | None) -> str | None:
        if self._signal:
            return self._signal
        if self._file.exists():
            return "the STOP file"
        if self._launcher is not None and os.getppid() != self._launcher.pid:
            return "the launcher's end"
        if self._deadline is None or work_seconds is None:
            return None
        return "train.time_limit" if time.time() + work_seconds > self._deadline else None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # With several processes, the launcher forwards a second Ctrl-C as SIGTERM.
        forwarded = number == signal.SIGTERM and self._first_interrupt and self._processes.world_size > 1
        if number == signal.SIGINT or forwarded:
            self._first_interrupt = self._first_interrupt or time.monotonic()
            if time.monotonic() - self._first_interrupt > _ECHO_SECONDS:
                if not self._owns_process:  # exiting would kill a notebook's kernel
                    raise KeyboardInterrupt
                os._exit(130)
        self._signal = self._signal or ("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)
        if self._may_raise:
            self._may_raise = False
            raise Stopped(self._signal)
