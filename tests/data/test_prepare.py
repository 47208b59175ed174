"""The split, the plan and the cache."""

import errno
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from looptrain.batching.plan import Plan
from looptrain.commands.inspect import _write_dump
from looptrain.config.load import build_config
from looptrain.data import prepare as preparing
from looptrain.data import source
from looptrain.data.store import cache
from looptrain.errors import InputError
from tests.data.bench import END, chat, examples, targets, texts
from tests.tiny import TEMPLATE, make_tokenizer, sums
from tests.tool_rows import ROUND_TRIP, TIDES


def rows_of(split):
    return [example.row for example in examples(split)]


@pytest.mark.parametrize(("eval_size", "count"), [(0.1, 10), (0.001, 1), (7, 7), (99, 99), (0, 0)])
def test_the_split_is_disjoint_and_of_the_size_asked_for(prepare, eval_size, count):
    data = prepare(sums(100), eval_size=eval_size)
    assert len(data.eval) == count and sorted(rows_of(data.train) + rows_of(data.eval)) == list(range(1, 101))


def test_the_seed_fixes_the_split(prepare):
    runs = [prepare(sums(100), eval_size=10, train={"seed": seed}) for seed in (5, 5, 6)]
    assert rows_of(runs[0].eval) == rows_of(runs[1].eval) != rows_of(runs[2].eval)
    assert rows_of(runs[0].eval) == [8, 17, 23, 24, 25, 28, 42, 52, 71, 90]  # resuming relies on these
    assert runs[0].fingerprint == runs[1].fingerprint != runs[2].fingerprint


def test_duplicates_stay_on_one_side_or_are_dropped(prepare):
    rows = sums(40) + sums(20) * 2
    data = prepare(rows, eval_size=20)
    assert not set(texts(data)) & set(texts(data, data.eval))
    assert (len(data.eval), data.report.duplicates, data.report.eval_overlap) == (20, 40, 0)
    deduped = prepare(rows, dedupe=True)
    assert (rows_of(deduped.train), deduped.report.dropped) == (list(range(1, 41)), {"duplicate": 40})


def test_a_tiny_file_of_equal_rows_still_trains(prepare):
    data = prepare(sums(1) * 5, eval_size=0.05)
    assert (len(data.train), len(data.eval)) == (5, 0) and "nothing is evaluated" in data.report.warnings[-1]
    assert prepare(sums(1) * 5, eval_size=2).report.eval_overlap == 2
    with pytest.raises(InputError, match="eval_size is 5, but the data has only 5"):
        prepare(sums(5), eval_size=5)


def test_evaluation_rows_that_are_training_rows_are_counted_and_warned_of(prepare):
    data = prepare(sums(10), eval_path=str(prepare.file("test.jsonl", sums(15)[7:])), limit=9, eval_size=0.5)
    assert (len(data.train), len(data.eval), data.report.eval_overlap) == (9, 8, 2)
    assert set(texts(data)) & set(texts(data, data.eval)) == set(texts(data)[7:])
    assert any("overlaps training in 2 of its 8 rows" in text for text in data.report.warnings)


def test_each_epoch_has_every_row_once_and_keeps_its_short_step(prepare):
    plan = Plan(prepare(sums(10), train={"global_batch_size": 4, "epochs": 2}), prepare.config.train)
    steps = [plan.step(number) for number in (6, 5, 4, 3, 2, 1)][::-1]
    assert [(len(step.examples), step.ends_epoch) for step in steps] == [
        (4, False),
        (4, False),
        (2, True),
    ] * 2
    first, second = ([e.row for step in half for e in step.examples] for half in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(1, 11)) and first != second
    assert (plan.total_steps, steps[-1].epoch, steps[0].examples[0].input_ids.flags.writeable) == (6, 2, True)


@pytest.mark.parametrize(
    ("train", "total", "warmup"),
    [
        ({"epochs": 0.25}, 3, 1),
        ({"epochs": 10, "warmup": 0.07}, 100, 7),
        ({"max_steps": 25, "warmup": 30}, 25, 30),
    ],
)
def test_the_number_of_steps(prepare, train, total, warmup):
    plan = Plan(prepare(sums(10), train={"global_batch_size": 1} | train), prepare.config.train)
    assert (plan.total_steps, plan.warmup_steps) == (total, warmup)


