"""Logging to Weights & Biases. A resumed run continues the same W&B run."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from looptrain.reporting.text import excerpt
from looptrain.reporting.trackers.tracker import FINISH_SECONDS, TrackedRun, sample_table
from looptrain.runs.history import Line, read_lines
from looptrain.runs.stored import StoredRun
from looptrain.runs.summary import Summary
from looptrain.storage.files import entries_of
from looptrain.storage.local_paths import without_local_paths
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
        # Charts use our "step", since W&B's own cannot go back to a checkpoint on a resume.
        client.define_metric("step", hidden=True)
        client.define_metric("*", step_metric="step")
        client.summary.update(run.data_counts)

    def _start(self, mode: str) -> None:
        import wandb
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
            settings=wandb.Settings(**settings, **({} if run.log.data_text else private)),
        )
        self._tracker.start()

    def metrics(self, step: int, values: dict[str, float]) -> None:
        # W&B groups charts by prefix, so speeds are repeated under a prefix of their own.
        speed = {f"speed/{key.partition('/')[2]}": values[key] for key in values if "per_second" in key}
        self._tracker.log({"step": step} | values | speed)

    def generations(self, history: list[Line]) -> None:
        import wandb

        latest = history[-1]
        # W&B stores a copy of each table, so only this evaluation's rows are sent. `finish` sends them all.
        tables = {"eval/generations": wandb.Table(**sample_table(history, [latest]))}
        if worst := latest["worst"]:
            data = [list(row.values()) for row in worst]
            tables["eval/worst_rows"] = wandb.Table(columns=list(worst[0]), data=data)
        self._tracker.log({"step": latest["step"]} | tables)

    def finish(self, status: str) -> None:
        import wandb

        client = self._tracker.tracker
        try:
            client.summary["status"] = status
            if status == "finished":
                client.summary.update(_verdict(StoredRun(self._run.folder.path).summary))
            if status != "stopped" and self._run.log.data_text:
                with suppress(Exception):  # the rows were sent before, and the run must still be closed
                    self._log_all_generations()
            if status == "finished" and self._run.log.artifact:
                self._upload_final()
            client.finish(exit_code=int(status == "failed"))
        except Exception:
            with suppress(Exception):
                wandb.teardown()  # or it would try again at exit, with a traceback
            if status != "stopped":  # on a stop, the launcher's SIGTERM may have ended W&B's process already
                raise

    def _log_all_generations(self) -> None:
        import wandb

        history = read_lines(self._run.folder.samples)
        if (cells := sample_table(history, history))["data"]:
            table = wandb.Table(**cells)
            self._tracker.log({"step": history[-1]["step"], "eval/generations": table})

    def _upload_final(self) -> None:
        import wandb

        artifact = wandb.Artifact(f"model-{self._run.run_id}", type="model")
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
        values |= {
            "verdict": comparison["verdict"],
            "verdict_text": " ".join([comparison["headline"], *comparison["warnings"]]),
        }
        changes = {f"change/{name}": change for name, change in comparison["difference"].items()}
        changes |= {
            f"forgetting/{name}": comparison["forgetting"][name]
            for name in ("loss", "divergence")
            if "forgetting" in comparison
        }
        for name, change in changes.items():
            low, high = change["interval"] or (None, None)
            values |= {
                name: change["value"],
                f"{name}_low": low,
                f"{name}_high": high,
                f"{name}_rows": change["count"],
            }
    return values
