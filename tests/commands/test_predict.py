import csv
import json
from unittest.mock import patch

import openpyxl
import pytest
from pyarrow import parquet

import looptrain
from looptrain.cli import main
from looptrain.inference.predictor import Prediction, Predictor
from looptrain.rollouts import sampler
from looptrain.storage.tables import table_writer
from tests import forks
from tests.runs import LORA, launcher, settings
from tests.tiny import make_tokenizer, write_jsonl

QUESTIONS = [f"What is {number} plus {number * 37 % 11}?" for number in range(7)]
ASKED = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def trained(model, folder, rows, changes):
    file = write_jsonl(folder / "train.jsonl", rows)
    return str(
        looptrain.train(
            settings(model, file, folder / "run", LORA, {"data.eval_size": 0}, changes)
        ).output_dir
    )


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    rows = [{"Frage": question, "Antwort": "Many."} for question in QUESTIONS]
    data = {"data.columns": {"prompt": "Frage", "completion": "Antwort"}, "data.system": "Be brief."}
    return trained(tiny_model(), tmp_path_factory.mktemp("run"), rows, data)


def arguments(run, file, out, *more):
    return ["predict", run, "--data", str(file), "--out", str(out), "--max-new-tokens", "6", *more]


def predicted(run, file, *more):
    out = file.with_name("out.jsonl")
    assert main(arguments(run, file, out, *more)) == 0
    return [json.loads(line) for line in out.read_text().split("\n")[:-1]]


def prompts_for(run, file, *more):
    prompts, answer = [], sampler.Sampler.answer
    with patch.object(
        sampler.Sampler,
        "answer",
        lambda self, own, *rest, **more: prompts.extend(own) or answer(self, own, *rest, **more),
    ):
        predicted(run, file, *more)
    return list(map(make_tokenizer().decode, prompts))


def test_rows_keep_their_order_and_columns_and_agree_with_chat(run, tmp_path, capsys):
    rows = [{"id": -number, "Frage": question, "tags": ["a"]} for number, question in enumerate(QUESTIONS)]
    written = predicted(run, write_jsonl(tmp_path / "rows.jsonl", rows))
    assert [{key: row[key] for key in rows[0]} for row in written] == rows
    assert {path.name for path in tmp_path.iterdir()} == {"rows.jsonl", "out.jsonl"}
    assert "truncated at the token limit of 6: 7" in capsys.readouterr().err
    for row in written[:2]:
        assert main(["chat", run, "--prompt", row["Frage"], "--max-new-tokens", "6"]) == 0
        assert capsys.readouterr().out == looptrain.terminal.printable(row["prediction"]) + "\n"
    assert looptrain.load(run).predict(QUESTIONS, 6) == [row["prediction"] for row in written]


USER = {"role": "user", "content": "Why?"}


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.csv", "id,Frage,Antwort\n1,Why?,Because.\n", []),
        ("a.csv", "Question;source\nWhy?;web\n", []),
        ("a.csv", "anything\nWhy?\n", []),
        ("a.csv", "text,label\nWhy?,0\n", []),
        ("a.csv", "x,y\nWhy?,Not this\n", ["--columns", "prompt=x"]),
        ("a.csv", "x,y\nWh,y\n", ["--prompt", "{x}{y}?"]),
        ("a.txt", "\nWhy?\n\n", []),
        ("a.json", json.dumps([{"instruction": "Why?", "input": "", "output": ""}]), []),
        ("a.jsonl", json.dumps({"messages": [USER]}), []),
        ("a.jsonl", json.dumps({"messages": [USER, {"role": "assistant", "content": "So."}]}), []),
        ("a.jsonl", json.dumps({"prompt": [USER], "chosen": "a", "rejected": "b"}), []),
        ("a.jsonl", json.dumps({"prompt": "Why?", "completion": "So.", "label": False}), []),
    ],
)
def test_any_file_gives_the_trained_prompt(run, tmp_path, name, text, flags):
    (tmp_path / name).write_text(text)
    assert prompts_for(run, tmp_path / name, *flags) == [ASKED.format("Why?")]


