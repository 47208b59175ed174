import json
import subprocess
import sys

import pytest

from looptrain.cli import main
from tests.data.bench import chat, trl_template
from tests.tiny import make_tokenizer, sums, write_jsonl


@pytest.fixture
def inspect(tiny_model, tmp_path, capsys):
    def run(rows, *words, code=0):
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        config = tmp_path / "run.toml"
        config.write_text(f"[model]\nname = '{tiny_model()}'\n[data]\npath = '{path}'\n")
        assert main(["inspect", "--config", str(config), *map(str, words)]) == code
        printed = capsys.readouterr()
        return printed.err if code else json.loads(printed.out) if "--json" in words else printed.out

    return run


def test_the_counts_are_those_of_the_dump(inspect, tmp_path):
    report = inspect(sums(40), "--json", "--dump", tmp_path / "dump.jsonl", "--data.eval_size", 4)
    lines = [json.loads(line) for line in (tmp_path / "dump.jsonl").read_text().splitlines()]
    train = [line for line in lines if line["split"] == "train"]
    assert (report["rows"], report["train_examples"], report["eval_examples"], report["steps"]) == (
        40,
        36,
        4,
        3,
    )
    assert report["tokens"] == sum(len(line["input_ids"]) for line in train)
    assert report["targets"] == sum(label != -100 for line in train for label in line["labels"])
    for bar in report["histogram"]:
        assert bar["count"] == sum(bar["from"] <= len(line["input_ids"]) <= bar["to"] for line in lines)
    assert sum(bar["count"] for bar in report["histogram"]) == 40 and report["memory"]["needed_bytes"] > 0
    for line in lines:
        answer = make_tokenizer().decode([label for label in line["labels"] if label != -100])
        assert answer == sums(40)[line["row"] - 1]["completion"] + "<|im_end|>"


def test_a_dump_trains_as_the_data_did(inspect, tmp_path):
    (template := tmp_path / "t.jinja").write_text(trl_template("qwen3"))
    rows = [chat(f"q{n}", "a", "r", "b") for n in range(20)]
    first = inspect(rows, "--json", "--dump", tmp_path / "dump.jsonl", "--model.chat_template", template)
    again = inspect(tmp_path / "dump.jsonl", "--json", "--train.seed", 1)
    assert (again["fingerprint"], again["train_rows"], again["train_examples"]) == (
        first["fingerprint"],
        19,
        38,
    )
    assert inspect(tmp_path / "dump.jsonl", "--json", "--data.eval_size", 0)["train_examples"] == 40


def test_the_saving_of_equal_rows(inspect):
    assert inspect(sums(1) * 4, "--json")["prefix_saving"] == pytest.approx(0.75, abs=0.01)


@pytest.mark.oldest
def test_the_page_marks_targets_without_colour_and_passes_no_control_character(inspect):
    rows = [{"prompt": "\x1b[2J[bold]:smile:", "completion": "a\x07b", "odd\x1b]0;": 1}] * 3
    page = inspect(rows, "--train.warmup", 100)
    assert (
        "⟦a\\x07b<|im_end|>⟧" in page and "\\x1b[2J[bold]:smile:" in page and not {"\x1b", "\x07"} & set(page)
    )
    assert all(
        text in page
        for text in ("prompt_completion", "2 duplicates", "keeps 99%", "warmup of 100 steps", "GiB")
    )


def test_text_from_the_data_stands_only_under_examples(inspect):
    rows = [chat("SECRET", "SECRET" * n) for n in range(30)] + [{"messages": [{"role": "SECRET"}]}]
    report = inspect(
        rows, "--json", "--data.bad_rows", "skip", "--data.max_length", 60, "--data.system", "SECRET"
    )
    assert "SECRET" in json.dumps(report.pop("examples")) and "SECRET" not in json.dumps(report)
    assert any("may not learn to stop" in text for text in report["warnings"])


def test_bad_input_exits_2_with_one_message(inspect, tmp_path):
    assert "columns = {" in inspect([{"x": "a", "y": "b"}], code=2)
    assert "overwrite" in inspect(sums(3), "--dump", tmp_path / "rows.jsonl", code=2)


@pytest.mark.parametrize("pattern", ["set", "set/*.jsonl"])
def test_a_dump_never_replaces_a_file_of_a_folder_or_a_glob(inspect, tmp_path, pattern):
    (tmp_path / "set").mkdir()
    before = (file := write_jsonl(tmp_path / "set/a.jsonl", sums(3))).read_bytes()
    assert "overwrite" in inspect(tmp_path / pattern, "--dump", file, code=2)
    assert file.read_bytes() == before


def test_an_id_beyond_the_vocabulary_is_named_with_its_row_here_and_in_training(inspect, tmp_path, capsys):
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 9000, 7]}]
    assert "rows.jsonl, row 2: it holds token id 9000" in inspect(rows, code=2)
    assert main(["--config", str(tmp_path / "run.toml"), f"--train.output_dir={tmp_path / 'run'}"]) == 2
    assert "rows.jsonl, row 2: it holds token id 9000" in capsys.readouterr().err


def test_a_weight_that_repeats_a_few_rows_is_warned_of(tiny_model, tmp_path, capsys):
    paths = [
        write_jsonl(tmp_path / f"{name}.jsonl", sums(count)) for name, count in (("few", 4), ("many", 96))
    ]
    sources = "".join(f"[[data.sources]]\npath = '{path}'\nweight = 1\n" for path in paths)
    (tmp_path / "run.toml").write_text(f"[model]\nname = '{tiny_model()}'\n[data]\neval_size = 0\n{sources}")
    assert main(["inspect", "--config", str(tmp_path / "run.toml"), "--json"]) == 0
    warnings = json.loads(capsys.readouterr().out)["warnings"]
    assert any("few: its weight repeats each of its 4 rows about 12 times" in each for each in warnings)


def test_the_page_shows_how_the_rows_were_read(inspect, tmp_path):
    (tmp_path / "prep.py").write_text("def rows(row): return row")
    flags = [
        "--data.prompt=Say {prompt}",
        f"--data.transform={tmp_path}/prep.py:rows",
        "--data.split_by=prompt",
    ]
    page = "".join(inspect(sums(9), *flags).split())  # lines may wrap anywhere
    assert all(text in page for text in ("Say{prompt}", "prep.py:rows", "splitbyprompt"))


def test_a_reader_that_leaves_early_gets_no_traceback():
    code = "import sys; from looptrain.terminal import show; sys.stdin.read(); show('result')"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.close()
        process.stdin.close()
        assert process.stderr.read() == b"" and process.wait() == 0


def test_weights_are_shown_and_a_dump_keeps_them(inspect, tmp_path):
    rows, flag = [row | {"w": 1 + at % 2} for at, row in enumerate(sums(8))], "--data.columns.weight=w"
    assert "other than 1 in 4" in inspect(rows, flag, "--data.eval_size=0", "--dump", tmp_path / "dump.jsonl")
    assert inspect(tmp_path / "dump.jsonl", "--json", "--data.eval_size=0")["weighted_rows"] == 4


def test_prompts_for_sampling_have_no_trained_tokens(inspect):
    page = inspect(sums(8), "--method.name=grpo", '--method.rewards=["final_number"]')
    assert "a prompt for sampled answers" in page and "References" in page and "Stop token" not in page
