import io
import json
import sys
import time

import pytest

from looptrain import terminal
from looptrain.reporting.reporter import StepProgress
from looptrain.runs.history import read_lines
from tests.reporting.runs import crash_and_resume, evaluate, open_reporter, step_line


def test_a_resume_cuts_both_files_back_and_keeps_the_first_answers(tmp_path, capsys):
    folder = crash_and_resume(tmp_path)
    lines = read_lines(folder.metrics)
    losses = [(line["step"], line["train/loss"]) for line in lines if "train/loss" in line]
    assert losses == [(1, 1), (2, 1 / 2), (3, 1 / 3), (4, 1 / 4), (5, 0.5), (6, 0.25)]
    assert [line["step"] for line in lines if "eval/loss" in line] == [0, 3, 6]
    assert [line["step"] for line in read_lines(folder.samples)] == [0, 3, 6]
    output = capsys.readouterr()
    last = output.err.partition("eval at step 6")[2]
    assert "loss 2 (from 3)" in last and "answer 0" in last and "answer 6" in last
    assert output.out == ""


@pytest.mark.parametrize("torn", [b'{"step": 2, "train/lo', b'{"step": 2, "x": "\xe2\x82', b"\0\0\0"])
def test_a_torn_line_is_dropped(tmp_path, torn):
    open_reporter(tmp_path).step(step_line(1))
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(torn)
    open_reporter(tmp_path, step=1).step(step_line(2))
    assert [json.loads(text)["step"] for text in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
    ]


def test_metrics_that_are_not_finite_are_written_as_null(tmp_path):
    reporter = open_reporter(tmp_path)
    reporter.step(step_line(1) | {"train/loss": None, "train/perplexity": float("inf"), "train/skipped": 1})
    evaluate(reporter, 1, float("nan"))
    step, evaluation = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert step["train/perplexity"] is None and evaluation["eval/loss"] is None


def test_other_ranks_do_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    crash_and_resume(tmp_path, **{"log.trackers": ["wandb"]})
    assert {path.name for path in tmp_path.iterdir()} == {"config.toml", "preflight.json", "summary.json"}
    assert capsys.readouterr() == ("", "")


def test_a_sample_cannot_steer_the_terminal(tmp_path, capsys):
    evaluate(open_reporter(tmp_path), 1, 1.0, text="\x1b[2J[bold]")
    printed = capsys.readouterr().err
    assert "\\x1b[2J[bold]" in printed and "\x1b" not in printed


def test_a_log_gets_a_plain_line_every_ten_seconds(capsys):
    now = 0
    progress = StepProgress(100, 108, clock=lambda: now)
    for step in range(101, 109):
        now += 4
        progress.step(step_line(step, 0.5))
    assert capsys.readouterr().err.split("\n")[:-1] == [
        f"step {step}/108  loss 0.5  lr 1.0e-04  1,234 tok/s  00:{left} left"
        for step, left in ((101, 28), (104, 16), (107, "04"), (108, "00"))
    ]


def test_a_log_shows_only_work_that_takes_long(monkeypatch, capsys):
    with terminal.progress("Quick", 1, "B") as advance:
        advance(1)
    monkeypatch.setattr(terminal, "_LOG_SECONDS", 0.01)
    with terminal.progress("Slow", 2, "B") as advance:
        time.sleep(0.02)
        advance(1)
    [line] = capsys.readouterr().err.splitlines(keepends=True)
    assert line.startswith("Slow:  50%") and line.endswith("\n")


@pytest.mark.parametrize("stream", ["stderr", "stdout"])
def test_a_terminal_gets_one_bar_even_through_the_launchers_pipe(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    getattr(sys, stream).isatty = lambda: True
    progress = StepProgress(0, 3)
    for step in (1, 2, 3):
        progress.step(step_line(step))
    progress.close()
    drawn = sys.stderr.getvalue()
    assert drawn.count("\n") == 1
    assert all(
        part in drawn.split("\r")[-1] for part in ("100%", "loss 0.3333", "lr 1.0e-04", "tok/s", "left")
    )
