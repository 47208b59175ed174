"""Start the contenders' processes, and have them train: in turns, or one at a time."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PEERS = {"trainer": "transformers", "trl": "trl", "liger": "liger_kernel", "unsloth": "unsloth"}
OUT_OF_MEMORY, OUT_OF_TIME = "out of memory", "stopped for time"


@dataclass(frozen=True)
class Result:
    name: str
    setting: object  # a peer's `Setting`, or the changes to looptrain's config
    figures: dict

    @property
    def error(self):
        return self.figures.get("error")

    @property
    def speed(self):
        return sum(self.figures["tokens"]) / sum(self.figures["seconds"])

    @property
    def speeds(self):
        steps = zip(self.figures["tokens"], self.figures["seconds"], strict=True)
        return [tokens / seconds for tokens, seconds in steps]


def fastest(results):
    return max((each for each in results if not each.error), key=lambda each: each.speed, default=None)


def choose_peers(wanted, device):
    """Those that were asked for, or else all that are installed and run on this device."""
    installed = [name for name, module in PEERS.items() if importlib.util.find_spec(module)]
    usable = [name for name in installed if device == "cuda" or name in ("trainer", "trl")]
    if missing := [name for name in wanted or [] if name not in usable]:
        raise SystemExit(f"--peers: {', '.join(missing)} is not installed, or does not run on {device}.")
    return usable if wanted is None else list(dict.fromkeys(wanted))


class Contender:
    """A process of contenders.py. `source` is the folder from which it imports looptrain."""

    def __init__(self, name, device, folder, source=ROOT, deadline=None):
        self.name, self.deadline, self.folder = name, deadline, folder
        self.library = name if name in PEERS else "looptrain"
        paths = [str(source), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        if device == "cuda":  # Trainer would spread over every GPU that it sees
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
            self._environment["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
        # -P leaves the working directory off the path, where its looptrain would hide an earlier commit's.
        self._command = [sys.executable, "-P", "-m", "benchmarks.contenders", self.library, device]
        self._start()

    def _start(self):
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".log", delete=False) as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(self._command, env=self._environment, text=True, **pipes)
        self._log, self._read, self._greeting = Path(log.name), 0, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def restart(self):
        self.close()
        self._start()

    @property
    def out_of_time(self):
        return self.deadline is not None and time.monotonic() >= self.deadline

    def _listen(self):
        left = threading.TIMEOUT_MAX if self.deadline is None else self.deadline - time.monotonic()
        alarm = threading.Timer(left, self._process.kill)
        alarm.start()
        try:
            line = self._process.stdout.readline()
        finally:
            alarm.cancel()
        if line:
            return json.loads(line)
        status = self._process.wait()
        return {"error": OUT_OF_TIME if self.out_of_time else f"its process ended with status {status}"}

    def wait_until_ready(self):
        self._greeting = self._greeting or self._listen()

    def ask(self, order=None):
        """Send an order, or without one give it its turn, and wait for the answer."""
        self.wait_until_ready()
        with suppress(BrokenPipeError):
            print(json.dumps(order), file=self._process.stdin, flush=True)
        return self._listen()

    def begin(self, job, setting, in_turns=False, profile=False, trace_only=False):
        options = {"in_turns": in_turns, "profile": profile, "trace_only": trace_only}
        setting = setting if self.library == "looptrain" else str(setting)
        return self.ask({"job": vars(job), "setting": setting, **options})

    def result(self, setting, answer):
        """A failure shows the end of the process's output, and looptrain's warnings are kept."""
        output = self._log.read_bytes()[self._read :]
        self._read += len(output)
        text = output.decode(errors="replace")
        if answer.get("error") not in (None, OUT_OF_MEMORY, OUT_OF_TIME):
            print(f"{self.name} failed:\n{text[-3000:]}", file=sys.stderr, flush=True)
        warnings = [line for line in text.splitlines() if line.lower().startswith("warning:")]
        return Result(self.name, setting, answer | {"warnings": warnings * (self.library == "looptrain")})

    def run(self, job, setting, **options):
        """Train without pauses."""
        result = self.result(setting, self.begin(job, setting, **options))
        if result.error not in (None, OUT_OF_MEMORY, OUT_OF_TIME):
            self.restart()  # after a CUDA error, nothing else works in that process
        return result

    def release(self):
        """Leave the GPU to the others."""
        if self.ask({}).get("held_bytes", 0) > 2**30:
            self.restart()


def take_turns(job, settings):
    """Each contender takes one step while the rest wait, so that a slow minute falls on all alike."""
    for contender in settings:
        contender.wait_until_ready()
    answers = {each: each.begin(job, setting, in_turns=True) for each, setting in settings.items()}
    while waiting := [each for each, answer in answers.items() if "waiting" in answer]:
        for contender in waiting:
            answers[contender] = contender.ask()
    return [each.result(setting, answers[each]) for each, setting in settings.items()]
