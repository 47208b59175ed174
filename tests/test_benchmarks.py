"""The benchmarks' content: who raced, on which tokens, and to what loss. Never their speed."""

import json
import re
import subprocess
import sys

import pytest

from benchmarks import tasks
from benchmarks.gpu import race_peer, verdict
from benchmarks.race import OUT_OF_MEMORY, OUT_OF_TIME, Result
from benchmarks.settings import Setting
from benchmarks.survey import survey
from tests.runs import ROOT
from tests.tiny import write_jsonl

SHARED, OWN, ANSWER = 30, 3, 5


@pytest.fixture(scope="module")
def sections(tmp_path_factory):
    """The small GPU benchmark's output by heading, for a dump of 40 rows."""
    rows = []
    for index in range(40):
        ids = [*range(500, 500 + SHARED), *[600 + index] * OWN, *range(700, 700 + ANSWER)]
        rows.append({"input_ids": ids, "labels": [-100] * (SHARED + OWN) + ids[-ANSWER:]})
    dump = write_jsonl(tmp_path_factory.mktemp("dump") / "dump.jsonl", rows)
    options = ["--small", "--compile", "false", "--peers", "trainer", "--only", "tools"]
    command = [sys.executable, ROOT / "benchmarks/gpu.py", *options, "--dump", f"tools={dump}"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return {re.split("[:\n]", part)[0]: part for part in outcome.stdout.split("\n## ")}


def table(section):
    """The first table's rows, by the names of its columns."""
    lines = re.search(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def number(text):
    return float(re.match(r"[\d,.]+", text)[0].replace(",", ""))


@pytest.mark.slow
def test_all_contenders_are_timed_on_the_same_tokens_and_learn_the_same(sections):
    race, tokens = "1b, tools", 2 * 16 * (SHARED + OWN + ANSWER)
    rows = table(sections[race])
    assert [row["Contender"] for row in rows] == ["looptrain", "trainer", "trainer"]
    assert [number(row["Tokens"]) for row in rows] == [tokens] * 3
    before = number(sections[race].partition("before training: ")[2])
    losses = [number(row["Held-out loss"]) for row in rows]
    assert before - max(losses) > 0.003
    assert max(losses) - min(losses) < 0.001


@pytest.mark.slow
def test_looptrain_computes_a_shared_prefix_once_a_step(sections):
    # A row's last token predicts nothing, and is left out.
    assert f"computed {2 * (SHARED + 16 * (OWN + ANSWER - 1))} tokens" in sections["1b, tools"]


@pytest.mark.slow
def test_the_summary_compares_with_the_fastest_peer_and_a_profile_is_shown(sections):
    summary = table(sections["Summary"])
    assert [row["Race"] for row in summary] == ["1b, tools"]
    for row in summary:
        ours, *peers = (number(each["Tokens/s (range)"]) for each in table(sections[row["Race"]]))
        assert number(row["Ratio (range)"]) == pytest.approx(ours / max(peers), rel=0.01, abs=0.01)
    assert "| `aten::" in sections["1b, tools"]


def test_length_grouping_keeps_the_rows_and_spreads_the_long_ones():
    steps = [[{"input_ids": [0] * n} for n in lengths] for lengths in ([8, 1, 5, 4], [2, 7, 3, 6])]
    arranged = Setting.named("grouped-2").arrange(steps)
    assert [[len(row["input_ids"]) for row in step] for step in arranged] == [[1, 2, 5, 6], [3, 4, 7, 8]]


def test_a_peer_out_of_memory_tries_checkpointing_and_its_fastest_setting_is_compiled():
    def run(setting):
        if setting.rows == 2 and not setting.checkpointing:
            return Result("trainer", setting, {"error": OUT_OF_MEMORY})
        return Result("trainer", setting, {"tokens": [100], "seconds": [1 + setting.checkpointing]})

    results = race_peer(run, [Setting("padded", 1), Setting("padded", 2)], compiled=True)
    names = [str(each.setting) for each in results]
    assert names == ["padded-1", "padded-2", "padded-2+checkpointing", "padded-1+compiled"]


def test_a_race_that_is_cut_short_gives_no_ratio():
    finished = {"tokens": [100], "seconds": [1]}
    results = [Result("looptrain", {}, finished), Result("trainer", Setting("padded", 1), finished)]
    assert verdict("8b", "long", results)[3:] == ["1.00× (1.00 to 1.00)", "1.1×"]
    results.append(Result("trainer", Setting("padded", 1, compiled=True), {"error": OUT_OF_TIME}))
    assert verdict("8b", "long", results)[3] == "cut short for time"


@pytest.mark.parametrize(
    ("architecture", "outcome"),
    [
        ("qwen3_vl", "right: tree"),
        ("llama4_text", "right: "),  # its router is a linear layer that returns two things
        ("laguna", "right: tree"),  # PEFT renames its shared experts wrongly as it loads an adapter
        ("janus", "right: tree"),  # its `generate` drops the logits processor
        ("blip-2", "refused: model.name: blip-2 cannot be trained on text"),
    ],
)
def test_the_survey(tmp_path, architecture, outcome):
    assert ": ".join(survey(architecture, tmp_path)).startswith(outcome)


@pytest.mark.slow
def test_the_sampler_and_generate_are_timed_on_the_same_answers(sections):
    lines = [json.loads(line) for line in sections["Sampler"].splitlines() if line.startswith("{")]
    assert [line["contender"] for line in lines] == ["looptrain", "generate, 64 at once"] * 2
    assert all(
        line["fault"] is None and line["equal_answers"] > 60 for line in lines
    )  # a near tie may differ
    assert 64 * 10 < lines[0]["tokens"] < 64 * 80  # the answers end at different lengths


@pytest.mark.slow
def test_classes_are_timed_on_the_same_probabilities(tiny_model, capsys):
    tasks.main(["--model", str(tiny_model()), "--only", "classes", "--class-rows", "1", "--rounds", "1"])
    assert json.loads(capsys.readouterr().out)["classes"]["largest difference"] < 1e-4
