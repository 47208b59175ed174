"""A stopped run whose data, reader or folder is no longer as it was."""

import re
import shlex
import shutil

import pytest

import looptrain
from looptrain.cli import main
from looptrain.data.read import sources
from looptrain.data.read.arrow_rows import arrow_rows
from looptrain.data.read.row import FileRows
from looptrain.training import resume_checks
from tests import faults
from tests.runs import LORA, curve, summary, write_config
from tests.tiny import sums, write_jsonl


def stop_after_a_step(config):
    with faults.signalled(2):
        looptrain.train(config)


def test_a_run_resumes_and_evaluates_on_the_commit_that_it_began_with(tiny_run, monkeypatch, tmp_path):
    read = []

    def hub_rows(source, commit, *_):
        read.append(commit)
        return FileRows(arrow_rows(source.path, sums(23, seed=len(commit))))

    monkeypatch.setattr(sources, "hub_rows", hub_rows)
    monkeypatch.setattr(sources, "hub_commit", lambda *_: "first")
    config = tiny_run(LORA, {"data.path": "team/sums", "eval.max_new_tokens": 2})
    stop_after_a_step(config)
    monkeypatch.setattr(sources, "hub_commit", lambda *_: "second")
    monkeypatch.setenv("LOOPTRAIN_CACHE", str(tmp_path / "another machine"))
    assert looptrain.train(config).status == "finished"
    assert main(["eval", str(tmp_path / "run")]) == 0
    assert set(read) == {"first"}
    assert summary(tmp_path / "run")["learning"]["data_commits"] == {"team/sums": "first"}


@pytest.mark.parametrize(
    "now", [sums(23, seed=1), [{"left": 1, "right": 2}]], ids=["other tokens", "refused"]
)
def test_a_corrected_reading_says_so_and_how_to_go_on_from_the_weights(tiny_run, monkeypatch, tmp_path, now):
    data = write_jsonl(tmp_path / "rows.jsonl", sums(23))
    config = tiny_run(LORA, {"data.path": str(data)})
    stop_after_a_step(config)
    write_jsonl(data, now)  # which, with the next line, stands for another release's reading
    monkeypatch.setattr(resume_checks, "code_digest", lambda: "another release")
    with pytest.raises(looptrain.InputError, match="the newer versions read them differently") as raised:
        looptrain.train(config)
    flag = shlex.split(re.search("--train.init_from .*", str(raised.value))[0])
    write_jsonl(data, sums(23, seed=1))
    words = ["--config", str(write_config(config, tmp_path / "x.toml")), f"--train.output_dir={tmp_path}/new"]
    assert main([*words, *flag]) == 0


def test_a_moved_run_continues_where_it_is(tiny_run, tmp_path):
    stop_after_a_step(tiny_run(LORA))
    moved = shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    assert main(["--config", str(moved / "config.toml")]) == 0
    assert len(curve(moved)) == 5 and not (tmp_path / "run").exists()


def test_a_home_folder_in_init_from_and_brackets_in_a_path(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    data = write_jsonl(tmp_path / "faq [final].jsonl", sums(23))
    short = LORA | {"data.path": data.name, "train.max_steps": 1, "eval.max_new_tokens": 2}
    looptrain.train(tiny_run(short))
    looptrain.train(tiny_run(short, {"train.init_from": "~/run/checkpoints/step-1"}, name="next"))
    assert curve(tmp_path / "next", "eval/loss")[0] == curve(tmp_path / "run", "eval/loss")[-1]
    monkeypatch.chdir(tmp_path / "next")
    assert main(["eval", "."]) == 0
