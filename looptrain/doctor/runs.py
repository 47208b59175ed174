"""Checks that train a tiny model for three steps, through the same code as any run."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_hook

from looptrain.api import TrainResult, train
from looptrain.config.load import build_config
from looptrain.doctor import tiny
from looptrain.doctor.check import Failed, Skipped
from looptrain.doctor.machine import require_several
from looptrain.model.policy import Policy
from looptrain.runs.folder import RunFolder
from looptrain.runs.history import read_lines
from looptrain.runtime.processes import Processes

_SETTINGS = {
    "lora.rank": 8,
    "data.eval_size": 0,
    "train.max_steps": 3,
    "train.global_batch_size": 8,
    "train.learning_rate": 1e-2,
    "train.eps": 1e-4,  # or AdamW would blow the rounding of the smallest gradients up to whole steps
    "train.precision": "fp32",
    "train.tf32": False,
    "train.compile": False,
    "log.trackers": [],
}
_AFTER_ONE_STEP = {"train.time_limit": "0s"}
_MORE_THAN_ANY_DEVICE_HAS = 2**56


@dataclass
class Runs:
    folder: Path  # rank 0's
    processes: Processes

    def resume(self) -> str:
        self._require_unbroken_result(self._stopped_and_resumed("resumed", {}))
        return "a run that was stopped and resumed ends as an unbroken one"

    def out_of_memory(self) -> str:
        if self.processes.world_size > 1:
            raise Skipped("only a single process repeats a step; run doctor without a launcher for this")
        metrics = RunFolder(self.folder / "short").metrics
        refusals: list[Policy] = []

        def exhaust_once(module: Any, *_: Any) -> None:
            if isinstance(module, Policy) and not refusals and read_lines(metrics):  # in the second step
                refusals.append(module)
                torch.empty(_MORE_THAN_ANY_DEVICE_HAS, dtype=torch.uint8, device=module.device)

        with register_module_forward_hook(exhaust_once):
            result = self._train("short", {})
        first, second, _ = (line["train/passes"] for line in result.metrics)
        if second <= first:
            raise Failed("the step was not repeated in smaller micro-batches")
        self._require_unbroken_result(result)
        return "after a real refusal by the allocator, smaller micro-batches gave the same update"

    def fsdp(self) -> str:
        require_several(self.processes)
        self._require_unbroken_result(self._stopped_and_resumed("sharded", {"train.sharding": "fsdp"}))
        own_precision = {"train.sharding": "fsdp", "train.precision": "auto", "train.max_steps": 1}
        loss, expected = (
            run.metrics[0]["train/loss"] for run in (self._train("auto", own_precision), self._unbroken)
        )
        if loss is None or not math.isclose(loss, expected, rel_tol=0.02):
            raise Failed(
                f"in the device's own precision the first loss is {loss}, and in fp32 {expected:.4g}"
            )
        return "a sharded run that was stopped and resumed ends as an unbroken DDP run"

    def _stopped_and_resumed(self, name: str, settings: dict[str, Any]) -> TrainResult:
        stopped = self._train(name, settings | _AFTER_ONE_STEP)
        if stopped.status != "stopped":
            raise Failed("the run did not stop at its time limit")
        return self._train(name, settings)

    def _require_unbroken_result(self, result: TrainResult) -> None:
        found, right = _updates(result), _updates(self._unbroken)
        if not (error := float((found - right).norm() / right.norm())) < 1e-3:
            raise Failed(f"what was learnt differs from an unbroken run by {error:.1%}")

    @cached_property
    def _unbroken(self) -> TrainResult:
        return self._train("unbroken", {})

    @cached_property
    def _inputs(self) -> dict[str, str]:
        def write() -> dict[str, str]:
            model, rows = (
                tiny.saved_model(self.folder, "llama"),
                tiny.write_rows(self.folder / "rows.jsonl", 24),
            )
            return {"model.name": str(model), "data.path": str(rows)}

        if not all(self.processes.all_gather(self.folder.is_dir())):
            raise Skipped("the machines share no temporary folder; set TMPDIR to one that they do")
        return self.processes.on_main(write)

    def _train(self, name: str, settings: dict[str, Any]) -> TrainResult:
        own = {"train.output_dir": str(self.folder / name), "train.device": self.processes.device.type}
        result = train(build_config({}, _SETTINGS | self._inputs | own | settings))
        # Only rank 0 is sure to have the last summary. Gathering it also waits for rank 0's files.
        if fallbacks := self.processes.all_gather(result.summary.get("fallbacks"))[0]:
            raise Failed("; ".join(f"{path} is off, as {cause}" for path, cause in fallbacks.items()))
        return replace(result, metrics=read_lines(RunFolder(result.output_dir).metrics))


def _updates(result: TrainResult) -> torch.Tensor:
    """What the run learnt: its LoRA B matrices, which started at zero."""
    weights = load_file(result.output_dir / "final" / "adapter_model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])
