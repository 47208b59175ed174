"""The user's own function over rows."""

import shutil
import sys

import pytest

import looptrain
from looptrain.cli import main
from looptrain.errors import InputError
from tests.data.bench import exchanges, texts
from tests.runs import LORA

ROWS = [{"word": "reef", "times": 2}, {"word": "bend", "times": 0}, {"word": "hitch", "times": 1}]
REPEAT = """
def rows(row):
    print("not on stdout")
    made = [{"prompt": f"{row['word']} {n}", "completion": row["word"].upper()} for n in range(row["times"])]
    return made[0] if len(made) == 1 else made or None
"""


def named(prepare, code):
    return f"{prepare.file('prep.py', code)}:rows"


def test_rows_that_are_added_and_dropped_are_counted(prepare, capsys):
    data = prepare(ROWS, transform=named(prepare, REPEAT))
    assert exchanges(data) == [("reef 0", "REEF"), ("reef 1", "REEF"), ("hitch 0", "HITCH")]
    source = data.report.sources[0]
    assert source["dropped"] == {"data.transform returned no row": {"count": 1, "rows": [2]}}
    assert source["changed"] == {"added by data.transform": {"count": 1, "rows": [1]}}
    assert source["transform"].endswith("prep.py:rows") and not capsys.readouterr().out


def test_it_applies_to_eval_path(prepare):
    held_out = prepare.file("held.jsonl", [{"word": "coil", "times": 1}])
    data = prepare(ROWS, transform=named(prepare, REPEAT), eval_path=str(held_out))
    assert "COIL" in texts(data, data.eval)[0]


def test_an_edit_to_it_or_to_a_module_beside_it_rebuilds_the_cache(prepare):
    code = "from rope_words import END\ndef rows(row): return {'prompt': row['word'], 'completion': %r + END}"
    for answer, end in ("a", "."), ("b", "."), ("b", "?!"):
        prepare.file("rope_words.py", f"END = {end!r}")
        assert exchanges(prepare(ROWS, transform=named(prepare, code % answer)))[0] == ("reef", answer + end)


def test_an_error_names_the_function_the_file_and_the_row(prepare):
    transform = named(prepare, "def rows(row):\n    return {'text': row['word'] * (2 // row['times'])}")
    message = r"rows.jsonl, line 2: data.transform .*prep.py:rows raised ZeroDivisionError.*line 2 of prep.py"
    with pytest.raises(InputError, match=message):
        prepare(ROWS, transform=transform)
    assert len(prepare(ROWS, transform=transform, bad_rows="skip").train) == 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def rows(row): return 'text'", "Return a dict of columns"),
        ("def rows(row): return {'text': {1}}", "it holds a set"),
        ("def rows(row): pass", "Check that the function returns its row"),
        ("def other(row): pass", "has no function rows"),
        ("def rows(row:", "loading .*prep.py raised SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_used_says_why(prepare, code, message):
    with pytest.raises(InputError, match=message):
        prepare(ROWS, transform=named(prepare, code))


def test_its_state_is_not_disturbed_by_format_1s_second_look_at_the_labels(prepare, as_format_1):
    code = "seen = set()\ndef rows(row): return None if row['q'] in seen else seen.add(row['q']) or row"
    rows = [{"q": f"Q{n}", "a": "A", "label": n // 60} for n in range(130)]
    as_format_1()
    assert len(prepare(rows, transform=named(prepare, code)).train) == 130


def test_each_source_gets_the_helper_beside_its_own_file_even_if_imported_late(prepare):
    code = "def rows(row):\n    import rope_kind\n    return {'q': 'Which?', 'a': rope_kind.NAME}"
    path = str(prepare.file("one.jsonl", ROWS[:1]))
    sources = [{"path": path, "transform": f"{prepare.file(f'{n}/prep.py', code)}:rows"} for n in range(2)]
    for names in ("hemp", "sisal"), ("cotton", "jute"):
        for n, name in enumerate(names):
            prepare.file(f"{n}/rope_kind.py", f"NAME = {name!r}")
        assert tuple(answer for _, answer in exchanges(prepare(sources=sources))) == names


def test_only_eval_runs_a_runs_transform_and_finds_its_package_from_another_folder(
    prepare, tiny_run, tmp_path, monkeypatch
):
    mark = tmp_path / "it ran"
    prepare.file("project/rope_tools/same.py", f"open({str(mark)!r}, 'w').close()\ndef same(row): return row")
    prepare.file("project/rope_tools/rows.py", "from rope_tools.same import same")
    monkeypatch.chdir(tmp_path / "project")
    settings = {"data.transform": "rope_tools.rows:same", "train.max_steps": 1, "eval.max_new_tokens": 2}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        looptrain.train(tiny_run(LORA, settings))
    for name in [name for name in sys.modules if name.startswith("rope_tools")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.chdir(tmp_path)
    mark.unlink()
    run = str(shutil.copytree(tmp_path / "run", tmp_path / "received"))
    assert main(["chat", run, "--prompt", "1+1", "--max-new-tokens", "2"]) == 0
    assert main(["export", run, "--format", "merged"]) == main(["report", run]) == 0
    assert not mark.exists()
    assert main(["eval", "run", "--no-forgetting"]) == 0 and mark.exists()


@pytest.mark.slow
def test_its_own_kind_of_text_reaches_a_worker(prepare):
    code = "class Clean(str): pass\ndef rows(row): return {'q': Clean(row['word']), 'a': Clean('Yes.')}"
    assert exchanges(prepare(ROWS, transform=named(prepare, code), workers=2))[0] == ("reef", "Yes.")
