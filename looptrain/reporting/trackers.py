"""Experiment trackers: W&B, TensorBoard and MLflow. A resumed run continues its earlier tracked run.

Each runs on a thread of its own, so that a slow or failing one cannot hold up training.
"""

import base64
import os
import re
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from looptrain.compat import missing_library
from looptrain.config.schema import LogConfig
from looptrain.reporting.text import excerpt
from looptrain.runs.card import without_local_paths
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import Line, read_lines, with_initial_answers
from looptrain.runs.stored import StoredRun
from looptrain.runs.summary import Summary
from looptrain.storage.files import entries_of
from looptrain.storage.images import decode
from looptrain.terminal import printable, quoted, say, warn

FINISH_SECONDS = 120  # how long the end of a run waits for a tracker
_START_SECONDS = 60
_MAX_FAILURES_IN_A_ROW = 5
_SAMPLE_COLUMNS = ["step", "prompt", "reference", "before", "answer"]


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told when a run starts or resumes."""

    log: LogConfig
    folder: RunFolder
    run_id: str
    step: int
    settings: dict[str, Any]
    data_counts: dict[str, float]

    @property
    def name(self) -> str:
        return self.log.run_name or self.folder.path.resolve().name


class Tracker(Protocol):
    """A tracker. `generations` gets all of samples.jsonl. `status` is finished, stopped or failed."""

    def __init__(self, run: TrackedRun) -> None: ...
    def metrics(self, step: int, values: dict[str, float]) -> None: ...
    def generations(self, history: list[Line]) -> None: ...
    def finish(self, status: str) -> None: ...


TrackerCall = Callable[[Tracker], None]


class TrackerThread:
    """Starts the named tracker, and makes the queued calls on it in order."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._warned = name, False
        self._queue: SimpleQueue[TrackerCall | str] = SimpleQueue()
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run_calls, args=(run,), name=name, daemon=True)
        self._thread.start()
        self._started.wait(_START_SECONDS)

    def send(self, call: TrackerCall | str) -> None:
        """Queue a call, or the final status, which ends the thread."""
        self._queue.put(call)

    def wait(self, seconds: float | None) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            warn(f"{self._name} is still sending, and may miss the last lines. metrics.jsonl has them all.")

    def _run_calls(self, run: TrackedRun) -> None:
        tracker, failures = None, 0
        with self._warning_once():
            tracker = TRACKERS[self._name](run)
        self._started.set()
        while not isinstance(call := self._queue.get(), str):
            if tracker and failures < _MAX_FAILURES_IN_A_ROW:  # each call may wait for a timeout
                failures += 1
                with self._warning_once():
                    call(tracker)
                    failures = 0
        if tracker:
            with self._warning_once():
                tracker.finish(call)

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned, problem = True, f"{self._name} failed ({excerpt(str(error))})."
                # A tracker has its library's name, so this first checks whether that is installed.
                problem = missing_library("log.trackers", self._name) or problem
                warn(f"{problem} The run goes on, and metrics.jsonl has every metric.")


