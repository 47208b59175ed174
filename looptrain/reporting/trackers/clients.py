"""W&B, TensorBoard and MLflow through Accelerate's trackers. Each resumes its own run."""

import os
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from looptrain.config.schema import LogConfig
from looptrain.reporting.console import excerpt
from looptrain.reporting.history import Line, beside_first, read_lines
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.files import entries_of
from looptrain.terminal import printable, quoted, say, warn

FINISH_SECONDS = 120
_COLUMNS = ["step", "prompt", "reference", "before", "answer"]


@dataclass(frozen=True)
class TrackedRun:
    """All that a tracker is told at the start."""

    log: LogConfig
    folder: RunFolder
    run_id: str
    step: int
    settings: dict[str, Any]
    preflight: dict[str, float]

    @property
    def name(self) -> str:
        return self.log.run_name or self.folder.path.resolve().name


class Tracker(Protocol):
    def __init__(self, run: TrackedRun) -> None: ...
    def metrics(self, step: int, values: dict[str, float]) -> None: ...
    def generations(self, history: list[Line]) -> None: ...
    def finish(self, status: str) -> None: ...


class Wandb:
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._run = run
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
        # W&B's own step cannot go back, and a resumed run repeats the steps after its checkpoint.
        client.define_metric("step", hidden=True)
        client.define_metric("*", step_metric="step")
        client.summary.update(run.preflight)

    def _start(self, mode: str) -> None:
        import wandb
        from accelerate.tracking import WandBTracker

        run = self._run
        # The console shows samples, and the metadata holds the command line, which can set a system prompt.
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
            resume="allow",  # offline too, or syncing a later start would replace the earlier ones
            reinit="create_new",
            dir=os.environ.get("WANDB_DIR") or run.folder.path,
            settings=wandb.Settings(**settings, **({} if run.log.data_text else private)),
        )
        self._tracker.start()

    def metrics(self, step: int, values: dict[str, float]) -> None:
        # W&B makes one section for each prefix.
        speed = {f"speed/{key.partition('/')[2]}": values[key] for key in values if "per_second" in key}
        self._tracker.log({"step": step} | values | speed)

    def generations(self, history: list[Line]) -> None:
        import wandb

        latest = history[-1]
        # W&B keeps every table that it is given, so the earlier evaluations' rows wait for the end.
        tables = {"eval/generations": wandb.Table(columns=_COLUMNS, data=_rows(history, [latest]))}
        if worst := latest["worst"]:
            data = [list(row.values()) for row in worst]
            tables["eval/worst_rows"] = wandb.Table(columns=list(worst[0]), data=data)
        self._tracker.log({"step": latest["step"]} | tables)

    def finish(self, status: str) -> None:
        import wandb

        client = self._tracker.tracker
        try:
            client.summary["status"] = status
            if status != "stopped" and self._run.log.data_text:
                with suppress(Exception):  # each row has been sent once, and the run must still be closed
                    self._log_all_generations()
            if status == "finished" and self._run.log.artifact:
                self._upload()
            client.finish(exit_code=int(status == "failed"))
        except Exception:
            with suppress(Exception):
                wandb.teardown()  # or it would try again at exit, with a traceback
            if status != "stopped":  # the launcher's SIGTERM also ends W&B's process, which saves what it has
                raise

    def _log_all_generations(self) -> None:
        import wandb

        history = read_lines(self._run.folder.samples)
        if rows := _rows(history, history):
            table = wandb.Table(columns=_COLUMNS, data=rows)
            self._tracker.log({"step": history[-1]["step"], "eval/generations": table})

    def _upload(self) -> None:
        import wandb

        artifact = wandb.Artifact(f"model-{self._run.run_id}", type="model")
        for path in entries_of(self._run.folder.final):
            # The model card and the prompt settings quote the system prompt.
            weights = ".safetensors" in path.name or path.name in ("config.json", "adapter_config.json")
            if path.is_file() and (weights or self._run.log.data_text):
                artifact.add_file(str(path))
        self._tracker.tracker.log_artifact(artifact)


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from accelerate.tracking import TensorBoardTracker

        # `purge_step` hides what an earlier start logged after the checkpoint.
        self._tracker = TensorBoardTracker("tensorboard", run.folder.path, purge_step=run.step + 1)
        self._tracker.start()
        described = "\n".join(f"{key} = {value!r}" for key, value in (run.settings | run.preflight).items())
        self._tracker.log({"settings": _verbatim(described)}, step=run.step)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(values, step=step)

    def generations(self, history: list[Line]) -> None:
        for number, sample in enumerate(beside_first(history, history[-1]), 1):
            text = "\n\n".join(f"**{key}**\n\n{_verbatim(sample[key])}" for key in _COLUMNS[1:])
            self._tracker.log({f"generations/{number}": text}, step=history[-1]["step"])

    def finish(self, status: str) -> None:
        self._tracker.finish()


class Mlflow:
    def __init__(self, run: TrackedRun) -> None:
        # By default the client retries each request for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        import mlflow
        from accelerate.tracking import MLflowTracker

        self._own_store = not mlflow.is_tracking_uri_set()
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
        if not earlier:  # MLflow refuses to change a parameter
            self._tracker.store_init_configuration(_mlflow_names(run.settings | run.preflight))

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(_mlflow_names(values), step=step)

    def generations(self, history: list[Line]) -> None:
        import mlflow

        mlflow.log_dict({"columns": _COLUMNS, "data": _rows(history, history)}, "generations.json")

    def finish(self, status: str) -> None:
        import mlflow

        try:
            mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[status])
        finally:
            if self._own_store:
                mlflow.set_tracking_uri(None)


TRACKERS: dict[str, type[Tracker]] = {"wandb": Wandb, "tensorboard": TensorBoard, "mlflow": Mlflow}


def _rows(history: list[Line], shown: list[Line]) -> list[list[Any]]:
    return [
        [line["step"], *(sample[key] for key in _COLUMNS[1:])]
        for line in shown
        for sample in beside_first(history, line)
    ]


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown, in which an indented block is shown as it is."""
    return textwrap.indent(printable(text), "    ")


def _mlflow_names(values: dict[str, Any]) -> dict[str, Any]:
    """MLflow treats a name as a path, so `train/loss` cannot stand beside `train/loss/SOURCE`."""
    names = (key.split("/", 2) for key in values)
    paths = (
        "/".join(parts[:2]) + "".join("." + re.sub(r"[^\w. -]", "_", s) for s in parts[2:]) for parts in names
    )
    return dict(zip(paths, values.values(), strict=True))
