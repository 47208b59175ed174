"""Stopping early. A signal, a file or the clock asks; the ranks vote; the run ends with a checkpoint."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from looptrain.config.schema import seconds
from looptrain.runtime.launcher import launcher
from looptrain.runtime.processes import Processes

_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]
# A terminal sends Ctrl-C to the launcher too, which passes it on: that echo is no second press.
_ECHO_SECONDS = 0.5
# A launcher kills several processes 30 s after a signal, so longer steps than this can be given up.
_LONG_STEP_SECONDS = 5.0


class Stopped(BaseException):
    """Not an Exception, so that no library's `except` swallows it. Its text is the reason."""


class StopRequests:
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
    def listening(self) -> Iterator[None]:
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
        under_nohup = [n for n in numbers if n.name == "SIGHUP" and signal.getsignal(n) is signal.SIG_IGN]
        previous = {
            number: signal.signal(number, self._hear) for number in numbers if number not in under_nohup
        }
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self, alone: bool = False) -> Iterator[None]:
        """Work that changes no weight. A signal ends it on the spot, where no other rank is waiting."""
        self._may_raise = alone or self._processes.world_size == 1
        try:
            if self._may_raise and self._signal:
                raise Stopped(self._signal)
            yield
        finally:
            self._may_raise = False

    def step_took(self, duration: float) -> None:
        """Every rank must pass the same figure."""
        self._longest_step = max(self._longest_step or 0, duration)

    def vote(self, save_seconds: float = 0) -> None:
        """A collective: raise Stopped on every rank if any has a reason."""
        reason = self._reason(save_seconds)
        if self._processes.any_rank(reason is not None):
            raise Stopped(next(each for each in self._processes.all_gather(reason) if each))

    def check_between_micro_batches(self) -> None:
        """Only in long steps, where the wait for the device costs nothing by comparison."""
        long_steps = self._longest_step is None or self._longest_step > _LONG_STEP_SECONDS
        if (
            self._processes.world_size > 1
            and long_steps
            and self._processes.any_rank(self._signal is not None)
        ):
            self.vote()

    def _reason(self, save_seconds: float) -> str | None:
        if self._signal:
            return self._signal
        if self._file.exists():
            return "the STOP file"
        if self._launcher is not None and os.getppid() != self._launcher.pid:
            return "the launcher's end"
        # Each start takes one step at least, or a short limit would never let the run finish.
        if self._deadline is None or self._longest_step is None:
            return None
        return (
            "train.time_limit"
            if time.time() + self._longest_step + 2 * save_seconds > self._deadline
            else None
        )

    def _hear(self, number: int, frame: FrameType | None) -> None:
        # The launcher of several processes passes the first Ctrl-C on as it is, and the second as SIGTERM.
        passed_on = number == signal.SIGTERM and self._first_interrupt and self._processes.world_size > 1
        if number == signal.SIGINT or passed_on:
            self._first_interrupt = self._first_interrupt or time.monotonic()
            if time.monotonic() - self._first_interrupt > _ECHO_SECONDS:
                if not self._owns_process:  # it may be a notebook's kernel, with the user's other work in it
                    raise KeyboardInterrupt
                os._exit(130)
        self._signal = self._signal or ("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)
        if self._may_raise:
            self._may_raise = False
            raise Stopped(self._signal)
