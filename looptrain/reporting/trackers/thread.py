"""Each tracker runs on a thread of its own, so that neither its failures nor its waits reach the loop."""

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
_MOST_FAILURES_IN_A_ROW = 5

Message = Callable[[Tracker], None]


class TrackerThread:
    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._warned = name, False
        self._queue: SimpleQueue[Message | str] = SimpleQueue()
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=(run,), name=name, daemon=True)
        self._thread.start()
        self._started.wait(_START_SECONDS)

    def send(self, message: Message) -> None:
        if self._thread.is_alive():
            self._queue.put(message)

    def finish(self, status: str) -> None:
        self._queue.put(status)

    def wait(self, seconds: float | None) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            warn(f"{self._name} is still sending, and may miss the last lines. metrics.jsonl has them all.")

    def _serve(self, run: TrackedRun) -> None:
        try:
            tracker = TRACKERS[self._name](run)
        except Exception as error:
            self._warn_once(error)
            return
        finally:
            self._started.set()
        failures = 0
        while not isinstance(message := self._queue.get(), str):
            if failures < _MOST_FAILURES_IN_A_ROW:  # or each further line would wait out a timeout
                failures = 0 if self._deliver(tracker, message) else failures + 1
        self._deliver(tracker, lambda tracker: tracker.finish(message))

    def _deliver(self, tracker: Tracker, message: Message) -> bool:
        try:
            message(tracker)
        except Exception as error:
            self._warn_once(error)
            return False
        return True

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            # Each tracker is named after its library.
            problem = lack("log.trackers", self._name) or f"{self._name} failed ({excerpt(str(error))})."
            warn(f"{problem} The run goes on, and metrics.jsonl has every figure.")