def test_the_runs_templates_and_transform_apply_where_the_rows_allow(tiny_model, tmp_path, capsys):
    (tmp_path / "prep.py").write_text(
        "def rows(row):\n    row['word'] = row.pop('raw').upper()\n    return row\n"
    )
    data = {"data.prompt": "Define {word}", "data.completion": "{meaning}", "data.system": "In {language}."}
    data["data.transform"] = f"{tmp_path}/prep.py:rows"
    run = trained(tiny_model(), tmp_path, [{"raw": "a", "meaning": "b", "language": "Dutch"}], data)
    file = write_jsonl(tmp_path / "new.jsonl", [{"raw": "knot", "language": "Welsh"}])
    assert prompts_for(run, file) == [ASKED.format("Define KNOT").replace("Be brief", "In Welsh")]
    assert list(predicted(run, file)[0]) == ["raw", "language", "prediction"]
    assert main(arguments(run, write_jsonl(file, [{"prompt": "Why?"}]), tmp_path / "out.csv")) == 2
    message = capsys.readouterr().err
    assert "add --columns prompt=prompt" in message
    assert "in Python" not in message  # a text would be put into the form there
    assert main(arguments(run, file, tmp_path / "out.csv", "--columns", "prompt=prompt")) == 2
    assert 'no "language", which the system prompt is made from' in capsys.readouterr().err
    whole = "--columns", "prompt=prompt", "--data.system", "Be brief."
    assert prompts_for(run, file, *whole) == [ASKED.format("Why?")]


@pytest.mark.parametrize(
    "made",
    [
        '{"prompt": "Team? " + row["ticket"], "completion": row["team"].upper()}',
        '{"messages": [{"role": "user", "content": "Team? " + row["ticket"]},'
        ' {"role": "assistant", "content": row["team"]}]}',
    ],
    ids=["pair", "chat"],
)
def test_a_transform_serves_rows_that_lack_the_answer(tiny_model, tmp_path, capsys, made):
    (tmp_path / "prep.py").write_text(f"def rows(row):\n    return {made}\n")
    data = {"data.transform": f"{tmp_path}/prep.py:rows", "data.system": "Be brief."}
    run = trained(tiny_model(), tmp_path, [{"ticket": "a", "team": "b"}], data)
    file = write_jsonl(tmp_path / "new.jsonl", [{"ticket": "Lost key"}])
    assert prompts_for(run, file) == [ASKED.format("Team? Lost key")]
    assert main(arguments(run, write_jsonl(file, [{"issue": "Lost key"}]), tmp_path / "out.csv")) == 2
    assert "lack the columns that the run made its prompts from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        (b"review\nnice\nfine\nok\ngood, really\nbad\n", 2, "save the file as .txt"),
        (b"Exported today\nid,Frage\n1,Why?\n", 0, "1 line above the header was not read"),
        ("id,Frage\n1,Gdzie jest łódź?\n".encode("cp1250"), 0, "data.encoding"),
        (b"id,Frage\n1,\n", 2, "No row could be answered"),
    ],
)
def test_no_row_is_lost_or_garbled_in_silence(run, tmp_path, capsys, content, code, message):
    (tmp_path / "rows.csv").write_bytes(content)
    assert main(arguments(run, tmp_path / "rows.csv", tmp_path / "out.csv")) == code
    assert message in capsys.readouterr().err


def test_a_row_that_cannot_be_answered_keeps_its_place_and_is_counted(run, tmp_path, capsys):
    rows = [{"Frage": "", "prediction": "old"}, {"Frage": "x" * 600}, {"Frage": "Why?"}]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    file.write_text(file.read_text() + "{broken\n")
    assert main(arguments(run, file, tmp_path / "out.jsonl")) == 2
    assert "rows.jsonl, line 4: " in capsys.readouterr().err
    written = predicted(run, file, "--data.bad_rows", "skip")
    assert [row["prediction"] is None for row in written] == [True, True, False, True]
    assert written[0]["prediction_1"] == "old"
    assert (
        "rows without a prediction: 3. The first is " + f"{file}, line 1: empty prompt"
        in capsys.readouterr().err
    )


