"""The entry point of a SageMaker training job. docs/hardware.md lists what it reads and writes."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections import deque
from contextlib import suppress
from pathlib import Path
from signal import SIGTERM, signal
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from looptrain.config.load import as_toml, build_config, parse_overrides
from looptrain.config.schema import Config
from looptrain.errors import EXIT_BAD_INPUT, EXIT_STOPPED, InputError, LooptrainError
from looptrain.runs.folder import RunFolder
from looptrain.runs.stored import load_config
from looptrain.storage.files import read_json, write_text

ROOT = Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml")).resolve()
CHANNELS, MODEL, OUTPUT = ROOT / "input/data", ROOT / "model", ROOT / "output"
FILLED_BY_CHANNEL = {
    "train": "data.path",
    "training": "data.path",
    "validation": "data.eval_path",
    "model": "model.name",
}
OUR_ERROR = re.compile(r"^error: (.*?)(?=^error: |^[EW]\d{4} |\Z)", re.MULTILINE | re.DOTALL)
EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception): \S.*)", re.MULTILINE)
EXIT_CODE = re.compile(r"failed \(exitcode: (-?\d+)\)")


def main() -> int:
    (OUTPUT / "data").mkdir(parents=True, exist_ok=True)
    try:
        train()
    except Exception as error:
        (OUTPUT / "failure").write_text(str(error), encoding="utf-8", errors="backslashreplace")
        if not isinstance(error, LooptrainError):
            raise
        print(f"The job ends: {error}", file=sys.stderr)
        return error.exit_code
    return 0


def train() -> None:
    resources = read_json(ROOT / "input/config/resourceconfig.json")
    hosts = sorted(resources["hosts"])
    rank = hosts.index(resources["current_host"])
    config = read_config(len(hosts))
    folder = RunFolder(CHANNELS / config.train.output_dir)
    if interface := resources.get("network_interface_name"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("WANDB_DIR", str(OUTPUT / "data"))  # or S3 would get each write to its logs

    processes = len(hosts) * max(gpu_count(), 1)
    launch = ["--num_machines", len(hosts), "--machine_rank", rank, "--num_processes", processes]
    launch += ["--main_process_ip", hosts[0], "--main_process_port", os.environ.get("MASTER_PORT", 29500)]
    launch += ["--mixed_precision", "no", "--dynamo_backend", "no", "--multi_gpu"]
    with TemporaryDirectory() as scratch:
        # Without a config file, the launcher would read a default one that the image may have.
        write_text(Path(scratch, "blank.yaml"), 'distributed_type: "NO"\n')
        launch += ["--config_file", Path(scratch, "blank.yaml")]
        launcher = ["-m", "accelerate.commands.launch", *launch] if processes > 1 else []
        write_text(Path(scratch, "run.toml"), as_toml(config))
        try:
            python(
                *launcher, "-m", "looptrain", "--config", Path(scratch, "run.toml"), launcher=bool(launcher)
            )
        finally:
            for path in (folder.config_file, folder.summary_file.path, folder.metrics, folder.report):
                if rank == 0 and path.exists():
                    shutil.copy(path, OUTPUT / "data")
    if rank == 0:
        # The model folder is a mount point, which an export cannot replace by renaming.
        python("-m", "looptrain", "export", folder.path, "--format", "merged", "--out", MODEL / "merged")
        for path in list((MODEL / "merged").iterdir()):
            path.replace(MODEL / path.name)
        (MODEL / "merged").rmdir()


def read_config(host_count: int) -> Config:
    given = {
        key: unquoted(value)
        for key, value in read_json(ROOT / "input/config/hyperparameters.json").items()
        if not key.startswith(("sagemaker_", "_tuning_"))
    }
    name = given.pop("config", None)
    overrides = parse_overrides([f"--{key}={value}" for key, value in given.items()])
    file = name and (CHANNELS / name if (CHANNELS / name).exists() else Path(name))
    tables: dict[str, Any] = {}
    with suppress(OSError, ValueError):  # `load_config` explains these below
        tables = tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}

    def setting(key: str) -> Any:
        section, _, field = key.partition(".")
        return overrides.get(key, tables.get(section, {}).get(field))

    for channel, key in FILLED_BY_CHANNEL.items():
        already_in_channel = Path(setting(key) or "").parts[:1] == (channel,)
        replaced_by_sources = key == "data.path" and setting("data.sources")
        if (CHANNELS / channel).is_dir() and not already_in_channel and not replaced_by_sources:
            overrides[key] = str(CHANNELS / channel)
    if "train.output_dir" not in overrides:
        if host_count > 1 and setting("train.sharding") == "fsdp":
            raise InputError(
                "FSDP on several hosts needs a folder that they share. Mount FSx or EFS as a channel, "
                "and name a folder in it as the hyperparameter train.output_dir."
            )
        overrides["train.output_dir"] = str(ROOT / "checkpoints/run")
    return load_config(file, overrides) if file else build_config(tables, overrides)


def unquoted(value: str) -> str:
    """The API passes text as it is, and the Python SDK encodes it as JSON first."""
    with suppress(ValueError, TypeError):
        if isinstance(decoded := json.loads(value), str):
            return decoded
    return value


def gpu_count() -> int:
    if "SM_NUM_GPUS" in os.environ:
        return int(os.environ["SM_NUM_GPUS"])
    import torch

    return torch.cuda.device_count()


def python(*words: object, launcher: bool = False) -> None:
    """Run Python among the channels. A failure is raised with the first fault that it printed."""
    CHANNELS.mkdir(parents=True, exist_ok=True)
    process = psutil.Popen([sys.executable, *map(str, words)], cwd=CHANNELS, stderr=subprocess.PIPE)
    stopped = False

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True
        # Past the launcher, which would kill its processes long before SageMaker's two minutes are over.
        with suppress(psutil.NoSuchProcess):
            for each in (launcher and process.children()) or [process]:
                each.terminate()

    signal(SIGTERM, stop)
    tail: deque[bytes] = deque(maxlen=2000)
    for line in process.stderr:
        sys.stderr.buffer.write(line)
        sys.stderr.flush()
        tail.append(line)
    if code := process.wait():
        printed = b"".join(tail).decode(errors="replace")
        if hidden := EXIT_CODE.search(printed):  # the launcher itself always exits with 1
            code = int(hidden[1])
        if stopped or code == EXIT_STOPPED:
            raise LooptrainError("Stopped early. A job with the same checkpoint location continues the run.")
        fault = OUR_ERROR.search(printed) or EXCEPTION.search(printed)
        reason = fault[1].strip() if fault else f"Training ended with exit code {code}."
        raise (InputError if code == EXIT_BAD_INPUT else LooptrainError)(reason)


if __name__ == "__main__":
    sys.exit(main())