class Wandb:
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._wandb, self._run = wandb, run
        mode = wandb.setup().settings.mode
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
        try:
            self._start(mode)
        except wandb.Error as error:
            warn(f"W&B did not start ({excerpt(str(error))}), so it logs offline.")
            wandb.teardown()  # the failed attempt still holds the run's id
            self._start("offline")
        client = self._tracker.tracker
        if client.offline:
            folder = Path(client.dir).parent
            say(f"W&B is offline. To upload this run: wandb login, then wandb sync {quoted(folder)}")
        # Charts use our "step", since W&B's own cannot go back to a checkpoint on a resume.
        client.define_metric("step", hidden=True)
        client.define_metric("*", step_metric="step")
        client.summary.update(run.data_counts)

    def _start(self, mode: str) -> None:
        from accelerate.tracking import WandBTracker

        run = self._run
        # These could leak data: the console shows samples, and the command line can set a system prompt.
        private = {"console": "off", "x_disable_meta": True, "disable_git": True, "save_code": False}
        settings: dict[str, Any] = {"init_timeout": 30, "quiet": True}
        if not run.log.artifact:
            settings["finish_timeout"] = FINISH_SECONDS
        if mode == "offline":
            settings["silent"] = True
        self._tracker = WandBTracker(
            run.log.project,
            id=run.run_id,
            name=run.name,
            config=run.settings,
            mode=mode,
            resume="allow",  # offline too, or syncing a resumed run would overwrite its earlier steps
            reinit="create_new",
            dir=os.environ.get("WANDB_DIR") or run.folder.path,
            settings=self._wandb.Settings(**settings, **({} if run.log.data_text else private)),
        )
        self._tracker.start()

    def metrics(self, step: int, values: dict[str, float]) -> None:
        # W&B groups charts by prefix, so speeds are repeated under a prefix of their own.
        speed = {f"speed/{key.partition('/')[2]}": values[key] for key in values if "per_second" in key}
        self._tracker.log({"step": step} | values | speed)

    def generations(self, history: list[Line]) -> None:
        latest = history[-1]
        # W&B stores a copy of each table, so only this evaluation's rows are sent. `finish` sends them all.
        tables = {"eval/generations": self._table(history, [latest])}
        if worst := latest["worst"]:
            data = [list(row.values()) for row in worst]
            tables["eval/worst_rows"] = self._wandb.Table(columns=list(worst[0]), data=data)
        self._tracker.log({"step": latest["step"]} | tables)

    def finish(self, status: str) -> None:
        client = self._tracker.tracker
        try:
            client.summary["status"] = status
            if status == "finished":
                client.summary.update(_verdict(StoredRun(self._run.folder.path).summary))
            if status != "stopped" and self._run.log.data_text:
                with suppress(Exception):  # the rows were sent before, and the run must still be closed
                    history = read_lines(self._run.folder.samples)
                    if (table := self._table(history, history)).data:
                        self._tracker.log({"step": history[-1]["step"], "eval/generations": table})
            if status == "finished" and self._run.log.artifact:
                self._upload_final()
            client.finish(exit_code=int(status == "failed"))
        except Exception:
            with suppress(Exception):
                self._wandb.teardown()  # or it would try again at exit, with a traceback
            if status != "stopped":  # on a stop, the launcher's SIGTERM may have ended W&B's process already
                raise

    def _table(self, history: list[Line], shown: list[Line]) -> Any:
        def as_image(thumbnail: str) -> Any:
            return self._wandb.Image(decode(base64.b64decode(thumbnail)))

        return self._wandb.Table(**_sample_table(history, shown, as_image))

    def _upload_final(self) -> None:
        artifact = self._wandb.Artifact(f"model-{self._run.run_id}", type="model")
        for path in entries_of(self._run.folder.final):
            # The other files count as data text, since they can quote the system prompt.
            is_weights = ".safetensors" in path.name or path.name in ("config.json", "adapter_config.json")
            if not path.is_file() or not (is_weights or self._run.log.data_text):
                continue
            if content := without_local_paths(path):
                with artifact.new_file(path.name, "wb") as file:
                    file.write(content)
            else:
                artifact.add_file(str(path))
        self._tracker.tracker.log_artifact(artifact)