def test_a_mixture_follows_its_weights_and_holds_out_rows_of_each_source(prepare):
    table = "q,a\n" + "".join(f"q{n},a{n}\n" for n in range(11))
    sources = [
        {"path": str(prepare.file("sums.jsonl", sums(99))), "weight": 1},
        {"path": str(prepare.file("faq.csv", table)), "weight": 3, "name": "small"},
    ]
    data = prepare(sources=sources, eval_size=10, train={"global_batch_size": 100})
    assert data.sources == ["sums", "small"] and Counter(e.source for e in examples(data.eval)) == {
        0: 9,
        1: 1,
    }
    plan = Plan(data, prepare.config.train)
    assert Counter(example.source for example in plan.step(1).examples) == {0: 25, 1: 75}
    seen = Counter((e.source, e.row) for number in (1, 2) for e in plan.step(number).examples)
    assert {(index, times) for (index, _), times in seen.items()} == {(0, 1), (1, 15)}


@pytest.fixture
def builds(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / "cache"))
    folders, write_rows = [], source.write_rows

    def recording(draft, *rest):
        folders.append(draft.folder)
        return write_rows(draft, *rest)

    monkeypatch.setattr(source, "write_rows", recording)
    return folders


@pytest.mark.oldest
def test_the_cache_follows_the_data_the_template_the_tokenizer_and_the_settings(prepare, builds):
    row = {"prompt": "a", "completion": "cat"}
    first = prepare([row])
    assert prepare([row], train={"seed": 1}).fingerprint == first.fingerprint and len(builds) == 1
    assert targets(prepare([row | {"completion": "cot"}])) == [f"cot{END}"]
    assert texts(prepare([row], template="X" + TEMPLATE))[0].startswith("X")
    (grown := make_tokenizer()).add_tokens(["cat"])
    [example] = examples(prepare([row], tokenizer=grown).train)
    assert example.input_ids[example.is_target].tolist() == grown.convert_tokens_to_ids(["cat", END])
    assert targets(prepare([row], train_on="all")) == [f"user\na{END}\n<|im_start|>assistant\ncat{END}"]


def test_a_text_file_has_no_fields(prepare):
    with pytest.raises(InputError, match="data.fields names columns"):
        prepare(prepare.file("notes.txt", "The tide turns."), fields=["item"])


@pytest.mark.parametrize("file", ["read/__init__.py", "render/preamble.jinja"])
def test_the_cache_follows_the_code_of_every_stage(prepare, builds, monkeypatch, tmp_path, file):
    code = shutil.copytree(Path(source.__file__).parent, tmp_path / "code")
    monkeypatch.setattr(source, "__file__", str(code / "source.py"))
    prepare(sums(2))
    prepare(sums(2))
    assert len(builds) == 1
    (code / file).write_text("# edited")
    prepare(sums(2))
    assert len(builds) == 2


def test_the_fingerprint_ignores_the_path(prepare):
    assert prepare(sums(5)).fingerprint == prepare(prepare.file("elsewhere/x.json", sums(5))).fingerprint


@pytest.mark.parametrize("name", ["tokens", "index.json"])
def test_a_cache_cut_off_halfway_is_rebuilt(prepare, builds, name):
    expected = texts(prepare(sums(20)))
    [path] = (prepare.folder / "cache").rglob(name)
    path.write_bytes(path.read_bytes()[:40])
    assert texts(prepare(sums(20))) == expected
    shutil.move(path.parent, builds[0])  # as a kill before the rename leaves it
    assert texts(prepare(sums(20))) == expected and len(builds) == 3


@pytest.mark.parametrize("name", ["tokens", "targets", "rows"])
def test_a_cache_that_is_zeroed_in_place_is_rebuilt(prepare, builds, name):
    expected = targets(prepare(sums(20)))
    [path] = (prepare.folder / "cache").rglob(name)
    path.write_bytes(bytes(path.stat().st_size))
    assert targets(prepare(sums(20))) == expected and len(builds) == 2


