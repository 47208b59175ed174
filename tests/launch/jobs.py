"""What the simulated cluster jobs share."""

import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from looptrain.runs.history import read_lines
from tests.forks import kill

LAUNCH = Path(__file__).parents[2] / "launch"


def home_with_a_default_config(folder):
    """An HF_HOME whose Accelerate config was made for another machine, and fails any launch that reads it."""
    (folder / "accelerate").mkdir(parents=True, exist_ok=True)
    (folder / "accelerate/default_config.yaml").write_text("distributed_type: DEEPSPEED\nunknown_key: 1\n")
    return folder


@contextmanager
def running(command, **options):
    """A process that is gone, with its descendants, when the block ends."""
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        kill(process)


def trained_steps(run):
    return [line["step"] for line in read_lines(run / "metrics.jsonl") if "train/loss" in line]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
