"""Rendering in several processes."""

import psutil
import pytest
from transformers import AutoTokenizer

from looptrain.data.render import workers
from looptrain.errors import InputError
from tests.data.bench import chat, say
from tests.tiny import SMOL, write_jsonl

ROWS = [chat(f"Boat {n % 90}?", f"At pier {n % 90}. " * (n % 9)) for n in range(300)]


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(workers, "_BATCH_CHARACTERS", 2000)


def test_any_number_of_workers_gives_the_same_tokens_and_counts(prepare, monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "_SECONDS_ALONE", 0)
    write_jsonl(tmp_path / "1.jsonl", [*ROWS, {"messages": 4}])
    prepare.file("1.txt", "A long day at sea. " * 500)
    tokenizer, results = AutoTokenizer.from_pretrained(SMOL), []
    for count in 1, 3, "auto":
        monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / f"cache-{count}"))
        settings = {"workers": count, "bad_rows": "skip", "dedupe": True, "max_length": 64, "eval_size": 9}
        data = prepare(tmp_path / "1.*", tokenizer=tokenizer, **settings)
        results.append((data.fingerprint, data.report))
    assert results[0] == results[1] == results[2] and len(data.report.dropped) == 3


def test_the_first_broken_row_is_the_one_that_is_named_and_no_worker_is_left(prepare):
    broken = {"messages": [say("user", "Hello"), say("narrator", "Once")]}
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match='line 151: message 2: its role is "narrator"'):
        prepare([*ROWS[:150], broken, *ROWS[:40], broken, *ROWS], workers=2)
    assert set(psutil.Process().children()) <= before


def test_a_worker_that_dies_names_the_setting(prepare, monkeypatch):
    monkeypatch.setattr(workers, "_START", "raise SystemExit(9)")
    with pytest.raises(workers.LooptrainError, match="lower data.workers"):
        prepare(ROWS[:7], workers=2)
