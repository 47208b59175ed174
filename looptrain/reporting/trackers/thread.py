"""Run each tracker on a thread of its own, so that a slow or failing one cannot hold up training."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from looptrain.compat import lack
from looptrain.reporting.text import excerpt
from looptrain.reporting.trackers.mlflow import Mlflow
from looptrain.reporting.trackers.tensorboard import TensorBoard
from looptrain.reporting.trackers.tracker import TrackedRun, Tracker
from looptrain.reporting.trackers.wandb import Wandb
from looptrain.terminal import warn

TRACKERS: dict[str, type[Tracker]] = {"wandb": Wandb, "tensorboard": TensorBoard, "mlflow": Mlflow}
_START_SECONDS = 60
_MAX_FAILURES_IN_A_ROW = 5

TrackerCall = Callable[[Tracker], None]


class TrackerThread:
    """Starts the named tracker, and makes the queued calls on it in order."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._warned = name, False
        self._queue: SimpleQueue[TrackerCall | str] = SimpleQueue()  # a string is the final status
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run_calls, args=(run,), name=name, daemon=True)
        self._thread.start()
        self._started.wait(_START_SECONDS)

    def send(self, call: TrackerCall) -> None:
        if self._thread.is_alive():
            self._queue.put(call)

    def finish(self, status: str) -> None:
        self._queue.put(status)

    def wait(self, seconds: float | None) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            warn(f"{self._name} is still sending, and may miss the last lines. metrics.jsonl has them all.")

    def _run_calls(self, run: TrackedRun) -> None:
        try:
            tracker = TRACKERS[self._name](run)
        except Exception as error:
            self._warn_once(error)
            return
        finally:
            self._started.set()
        failures = 0
        while not isinstance(call := self._queue.get(), str):
            if failures < _MAX_FAILURES_IN_A_ROW:  # then give up, since each call may wait for a timeout
                failures = 0 if self._try_call(tracker, call) else failures + 1
        self._try_call(tracker, lambda tracker: tracker.finish(call))

    def _try_call(self, tracker: Tracker, call: TrackerCall) -> bool:
        try:
            call(tracker)
        except Exception as error:
            self._warn_once(error)
            return False
        return True

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            # A tracker has its library's name, so this first checks whether that is installed.
            problem = lack("log.trackers", self._name) or f"{self._name} failed ({excerpt(str(error))})."
            warn(f"{problem} The run goes on, and metrics.jsonl has every metric.")
