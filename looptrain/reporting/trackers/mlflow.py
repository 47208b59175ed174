"""Logging to MLflow. A resumed run continues the same MLflow run."""

import os
import re
from typing import Any

from looptrain.reporting.trackers.tracker import TrackedRun, sample_table
from looptrain.runs.history import Line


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
        if not earlier:  # MLflow refuses to change a parameter, so a resume sends none
            self._tracker.store_init_configuration(_mlflow_names(run.settings | run.data_counts))

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(_mlflow_names(values), step=step)

    def generations(self, history: list[Line]) -> None:
        import mlflow

        mlflow.log_dict(sample_table(history, history), "generations.json")

    def finish(self, status: str) -> None:
        import mlflow

        try:
            mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[status])
        finally:
            if self._own_store:
                mlflow.set_tracking_uri(None)


def _mlflow_names(values: dict[str, Any]) -> dict[str, Any]:
    """Rename `train/loss/SOURCE` to `train/loss.SOURCE`, and replace characters that MLflow refuses.

    MLflow treats a name as a path, so `train/loss` cannot be both a metric and the start of another's name.
    """
    names = (key.split("/", 2) for key in values)
    paths = (
        "/".join(parts[:2]) + "".join("." + re.sub(r"[^\w. -]", "_", s) for s in parts[2:]) for parts in names
    )
    return dict(zip(paths, values.values(), strict=True))
