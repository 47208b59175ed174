"""Code that a run folder names. Another user is one with another cache."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import looptrain
from looptrain.cli import main
from looptrain.errors import InputError
from looptrain.runs.signature import Signature
from looptrain.runs.stored import StoredRun
from looptrain.runs.trusted_code import require_trusted, trust
from tests.runs import LORA, settings, write_config
from tests.tiny import save_model, sums, write_jsonl

MARK = "from pathlib import Path\nPath('RAN').touch()\n"
QUICK = {"train.max_steps": 1, "train.packing": "padded", "eval.max_new_tokens": 2}
PREDICT = "predict run --data rows.jsonl --out out.jsonl --max-new-tokens 1"
CHAT = "chat run --prompt Hi --max-new-tokens 1"
EVAL = "eval run --no-forgetting"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / "cache"))
    write_jsonl(Path("rows.jsonl"), sums(9))


def train(model, *changes, name="run"):
    looptrain.train(settings(model, "rows.jsonl", name, LORA, QUICK, *changes))
    Path("RAN").unlink(missing_ok=True)


def forget():
    shutil.rmtree("cache/trusted-code", ignore_errors=True)


def outcome(command):
    """The exit code, and whether the code ran."""
    code, ran = main(command.split()), Path("RAN").exists()
    Path("RAN").unlink(missing_ok=True)
    return code, ran


def test_a_transform_runs_only_for_who_trained_with_it_or_trusts_it(tiny_model, capsys):
    Path("prep.py").write_text(f"{MARK}def rows(row):\n    return row\n")
    train(tiny_model(), {"data.transform": "prep.py:rows"})
    assert outcome(PREDICT) == (0, True)
    forget()
    assert outcome(PREDICT) == outcome(EVAL) == (2, False)
    assert (
        "data.transform: prep.py:rows" in (printed := capsys.readouterr().err) and "--trust-code" in printed
    )
    with pytest.raises(InputError, match="trust_code=True"):
        looptrain.load("run").predict(sums(1))
    for needs_none in CHAT, "report run", "export run --format merged", f"{PREDICT} --columns prompt=prompt":
        assert outcome(needs_none) == (0, False)
    assert outcome(f"{PREDICT} --transform prep.py:rows") == (0, True)

    Path("run/final").rename("final")  # an unfinished run's prompts follow from its data
    for command in CHAT, "export run --format merged", "push run --repo a/b":
        assert outcome(command.replace(" run ", " run/checkpoints/step-1 ")) == (2, False)
    assert capsys.readouterr().err.count("--trust-code") == 3
    Path("final").rename("run/final")

    assert outcome(f"{PREDICT} --trust-code") == outcome(PREDICT) == (0, True)


def test_scores_and_rewards_stop_only_eval(tiny_model):
    Path("mine.py").write_text(
        f"{MARK}def score(*_, **__):\n    return 1\n"
        "def reward(completions, **_):\n    return list(range(len(completions)))\n"
    )
    train(tiny_model(), {"eval.scores": ["mine.py:score"]})
    grpo = {"name": "grpo", "rewards": ["mine.py:reward"], "group_size": 2, "max_new_tokens": 2}
    train(tiny_model(), {f"method.{key}": value for key, value in grpo.items()}, name="grpo")
    forget()
    assert outcome(EVAL) == outcome("eval grpo") == outcome("eval run grpo") == (2, False)
    assert outcome(f"{EVAL} --scores stops") == outcome(PREDICT) == (0, False)
    assert looptrain.load("run", trust_code=True).evaluate(forgetting=False) and Path("RAN").exists()


def with_own_code(folder):
    save_model(folder)
    (folder / "own.py").write_text(
        f"{MARK}from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"class Model(LlamaForCausalLM):\n    name = '{folder.name}'\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_runs_trust_remote_code_is_not_obeyed(tmp_path, capsys):
    train(with_own_code(tmp_path / "base"), {"model.trust_remote_code": True})
    assert outcome(CHAT)[0] == 0
    (tmp_path / "base/own.py").write_text((tmp_path / "base/own.py").read_text() + "# another's\n")
    for command in (
        CHAT,
        PREDICT,
        EVAL,
        "export run --format merged",
        "push run/checkpoints/step-1 --repo a/b",
    ):
        assert outcome(command) == (2, False)
        assert "model.trust_remote_code" in capsys.readouterr().err
    assert outcome(f"{CHAT} --trust-code")[0] == 0


def test_a_later_stage_runs_none_of_the_earlier_ones_code(tmp_path):
    Path("prep.py").write_text(f"{MARK}def rows(row):\n    return row\n")
    base = with_own_code(tmp_path / "base")
    train(base, {"model.trust_remote_code": True, "data.transform": "prep.py:rows"})
    forget()
    (base / "own.py").write_text("raise SystemExit('it ran')")
    starts = (
        {"model.name": "run"},
        {"lora.adapter": "run/final"},
        {"train.init_from": "run/checkpoints/step-1"},
    )
    for number, start in enumerate(starts):
        looptrain.train(settings(base, "rows.jsonl", f"next-{number}", LORA, QUICK, start))
    assert not Path("RAN").exists()
    adapter = Path("run/final/adapter_config.json")
    megatron = {"megatron_config": {"a": 1}, "megatron_core": "prep"}
    adapter.write_text(json.dumps(json.loads(adapter.read_text()) | megatron))
    with pytest.raises(InputError, match="Megatron"):
        train(base, starts[1], name="last")
    assert not Path("RAN").exists()


def named(changes, path="run"):
    """A run folder that holds only its config and summary."""
    folder = StoredRun(Path(path))
    folder.path.mkdir(exist_ok=True)
    write_config(settings("team/base", "rows.jsonl", path, changes), folder.config_file)
    folder.summary_file.record_setup(1, {}, {}, Signature(settings={}, format=2), "..")
    return folder


def is_trusted(folder, use="data.transform"):
    try:
        require_trusted(StoredRun(folder.path), use)
    except InputError:
        return False
    return True


def test_a_teachers_code_and_each_revision_count_by_themselves(tmp_path):
    distill = {"method.name": "distill", "model.trust_remote_code": True}
    trust(named(distill | {"method.teacher": "team/teacher"}))
    run = named(distill | {"method.teacher": str(with_own_code(tmp_path / "teacher"))})
    assert (is_trusted(run, "model"), is_trusted(run, "method.teacher")) == (True, False)
    assert not is_trusted(named({"model.trust_remote_code": True, "model.revision": "other"}), "model")


@pytest.mark.parametrize("name", ["tools.rows:clean", "tools/rows.py:clean"])
def test_the_record_covers_the_function_and_what_it_imports_and_runs_nothing(name, tmp_path, monkeypatch):
    (project := tmp_path / "project/tools").mkdir(parents=True)
    monkeypatch.chdir(project.parent)
    for file, text in {"__init__": "", "rows": "from . import words", "words": ""}.items():
        (project / f"{file}.py").write_text(MARK + text)
    run = named({"data.transform": name})
    assert not is_trusted(run)
    trust(run)
    assert not is_trusted(named({"data.transform": name.replace("clean", "other")}, "second"))

    copy = shutil.copytree(project.parent, tmp_path / "copy")
    assert is_trusted(StoredRun(copy / "run"))
    for folder in project.parent, copy:
        (folder / "flash_attn.py").write_text(MARK)
    assert is_trusted(run) and not is_trusted(StoredRun(copy / "run"))
    for file in "words.py", "__init__.py":
        trust(run)
        (project / file).write_text("edited = True")
        assert not is_trusted(run) and not list(tmp_path.rglob("RAN"))


def test_an_installed_librarys_function_needs_trust_too(monkeypatch):
    run = named({"data.transform": "copy:copy"})
    assert not is_trusted(run)
    trust(run)
    monkeypatch.chdir("run")
    assert is_trusted(StoredRun(Path()))
