"""Rendering in several processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from looptrain.data.render import workers
from looptrain.data.render.renderer import Renderer
from looptrain.errors import InputError
from tests.data.bench import chat, say
from tests.tiny import write_jsonl

ROWS = [chat(f"Boat {n % 90}?", f"At pier {n % 90}. " * (n % 9)) for n in range(300)]


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(workers, "_BATCH_BYTES", 8000)


def running_workers():
    return {child for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())}


def test_any_number_of_workers_gives_the_same_tokens_and_counts(prepare, monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "_SECONDS_ALONE", 0)
    monkeypatch.setattr(workers, "cpu_count", lambda: 2)
    write_jsonl(tmp_path / "1.jsonl", [*ROWS, {"messages": 4}])
    prepare.file("1.txt", "A long day at sea. " * 500)
    results = []
    for count in 1, "auto":
        monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / f"cache-{count}"))
        settings = {"workers": count, "bad_rows": "skip", "dedupe": True, "max_length": 128, "eval_size": 9}
        data = prepare(tmp_path / "1.*", **settings)
        results.append((data.fingerprint, data.report))
    assert results[0] == results[1] and len(data.report.dropped) == 3


def test_the_first_broken_row_is_the_one_that_is_named_and_no_worker_is_left(prepare):
    broken = {"messages": [say("user", "Hello"), say("narrator", "Once")]}
    before = running_workers()
    with pytest.raises(InputError, match='line 151: message 2: its role is "narrator"'):
        prepare([*ROWS[:150], broken, *ROWS[:40], broken, *ROWS], workers=2)
    assert running_workers() <= before


def test_a_worker_that_dies_names_the_setting(prepare, monkeypatch):
    monkeypatch.setattr(Renderer, "__reduce__", lambda _: (os._exit, (9,)), raising=False)
    with pytest.raises(workers.LooptrainError, match="lower data.workers"):
        prepare(ROWS[:7], workers=2)


def test_a_worker_ends_once_the_main_process_is_killed():
    program = (
        "import os, loky; from looptrain.data.render.workers import _start;"
        "pool = loky.ProcessPoolExecutor(1, initializer=_start, initargs=(None, os.getpid()));"
        "pool.submit(os.getpid).result(); os.kill(os.getpid(), 9)"
    )
    # The worker holds the output pipe too, so this returns only once it has ended.
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).returncode
        == -signal.SIGKILL
    )