@pytest.mark.oldest
def test_text_stays_text_in_a_spreadsheet_and_types_stay_in_parquet(run, tmp_path, capsys):
    rows = [
        {"Frage": "=1+1", "n": -5, "tags": ["é"], "odd": 1},
        {"Frage": "@x", "n": 2.5, "odd": "a", "late": True},
    ]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    for name in "out.csv", "out.parquet":
        assert main(arguments(run, file, tmp_path / name)) == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as opened:
        cells = [(row["Frage"], row["n"], row["tags"], row["late"]) for row in csv.DictReader(opened)]
    assert cells == [("'=1+1", "-5", '["é"]', ""), ("'@x", "2.5", "", "true")]
    table = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert [table[name] for name in ("Frage", "n", "tags", "odd")] == [
        ["=1+1", "@x"],
        [-5, 2.5],
        [["é"], None],
        ["1", "a"],
    ]
    assert table["prediction"] == [row["prediction"] for row in predicted(run, file)]
    assert "would run as formulas" in capsys.readouterr().err


def test_parquet_keeps_long_ids_beside_a_later_fraction(tmp_path):
    rows = [{"id": 2**60 + 1, "n": 1}] * 1100 + [{"id": 0.5, "n": 0.5}]
    table_writer(out := tmp_path / "out.parquet")(out, lambda: rows)
    table = parquet.read_table(out).to_pydict()
    assert (table["id"][-2:], table["n"][-2:]) == ([str(2**60 + 1), "0.5"], [1, 0.5])


def echo(monkeypatch, meanwhile=lambda: None):
    """Make each prediction the prompt that it answers."""

    def predict(self, records, *_):
        meanwhile()
        return [Prediction(record.messages[0]["content"]) for record in records]

    monkeypatch.setattr(sampler.Sampler, "prompts_at_once", 2)
    monkeypatch.setattr(Predictor, "predict", predict)


def test_answers_stay_with_their_rows_when_the_file_is_sorted_and_grows(run, tmp_path, monkeypatch):
    rows = [{"Frage": each} for each in QUESTIONS]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    echo(monkeypatch, lambda: write_jsonl(file, [*rows[::-1], {"Frage": "New?"}]))
    assert predicted(run, file) == [{"Frage": each, "prediction": each} for each in QUESTIONS]


def test_answers_stay_with_the_rows_of_a_random_transform(run, tmp_path, monkeypatch):
    (tmp_path / "fan.py").write_text(
        "import uuid\n\ndef rows(row):\n"
        "    return [{'prompt': tag, 'tag': tag} for tag in (uuid.uuid4().hex, uuid.uuid4().hex)]\n"
    )
    echo(monkeypatch)
    file = write_jsonl(tmp_path / "rows.jsonl", [{"n": 1}, {"n": 2}])
    written = predicted(run, file, "--transform", f"{tmp_path}/fan.py:rows")
    assert [row["prediction"] == row["tag"] for row in written] == [True] * 4


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.xlsx"])
def test_a_blank_row_keeps_its_place(run, tmp_path, name):
    file = tmp_path / name
    if name == "a.xlsx":
        book = openpyxl.Workbook()
        for cell in "Frage", None, "Why?", None, " ", "How?":
            book.active.append([cell])
        book.save(file)
    else:
        file.write_text('Frage\n\nWhy?\n\n""\nHow?\n\n' if name == "a.csv" else "\nWhy?\n\n \nHow?\n\n")
    written = predicted(run, file)
    assert [next(iter(row.values())) for row in written] == ["", "Why?", "", "", "How?"]
    assert [row["prediction"] is not None for row in written] == [False, True, False, False, True]


