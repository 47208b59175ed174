"""Logging to Weights & Biases. A resumed run continues the same W&B run."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from looptrain.reporting.history import Line, read_lines
from looptrain.reporting.text import excerpt
from looptrain.reporting.trackers.tracker import FINISH_SECONDS, SAMPLE_COLUMNS, TrackedRun, sample_rows
from looptrain.storage.files import entries_of
from looptrain.terminal import quoted, say, warn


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
        tables = {
            "eval/generations": wandb.Table(columns=SAMPLE_COLUMNS, data=sample_rows(history, [latest]))
        }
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
        if rows := sample_rows(history, history):
            table = wandb.Table(columns=SAMPLE_COLUMNS, data=rows)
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