def _verdict(summary: Summary) -> dict[str, Any]:
    """The verdict and the changes that it rests on. They quote no data."""
    values: dict[str, Any] = {"warnings": "\n".join(summary.warnings)} if summary.warnings else {}
    if comparison := summary.comparison:
        values["verdict"] = comparison["verdict"]
        values["verdict_text"] = " ".join([comparison["headline"], *comparison["warnings"]])
        changes = {f"change/{name}": change for name, change in comparison["difference"].items()}
        if forgetting := comparison.get("forgetting"):
            changes |= {f"forgetting/{name}": forgetting[name] for name in ("loss", "divergence")}
        for name, change in changes.items():
            values[name], values[f"{name}_rows"] = change["value"], change["count"]
            values[f"{name}_low"], values[f"{name}_high"] = change["interval"] or (None, None)
    return values


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from accelerate.tracking import TensorBoardTracker

        # `purge_step` hides what an earlier start logged after the checkpoint.
        self._tracker = TensorBoardTracker("tensorboard", run.folder.path, purge_step=run.step + 1)
        self._tracker.start()
        described = "\n".join(f"{key} = {value!r}" for key, value in (run.settings | run.data_counts).items())
        self._tracker.log({"settings": _verbatim(described)}, step=run.step)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(values, step=step)

    def generations(self, history: list[Line]) -> None:
        for number, sample in enumerate(with_initial_answers(history, history[-1]), 1):
            text = "\n\n".join(f"**{key}**\n\n{_verbatim(sample[key])}" for key in _SAMPLE_COLUMNS[1:])
            self._tracker.log({f"generations/{number}": text}, step=history[-1]["step"])

    def finish(self, status: str) -> None:
        self._tracker.finish()


def _verbatim(text: str) -> str:
    """Indent the text, so that TensorBoard does not render it as Markdown."""
    return textwrap.indent(printable(text), "    ")


class Mlflow:
    def __init__(self, run: TrackedRun) -> None:
        # By default the client retries each request for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        import mlflow
        from accelerate.tracking import MLflowTracker

        self._mlflow, self._own_store = mlflow, not mlflow.is_tracking_uri_set()
        if self._own_store:
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            mlflow.set_tracking_uri((run.folder.path.resolve() / "mlflow").as_uri())
        self._tracker = MLflowTracker(run.log.project, run_name=run.name, tags={"looptrain_run": run.run_id})
        earlier = mlflow.search_runs(
            search_all_experiments=True,
            filter_string=f"tags.looptrain_run = '{run.run_id}'",
            output_format="list",
        )
        if earlier:
            self._tracker.run_id = earlier[0].info.run_id
        self._tracker.start()
        if not earlier:  # MLflow refuses to change a parameter, so a resume sends none
            self._tracker.store_init_configuration(_mlflow_names(run.settings | run.data_counts))

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(_mlflow_names(values), step=step)

    def generations(self, history: list[Line]) -> None:
        self._mlflow.log_dict(_sample_table(history, history), "generations.json")

    def finish(self, status: str) -> None:
        try:
            self._mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[status])
        finally:
            if self._own_store:
                self._mlflow.set_tracking_uri(None)


def _mlflow_names(values: dict[str, Any]) -> dict[str, Any]:
    """Rename `train/loss/SOURCE` to `train/loss.SOURCE`, and replace characters that MLflow refuses.

    MLflow treats a name as a path, so `train/loss` cannot be both a metric and the start of another's name.
    """
    names = (key.split("/", 2) for key in values)
    paths = (
        "/".join(parts[:2]) + "".join("." + re.sub(r"[^\w. -]", "_", s) for s in parts[2:]) for parts in names
    )
    return dict(zip(paths, values.values(), strict=True))


def _sample_table(
    history: list[Line], shown: list[Line], as_image: Callable[[str], Any] = str
) -> dict[str, Any]:
    """The `columns` and `data` of a table for the `shown` lines. `history` supplies the answers at step 0."""
    samples = [
        {"step": line["step"]} | each for line in shown for each in with_initial_answers(history, line)
    ]
    columns = [
        *_SAMPLE_COLUMNS,
        *(key for key in ("reward", "episode") if any(key in each for each in samples)),
    ]
    if any("images" in each for each in samples):
        columns = [*columns, "images"]
        samples = [each | {"images": list(map(as_image, each.get("images", ())))} for each in samples]
    return {"columns": columns, "data": [[sample[key] for key in columns] for sample in samples]}


TRACKERS: dict[str, type[Tracker]] = {"wandb": Wandb, "tensorboard": TensorBoard, "mlflow": Mlflow}
