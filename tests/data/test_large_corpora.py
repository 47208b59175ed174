"""The forecast of time and disk, and continuing a preparation that was stopped."""

import errno
import gzip
import json
import os
import random
import re
import shutil
import signal
import sys
import time
import zlib
from types import SimpleNamespace

import pyarrow
import pytest
from pyarrow import feather, parquet

from looptrain.config.load import build_config
from looptrain.data.prepare import prepare_data
from looptrain.data.read import text_files
from looptrain.data.render import workers
from looptrain.data.render.renderer import Renderer
from looptrain.data.store import draft
from looptrain.errors import InputError
from looptrain.storage.locks import file_lock
from looptrain.terminal import rough_duration
from tests import forks
from tests.data.bench import say, word_tokenizer
from tests.images.families import CHATS, picture
from tests.tiny import sums

ROWS = [*sums(20), {"prompt": 4}, *sums(30), {"prompt": "No answer?", "completion": ""}]
SETTINGS = {"bad_rows": "skip", "dedupe": True, "max_length": 48, "eval_size": 3, "workers": 1}


def documents(count, size):
    draw = random.Random(0)
    return [draw.randbytes(size // 5 * 2).hex(" ", 2) for _ in range(count)]


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(text_files, "PASSAGE_CHARACTERS", 1000)
    monkeypatch.setattr(workers, "_BATCH_BYTES", 3000)
    return tmp_path / "cache/data"


@pytest.fixture
def work(monkeypatch):
    """Counts the rendered records. Each takes a second on a fake clock, and `stop_at` raises `error`."""
    work, render = SimpleNamespace(rendered=0, stop_at=None, error=KeyboardInterrupt), Renderer.render

    def counting(renderer, record):
        if work.rendered == work.stop_at:
            work.stop_at = None
            raise work.error
        work.rendered += 1
        return render(renderer, record)

    monkeypatch.setattr(Renderer, "render", counting)
    monkeypatch.setattr(draft, "time", SimpleNamespace(monotonic=lambda: work.rendered, time=time.time))
    return work


@pytest.fixture
def stopped(prepare, work, cache):
    """Stop a preparation at a record, and return its draft's folder."""

    def stop(rows=ROWS, at=40, **settings):
        before, work.rendered, work.stop_at = set(cache.glob(".*")), 0, at
        with pytest.raises(KeyboardInterrupt):
            prepare(rows, **SETTINGS | settings)
        work.rendered = 0
        [folder] = set(cache.glob(".*")) - before or before
        return folder

    return stop


def saved_records(folder):
    return json.loads(zlib.decompress((folder / "progress").read_bytes()))["records"]


def taken(data, cache):
    """Everything that a preparation gave. The cache is emptied."""
    files = {path.relative_to(cache): path.read_bytes() for path in cache.glob("*/*")}
    shutil.rmtree(cache)
    return data.fingerprint, data.report, files


def with_free_disk(monkeypatch, cache, size):
    def usage(_):
        return SimpleNamespace(free=size - sum(path.stat().st_size for path in cache.glob("*/*")))

    monkeypatch.setattr(shutil, "disk_usage", usage)


def tree(n):
    replies = [{"role": "assistant", "text": f"Pier {n}{side}."} for side in "ab"]
    return {"message_tree_id": str(n), "prompt": {"role": "prompter", "text": f"{n}?", "replies": replies}}


@pytest.mark.parametrize("case", ["rows", "text", "text with a limit", "trees with a limit", "transform"])
def test_a_stopped_preparation_continues_to_the_same_store(prepare, stopped, work, cache, capsys, case):
    code = (
        "seen = []\ndef rows(row):\n    seen.append(1)\n    return [row, row | {'prompt': f'{len(seen)}?'}]"
    )
    text = prepare.file("a.txt", documents(1, 60_000)[0])
    rows, settings = {
        "rows": (ROWS, {}),
        "text": (text, {"tokenizer": word_tokenizer(), "max_length": 300}),
        "text with a limit": (text, {"max_length": 300, "limit": 180}),
        "trees with a limit": ([tree(n) for n in range(40)], {"limit": 55}),
        "transform": (sums(30), {"transform": f"{prepare.file('prep.py', code)}:rows"}),
    }[case]
    expected, total = taken(prepare(rows, **SETTINGS | settings), cache), work.rendered
    saved = saved_records(stopped(rows, **settings))
    assert 25 <= saved <= 40 < total
    capsys.readouterr()
    assert taken(prepare(rows, **SETTINGS | settings), cache) == expected
    assert abs(work.rendered - (total - saved)) <= (8 if "limit" in settings else 0)  # it renders ahead
    assert len(re.findall(r"Continuing to tokenize \S+ after \d+ rows\.\n", capsys.readouterr().err)) == 1


def test_it_continues_after_a_second_stop_and_after_a_full_disk(prepare, stopped, work, cache):
    expected = taken(prepare(ROWS, **SETTINGS), cache)
    first = saved_records(folder := stopped(at=20))
    work.stop_at, work.error = 25, OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(InputError, match="No space left on device"):
        prepare(ROWS, **SETTINGS)
    second, work.rendered = saved_records(folder), 0
    assert taken(prepare(ROWS, **SETTINGS), cache) == expected
    assert 0 < first < second == len(ROWS) - work.rendered


def test_it_continues_after_a_real_kill_with_any_number_of_workers(prepare, work, cache, capsys):
    expected = taken(prepare(ROWS, **SETTINGS), cache)
    data = SETTINGS | {"path": prepare.config.data.path, "workers": 2}
    program = f"""
import os
from looptrain.config.load import build_config
from looptrain.data.prepare import prepare_data
from looptrain.data.store import counts, draft
draft._SECONDS_BETWEEN_SAVES, add = 0, counts.RowCounts.add
counts.RowCounts.add = lambda self, row: os.killpg(0, 9) if row.number == 31 else add(self, row)
location = {prepare.config.model.name!r}
prepare_data(build_config({{"model": {{"name": location}}, "data": {data}}}), location, None)
"""
    assert forks.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    work.rendered = 0
    assert taken(prepare(ROWS, **SETTINGS), cache) == expected and work.rendered == len(ROWS) - 30
    assert f"Continuing to tokenize {data['path']} after 30 rows.\n" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tokens", "rows", "progress"])
@pytest.mark.parametrize("damage", ["cut", "altered", "missing"])
def test_a_damaged_draft_starts_over(prepare, stopped, work, cache, capsys, name, damage):
    expected = taken(prepare(ROWS, **SETTINGS), cache)
    content = (file := stopped() / name).read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(content[:40] + (b"" if damage == "cut" else bytes([content[40] ^ 1]) + content[41:]))
    assert taken(prepare(ROWS, **SETTINGS), cache) == expected and work.rendered == len(ROWS)
    assert "Continuing" not in capsys.readouterr().err


def test_what_was_written_after_the_last_save_is_dropped(prepare, stopped, work, cache):
    expected = taken(prepare(ROWS, **SETTINGS), cache)
    folder = stopped()
    for name in "tokens", "rows", ".progress.1234.partial":
        with (folder / name).open("ab") as file:
            file.write(b"torn")
    assert taken(prepare(ROWS, **SETTINGS), cache) == expected and work.rendered < 25


@pytest.mark.parametrize(("rows", "settings"), [([sums(99)[-1], *ROWS[1:]], {}), (ROWS, {"max_length": 47})])
def test_a_changed_source_or_setting_starts_over(prepare, stopped, work, rows, settings):
    stopped()
    prepare(rows, **SETTINGS | settings)
    assert work.rendered == len(ROWS)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_draft_is_used_only_while_its_images_stay_the_same(image_run, work, cache, tmp_path, is_changed):
    rows = [{"messages": CHATS[3]}, *({"messages": [*CHATS[1], say("user", f"{n}?")]} for n in range(59))]
    config = image_run("idefics3", {"data.workers": 1}, rows=rows)

    def prepared():
        work.rendered = 0
        return prepare_data(config, config.model.name, 512, image_settings={})

    work.stop_at = 50
    with pytest.raises(KeyboardInterrupt):
        prepared()
    if is_changed:
        picture(9, (30, 64)).save(tmp_path / "c.png")  # only the first row has it
    result = taken(prepared(), cache)
    assert (work.rendered == 60) == is_changed
    whole = taken(prepared(), cache)
    assert result[:2] == whole[:2] and all(b"c.png" in v for k, v in result[2].items() if k.suffix == ".json")


def test_an_old_draft_is_deleted_unless_it_is_in_use(prepare, stopped):
    old, in_use, recent = (stopped(max_length=length) for length in (45, 46, 47))
    for folder, days in (old, 8), (in_use, 8), (recent, 6):
        os.utime(folder, (time.time() - days * 86400,) * 2)
    with file_lock(in_use.with_name(f"{in_use.stem[1:]}.lock")):
        prepare(sums(2))
    assert [folder.exists() for folder in (old, in_use, recent)] == [False, True, True]


def corpus(prepare, form):
    """A source of 1.2 million characters, and its settings."""
    texts, path = documents(150, 8000), prepare.folder / f"corpus.{form.split()[0]}"
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    if form in ("folder", "glob"):
        for number, text in enumerate(texts):
            prepare.file(f"{path.name}/{number:03}.txt", text)
    elif form.startswith(("parquet", "arrow")):
        write = feather.write_feather if form == "arrow" else parquet.write_table
        write(pyarrow.table({"text": texts}), path)
    else:
        packed = {"jsonl.gz": gzip.compress, "jsonl.zst": lambda raw: pyarrow.compress(raw, "zstd", True)}
        path.write_bytes(" ".join(texts).encode() if "txt" in form else packed.get(form, bytes)(lines))
    limit = {"txt with a limit": 520, "parquet with a limit": 130}.get(form)
    return {"rows": path / "*.txt" if form == "glob" else path, "limit": limit, "workers": 1}


@pytest.fixture
def long_work(work, monkeypatch):
    monkeypatch.setattr(text_files, "PASSAGE_CHARACTERS", 8000)
    monkeypatch.setattr("looptrain.data.source_records.DETECTION_ROWS", 2)
    monkeypatch.setattr(draft, "_SECONDS_BETWEEN_SAVES", 39)
    monkeypatch.setattr(draft, "_size", lambda count: f"{count:.0f} bytes")
    return work


@pytest.mark.parametrize(
    "form",
    [
        "txt",
        "folder",
        "glob",
        "jsonl",
        "jsonl.gz",
        "jsonl.zst",
        "parquet",
        "txt with a limit",
        "parquet with a limit",
    ],
)
def test_one_line_gives_the_tokens_the_time_and_the_disk(prepare, long_work, cache, capsys, form):
    data = prepare(**corpus(prepare, form))
    line = (
        r"Tokenizing \S+: about (\S+) million tokens, (\d+) (\w+) more, and (\d+) bytes of disk in (.*)\.\n"
    )
    [(millions, count, unit, size, folder)] = re.findall(line, capsys.readouterr().err)
    # A decompressor reads well ahead in so small a file.
    tolerance = 0.4 if form.startswith("jsonl.") else 0.1
    assert float(millions) * 1e6 == pytest.approx(data.report.tokens, tolerance) and folder == str(cache)
    assert int(size) == pytest.approx(sum(path.stat().st_size for path in cache.glob("*/*")), tolerance)
    assert int(count) * {"seconds": 1, "minutes": 60}[unit] == pytest.approx(
        long_work.rendered - 80, tolerance + 0.1
    )


def test_nothing_is_claimed_of_a_source_whose_size_is_unknown(prepare, long_work, cache, capsys, monkeypatch):
    with_free_disk(monkeypatch, cache, 0)
    path = corpus(prepare, "arrow")["rows"]
    shutil.copy(path, path.with_stem("corpus2"))
    assert len(prepare(path.with_stem("corpus*"), workers=1).train) == 300
    assert "about" not in capsys.readouterr().err


def test_a_sample_and_a_small_file_get_no_forecast(prepare, work, cache, capsys, monkeypatch):
    prepare(sums(25), workers=1)
    with_free_disk(monkeypatch, cache, 0)
    data = {"path": str(corpus(prepare, "parquet")["rows"]), "workers": 1}
    location = prepare.config.model.name
    prepare_data(build_config({"model": {"name": location}, "data": data}), location, None, sampled=True)
    assert "about" not in capsys.readouterr().err


def test_only_a_corpus_that_does_not_fit_is_refused(prepare, long_work, stopped, cache, monkeypatch):
    settings = corpus(prepare, "txt")
    expected = taken(prepare(**settings), cache)
    size, other = (
        sum(map(len, expected[2].values())),
        stopped(corpus(prepare, "jsonl")["rows"], at=41, max_length=2048),
    )
    with_free_disk(monkeypatch, cache, size // 2)
    with pytest.raises(InputError, match="LOOPTRAIN_CACHE.*data.limit") as refusal:
        prepare(**settings)
    need, folder, free = re.search(
        r"about (\d+) bytes more in (.*), which has (\d+)", str(refusal.value)
    ).groups()
    assert (folder, int(free)) == (str(cache), shutil.disk_usage(cache).free) and long_work.rendered == 40
    assert int(need) == pytest.approx(size * 110 / 150, 0.1) and other.exists()
    with_free_disk(monkeypatch, cache, size + 1000)  # enough, once the other draft has made room
    assert taken(prepare(**settings), cache) == expected


@pytest.mark.parametrize(
    ("seconds", "text"), [(34, "30 seconds"), (170, "3 minutes"), (5900, "98 minutes"), (40_000, "11 hours")]
)
def test_the_words_for_a_time(seconds, text):
    assert rough_duration(seconds) == text


def test_the_words_for_a_size():
    assert [draft._size(count) for count in (151_240_000, 2.5e12)] == ["151.2 MB", "2,500.0 GB"]