def test_a_filled_cache_is_read_without_writing(prepare, builds, monkeypatch):
    expected = texts(prepare(sums(3)))
    # Root may write anywhere, so permissions would not show this.
    monkeypatch.setattr(cache, "file_lock", Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    assert texts(prepare(sums(3))) == expected
    with pytest.raises(InputError, match="Read-only file system. Set LOOPTRAIN_CACHE"):
        prepare(sums(4))


def test_of_those_that_start_together_one_builds(prepare, builds):
    path = prepare.file("many.jsonl", sums(500))
    with ThreadPoolExecutor(3) as pool:
        assert len({data.fingerprint for data in pool.map(prepare, [path] * 3)}) == len(builds) == 1


def test_max_length_is_held_to_the_model_s_positions(prepare):
    prepare(sums(2))
    assert preparing.prepare_data(prepare.config, prepare.config.model.name, 128).max_length == 128
    prepare(sums(2), max_length=129)
    with pytest.raises(InputError, match="max_length is 129.*at most 128 tokens"):
        preparing.prepare_data(prepare.config, prepare.config.model.name, 128)


@pytest.mark.oldest
def test_the_saved_template_builds_the_prompt_that_the_sandbox_trained(prepare):
    data = prepare([{"messages": ROUND_TRIP, "tools": [TIDES]}])
    served = data.tokenizer.apply_chat_template(
        ROUND_TRIP[:-1], [TIDES], add_generation_prompt=True, tokenize=False
    )
    assert texts(data) == [f"{served}Yes.{END}"] and "<tool_response>" in served


def test_weights_reach_the_examples_and_the_fingerprint_but_not_the_split(prepare):
    def weighted(weight):
        rows = [row | {"w": weight if at % 2 else 1} for at, row in enumerate(sums(10))]
        return prepare(rows, columns={"weight": "w"}, eval_size=2)

    plain, ones, twice, thrice = prepare(sums(10), eval_size=2), weighted(1), weighted(2), weighted(3)
    assert plain.fingerprint == ones.fingerprint and not ones.is_weighted and twice.is_weighted
    assert len({plain.fingerprint, twice.fingerprint, thrice.fingerprint}) == 3
    assert rows_of(twice.eval) == rows_of(plain.eval)
    weights = [each.weight for each in examples(twice.train)]
    assert weights == [1 if row % 2 else 2 for row in rows_of(twice.train)]
    assert twice.report.weighted_rows == weights.count(2) > 0


def test_rows_that_all_have_weight_0_name_the_weights_as_the_cause(prepare):
    with pytest.raises(InputError, match="its weight is 0.*Give some rows a weight above 0"):
        prepare([row | {"w": 0} for row in sums(2)], columns={"weight": "w"})


@pytest.mark.parametrize("method", [{"name": "sft"}, {"name": "grpo", "rewards": ["stops"]}])
def test_a_dump_gives_back_its_tokens_and_weights(prepare, tmp_path, method):
    def prepared(**data):
        tables = {"model": {"name": location}, "data": {"eval_size": 0} | data, "method": method}
        return preparing.prepare_data(build_config(tables), location, None)

    make_tokenizer().save_pretrained(location := str(tmp_path / "tokenizer"))
    rows = [chat("q", "a", "r", f"b{n}", w=0.5 * n) for n in (1, 2, 3)]
    rows[0]["messages"][1]["weight"] = 3
    first = prepared(path=str(prepare.file("rows.jsonl", rows)), columns={"weight": "w"})
    _write_dump(first, Mock(describe_row=lambda _: {}), tmp_path / "dump.jsonl")
    again = prepared(path=str(tmp_path / "dump.jsonl"))
    before, after = (
        [(each.key, each.weight, each.token_weights.tolist()) for each in examples(data.train)]
        for data in (first, again)
    )
    assert before == after and again.is_weighted and again.prompting.style == "chat"
