"""Several sources together, and what a source's settings may ask for."""

import json
import resource

import pytest

from looptrain.data.prepare import prepare_data
from looptrain.errors import InputError
from tests.data.bench import chat, exchanges, texts


def source(prepare, name, numbers, **settings):
    return {"path": str(prepare.file(name, [chat(f"Q{n}", f"A{n}") for n in numbers])), **settings}


@pytest.mark.parametrize("second", [range(3, 9), range(3)], ids=["some repeat", "all repeat"])
def test_dedupe_drops_what_an_earlier_source_has(prepare, second):
    sources = [source(prepare, "a.jsonl", range(6)), source(prepare, "b.jsonl", second)]
    data = prepare(sources=sources, dedupe=True, eval_size=1)
    kept = texts(data) + texts(data, data.eval)
    assert len(kept) == len(set(kept)) == len({*range(6), *second}) and data.report.dropped == {
        "duplicate": 3
    }


def test_eval_path_has_the_settings_that_all_sources_share(prepare):
    sources = [source(prepare, name, range(2), system="Be brief.") for name in ("a.jsonl", "b.jsonl")]
    data = prepare(sources=sources, eval_path=source(prepare, "held.jsonl", [7])["path"])
    assert "Be brief." in texts(data, data.eval)[0]


def test_eval_path_is_read_with_the_templates(prepare):
    held_out = prepare.file("held.jsonl", [{"de": "Tau", "en": "rope"}])
    data = prepare(
        [{"de": "Boot", "en": "boat"}], prompt="{de}?", completion="{en}!", eval_path=str(held_out)
    )
    assert "Tau?" in texts(data, data.eval)[0] and "rope!" in texts(data, data.eval)[0]


def test_fifty_sources_need_few_open_files(prepare):
    sources = [source(prepare, f"{n}.jsonl", [n]) for n in range(50)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert exchanges(prepare(sources=sources)) == [(f"Q{n}", f"A{n}") for n in range(50)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_notice_of_many_files_is_given_once(prepare):
    for n in range(30):
        path = prepare.file(f"parts/{n}.csv", f"q,a\n{n},café\n".encode("cp1252"))
    [warning] = prepare(path.parent).report.warnings
    assert "29 more like this" in warning


def test_skipped_lines_are_a_count(prepare):
    path = prepare.file("bad.jsonl", json.dumps(chat("Q", "A")) + "\n" + "{broken\n" * 2_000)
    [tally] = prepare(path, bad_rows="skip").report.sources[0]["dropped"].values()
    assert tally == {"count": 2_000, "rows": list(range(2, 12))}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("set", {"subset": "enlgish"}, "no subset enlgish. Set data.subset to one of: english, french"),
        ("set/english/rows.jsonl", {"split": "dev"}, "split"),
        ("wrapped.json", {"split": "dev"}, "dev"),
        ("wrapped.json", {"revision": "v1"}, "data.revision pins a data set on the Hub"),
    ],
)
def test_a_subset_split_or_revision_that_the_path_lacks_is_refused(prepare, name, settings, message):
    for language in "english", "french":
        source(prepare, f"set/{language}/rows.jsonl", range(2))
    prepare.file("wrapped.json", json.dumps({"train": [chat("Q", "A")], "test": [chat("R", "B")]}))
    with pytest.raises(InputError, match=message):
        prepare(prepare.folder / name, **settings)


def test_a_subset_of_a_single_file_is_only_a_warning(prepare):
    data = prepare(source(prepare, "rows.jsonl", range(2))["path"], subset="0625")
    assert len(data.train) == 2 and "no subset 0625, so all of it was read" in data.report.warnings[0]


def test_a_name_with_brackets_is_a_file_and_no_pattern(prepare):
    assert len(prepare(source(prepare, "faq [final].jsonl", range(2))["path"]).train) == 2


def test_a_limit_caps_the_rows_that_nested_trees_give(prepare, shared_data):
    assert prepare(shared_data / "oasst_trees.jsonl", limit=30).report.rows == 30


def test_format_1_read_an_eval_path_of_another_layout_as_data_alone_says(prepare):
    path, columns = (
        str(prepare.file("de.jsonl", [{"F": "Wo?", "L": "Da."}])),
        {"prompt": "F", "completion": "L"},
    )
    sources = [{"path": path, "columns": columns}] * 2
    with pytest.raises(InputError, match="settings of the training data"):
        prepare(sources=sources, eval_path=source(prepare, "held.jsonl", [7])["path"])
    data = prepare_data(prepare.config, prepare.config.model.name, None, stored_format=1)
    assert "Q7" in texts(data, data.eval)[0]
