"""No command replaces a file unasked."""

import os
import shutil
from pathlib import Path
from threading import Thread

import pytest

import looptrain
from looptrain.cli import main
from looptrain.errors import InputError
from looptrain.inference.predictor import Predictor
from looptrain.storage.outputs import Output, Protected
from tests.runs import LORA, settings, write_config
from tests.tiny import sums, write_jsonl

COMMANDS = {
    "predict": ("predict {run} --data ask.jsonl --max-new-tokens 2 --out", "out.jsonl"),
    "eval": ("eval {run} --scores --no-forgetting --out", "out.jsonl"),
    "report": ("report {run} --out", "out.html"),
    "inspect": ("inspect --config {run}.toml --dump", "out.jsonl"),
    "init": ("init {run}.jsonl --model base --out", "out.toml"),
}


@pytest.fixture(scope="module")
def _project(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shutil.copytree(tiny_model(), "base")
        write_jsonl(Path("ask.jsonl"), sums(2))
        for name in "ab":
            rows = write_jsonl(Path(f"{name}.jsonl"), sums(12))
            config = settings("base", rows, name, LORA, {"train.max_steps": 1, "train.packing": "padded"})
            looptrain.train(looptrain.load_config(write_config(config, Path(f"{name}.toml"))))
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(_project, tmp_path / "project"))


def command(name, out=None, *flags, run="a"):
    words, default = COMMANDS[name]
    return main([*words.format(run=run).split(), out or default, *flags])


@pytest.mark.parametrize("name", COMMANDS)
def test_only_its_own_unedited_output_is_replaced_unasked(name, capsys):
    out = Path(COMMANDS[name][1])
    out.write_text("mine")
    assert command(name) == 2 and "--overwrite" in capsys.readouterr().err
    assert out.read_text() == "mine"
    assert (command(name, None, "--overwrite"), command(name)) == (0, 0)
    own = out.read_bytes()
    assert own != b"mine" and command(name, run="b") == 2 and out.read_bytes() == own
    out.write_bytes(own + b"\n")
    assert command(name) == 2 and "has changed since" in capsys.readouterr().err
    assert out.read_bytes() == own + b"\n" and not list(Path().glob(".*"))


def test_one_command_does_not_replace_anothers_output():
    assert (command("inspect"), command("predict"), command("eval")) == (0, 2, 2)


@pytest.mark.parametrize(
    ("name", "out"),
    [
        ("predict", "a/metrics.jsonl"),
        ("predict", "b/samples.jsonl"),
        ("predict", "a.jsonl"),
        ("predict", "link.jsonl"),
        ("eval", "a/../a/metrics.jsonl"),
        ("report", "b/report.html"),
        ("inspect", "a.toml"),
        ("inspect", "a/config.toml"),
        ("inspect", "a/final/prompting.json"),
        ("inspect", "base/config.json"),
        ("init", "a/config.toml"),
        ("init", "a.jsonl"),
    ],
)
def test_inputs_and_a_runs_own_files_are_never_replaced(name, out, capsys):
    Path("link.jsonl").symlink_to("ask.jsonl")
    before = Path(out).read_bytes()
    assert command(name, out, "--overwrite") == 2 and "would overwrite" in capsys.readouterr().err
    assert Path(out).read_bytes() == before


def test_a_run_writes_its_own_page_again():
    assert (main(["report", "a"]), main(["report", "a", "b"]), main(["report", "b", "a"])) == (0, 0, 0)


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_work(monkeypatch, capsys):
    predict, out = Predictor.predict, Path("out.jsonl")
    monkeypatch.setattr(Predictor, "predict", lambda *given: out.write_text("mine") and predict(*given))
    assert command("predict") == 2 and out.read_text() == "mine"
    assert command("predict", None, "--overwrite") == 0 and "Continuing after 2" in capsys.readouterr().err


def test_a_claimed_path_is_refused_to_others_and_a_kills_draft_goes(capsys):
    output = Output(Path("out.jsonl"), "another", Protected())
    with output.claimed():
        assert command("eval") == 2 and "Another command is writing" in capsys.readouterr().err
        with pytest.raises(InputError), output.writing() as draft:
            raise InputError
    draft.write_text("half of it")
    assert command("predict") == 0 and not list(Path().glob(".*"))


def test_a_dump_can_go_to_a_pipe():
    os.mkfifo("pipe")
    lines = []
    reader = Thread(target=lambda: lines.extend(Path("pipe").read_text().splitlines()), daemon=True)
    reader.start()
    assert command("inspect", "pipe") == 0
    reader.join(10)
    assert len(lines) == 12 and Path("pipe").is_fifo()