def test_it_stops_without_a_column_that_every_trained_prompt_had(tiny_model, tmp_path, capsys):
    rows = [{"question": f"Who is {n}?", "context": f"{n} is me.", "answer": "I am."} for n in range(3)]
    run = trained(tiny_model(), tmp_path, rows, {"data.system": "Be brief."})
    for name, column in ("a.jsonl", "question"), ("b.jsonl", "prompt"):
        file = write_jsonl(tmp_path / name, [{column: "Why?"}])
        assert main(arguments(run, file, tmp_path / "out.jsonl")) == 2
        printed = capsys.readouterr().err
        assert 'no "context", which every trained prompt had' in printed
        assert f"--columns prompt={column}" in printed and not (tmp_path / "out.jsonl").exists()
    assert prompts_for(run, file, "--columns", "prompt=prompt") == [ASKED.format("Why?")]
    assert prompts_for(run, write_jsonl(file, [{"messages": [USER]}])) == [ASKED.format("Why?")]
    some = write_jsonl(file, [rows[0], rows[1] | {"context": ""}])
    assert [row["prediction"] is None for row in predicted(run, some)] == [False, True]
    with pytest.raises(looptrain.InputError, match="every trained prompt had"):
        looptrain.load(run).predict([{"question": "Why?"}])


def test_columns_that_not_every_prompt_had_are_not_needed(tiny_model, tmp_path):
    rows = [{"instruction": "Go", "input": text, "output": "No", "system": "Be brief."} for text in ("a", "")]
    run = trained(tiny_model(), tmp_path, rows, {})
    assert prompts_for(run, write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Why?"}])) == [
        ASKED.format("Why?")
    ]


def test_it_stops_without_a_system_prompt_that_varied(tiny_model, tmp_path, capsys):
    rows = [{"messages": [USER, {"role": "assistant", "content": "So."}], "system": text} for text in "ab"]
    run, file = trained(tiny_model(), tmp_path, rows, {}), tmp_path / "a.jsonl"
    assert main(arguments(run, write_jsonl(file, [{"messages": [USER]}]), tmp_path / "out.jsonl")) == 2
    assert "--columns messages=messages" in capsys.readouterr().err
    assert prompts_for(run, file, "--columns", "messages=messages")[0].startswith("<|im_start|>user\nWhy?")
    assert prompts_for(run, file, "--data.system", "Be brief.") == [ASKED.format("Why?")]


def test_it_continues_after_a_kill_and_on_two_processes(run, tmp_path, monkeypatch, capsys):
    file, flags = (
        write_jsonl(tmp_path / "rows.jsonl", [{"Frage": each} for each in QUESTIONS]),
        ["--temperature", "1"],
    )
    whole = predicted(run, file, *flags)
    command, predict = arguments(run, file, tmp_path / "again.jsonl", *flags), Predictor.predict

    def dying(self, records, first_row, *rest):
        if first_row == 4:
            raise KeyboardInterrupt
        return predict(self, records, first_row, *rest)

    monkeypatch.setattr(sampler.Sampler, "prompts_at_once", 2)
    monkeypatch.setattr(Predictor, "predict", dying)
    assert main([*command, "--seed", "1"]) == main(command) == 130
    assert "so it starts over" in capsys.readouterr().err and not (tmp_path / "again.jsonl").exists()
    with (tmp_path / ".again.jsonl.journal").open("a") as journal:
        journal.write('[["half a li')
    ended = forks.run([*launcher(2), "-m", "looptrain", *command])
    assert ended.returncode == 0 and "Continuing after 4 rows" in ended.stderr, ended.stderr
    assert [json.loads(line) for line in (tmp_path / "again.jsonl").read_text().split("\n")[:-1]] == whole


@pytest.mark.parametrize(
    ("out", "flags", "message"),
    [
        ("out.xlsx", [], "ends in .jsonl, .csv, .parquet"),
        ("rows.jsonl", [], "would overwrite an input"),
        ("out.csv", [], "--columns prompt=INPUT"),
        ("out.csv", ["--columns", "prompt=z"], 'no column "z"'),
        ("out.csv", ["--top-k", "5"], "Give a temperature"),
    ],
)
def test_bad_input_is_refused_before_any_work(run, tmp_path, capsys, out, flags, message):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"x": "a", "y": "b"}])
    assert main(arguments(run, file, tmp_path / out, *flags)) == 2
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [file]
