"""Extraction: a score for each field, the inferred schema, and answers that obey one."""

import csv
import json

import pytest

import looptrain
from looptrain.cli import main
from looptrain.config.schema import TrainConfig
from looptrain.errors import InputError
from looptrain.evaluation.scorer import Scorer
from looptrain.rollouts import decode
from looptrain.rollouts.json_schema import Guide, read_schema
from looptrain.rollouts.probe import inference_sampler
from looptrain.rollouts.sampling import GREEDY, Sampling
from looptrain.runtime.processes import distributed_job
from looptrain.scoring.json_answers import schema_of, with_types_of
from looptrain.scoring.scores import SCORERS, Answer, field_scores
from tests.evaluation.measured import judged, measured
from tests.runs import LORA, curve, settings, summary
from tests.tiny import VOCABULARY, make_model, make_tokenizer, write_jsonl

jsonschema = pytest.importorskip("jsonschema")
SCHEMA = {
    "type": "object",
    "properties": {
        "item": {"type": "string", "maxLength": 5},
        "qty": {"type": ["integer", "null"], "minimum": 0, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["new", "né"]}, "maxItems": 2},
    },
    "required": ["item", "qty", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    lines = [f"order {at},{['pen', 'ink', 'cap'][at % 3]},{at % 4 or ''}" for at in range(24)]
    (folder / "orders.csv").write_text("\n".join(["text,item,qty", *lines]))
    changes = {"data.fields": ["item", "qty"], "eval.samples": 1}
    return looptrain.train(
        settings(tiny_model(), folder / "orders.csv", folder / "run", LORA, changes)
    ).output_dir


@pytest.fixture
def schema_file(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return str(tmp_path / "schema.json")


@pytest.mark.parametrize(
    "answer, right",
    [
        ('{"to": {"city": "Oslo"}, "note": null, "qty": 3.0}', [1, 1, 1]),
        ('Here:\n```json\n{"qty": 3, "note": null, "to": {"city": "Rome"}}\n```', [1, 1, 0]),
        ('{"qty": "3", "to": "Oslo"}', [0, 0, 0]),  # a missing key is not a null
        ('{"qty": 3, "note": null, "to": {"city": "Os', [0, 0, 0]),
    ],
)
def test_each_field_is_scored_whatever_the_order(answer, right):
    scored = Answer(answer, '{"qty": 3, "note": null, "to": {"city": "Oslo"}}', True)
    assert field_scores(scored) == dict(
        zip(["qty", "note", "to.city", ""], [*right, sum(right) / 3], strict=True)
    )
    assert SCORERS["exact_match"](scored) == all(right)
    assert field_scores(Answer('{"a": true}', '{"a": 1}', True))["a"] == 0


def test_another_files_cells_get_the_types_of_training():
    schema = schema_of([{"id": "A1", "n": 1, "m": 1, "k": None}, {"id": None, "n": 2, "m": 2, "k": None}])
    found = with_types_of(schema, '{"id": 77, "n": "3", "m": "n/a", "k": "4"}')
    assert json.loads(found) == {"id": "77", "n": 3, "m": "n/a", "k": "4"}


def test_a_model_that_extracts_nothing_is_not_better():
    references = [json.dumps({"item": None if at % 5 else f"no {at}", "lang": "en"}) for at in range(40)]
    before, nothing = measured([2] * 40, ["?"] * 40, references), ['{"item": null, "lang": "en"}'] * 40
    found = judged(before, measured([1] * 40, nothing, references), "fields")
    assert found["verdict"] == "mixed" and "80.0%" in found["warnings"][0]
    assert judged(before, measured([1] * 40, references, references), "fields")["verdict"] == "better"


def test_keys_that_are_data_stay_out_of_the_schema():
    schema = schema_of([{"ward": at, f"Patient {at % 15}": "flu"} for at in range(30)])
    assert "Patient" not in json.dumps(schema) and schema["required"] == ["ward"]
    jsonschema.validate({"ward": 1, "Someone new": "cold"}, schema)


def test_a_field_that_got_worse_is_not_hidden_by_the_others():
    references = [json.dumps({"a": at, "b": at, "c": at, f"own {at}": None}) for at in range(30)]
    before, after = ([json.dumps(dict.fromkeys(keys, at)) for at in range(30)] for keys in ("c", "ab"))
    found = judged(measured([2] * 30, before, references), measured([1] * 30, after, references), "stops")
    changes = {name: each["value"] for name, each in found["difference"].items() if "/" in name}
    assert changes == {"fields/a": 1, "fields/b": 1, "fields/c": -1}
    assert found["verdict"] == "mixed" and "regressed: fields/c" in found["headline"]


def test_the_schema_admits_the_answers_and_nothing_of_another_shape():
    answers = [{"a": 1, "c": [{"x": "secret"}] * 2}, {"a": 2.5, "b": None, "c": []}, {"a": None, "c": []}]
    schema = schema_of(answers)
    assert all(map(jsonschema.Draft202012Validator(schema).is_valid, answers)) and read_schema(schema)
    wrong = [{"a": "1", "c": []}, {"a": 1}, {"a": 1, "c": [{"x": 1}]}, {"a": 1, "c": [], "d": 1}]
    assert not any(map(jsonschema.Draft202012Validator(schema).is_valid, wrong))
    assert list(schema["properties"]) == ["a", "b", "c"] and "secret" not in json.dumps(schema)


def test_a_run_scores_the_fields_and_saves_the_schema(run):
    assert (
        len(curve(run, "eval/fields/qty")) == 2 and "fields/item" in summary(run)["comparison"]["difference"]
    )
    assert "field qty" in (run / "report.html").read_text()
    saved = json.loads((run / "final/schema.json").read_text())
    assert saved["properties"] == {"item": {"type": "string"}, "qty": {"type": ["integer", "null"]}}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_random_model_gives_200_valid_answers(run, schema_file, tmp_path, temperature):
    rows, out = (
        write_jsonl(tmp_path / "in.jsonl", [{"text": f"no {at}"} for at in range(200)]),
        tmp_path / "o.jsonl",
    )
    flags = ["--schema", schema_file, "--base", "--temperature", str(temperature)]
    assert main(["predict", str(run), "--data", str(rows), "--out", str(out), *flags]) == 0
    found = [json.loads(line) for line in out.read_text().split("\n")[:-1]]
    assert len(found) == 200
    for row in found:
        jsonschema.validate(answer := json.loads(row["prediction"]), SCHEMA)
        assert row == {"text": row["text"], "prediction": row["prediction"], "cut": False} | answer


def test_every_way_of_decoding_gives_the_same_answers(monkeypatch):
    prompts, found = [[7] * 9 + [10 + at] * (1 + at % 3) for at in (0, 0, 1, 2)], []
    guide = Guide.of(SCHEMA, make_tokenizer(), VOCABULARY, [2])
    with distributed_job(TrainConfig(device="cpu", precision="fp32")) as processes:
        for tree, steps in (True, 1), (True, 16), (False, 1):
            monkeypatch.setitem(decode._STEPS_BETWEEN_SYNCS, "cpu", steps)
            sampler = inference_sampler(make_model().eval(), processes, [2], tree)
            seeds = [(0, at) for at in range(4)]
            found.append(
                [sampler.answer(prompts, 400, each, seeds, guide=guide) for each in (GREEDY, Sampling(1.0))]
            )
    assert found[0] == found[1] == found[2] and all(each[-1] == 2 for each in found[0][1])


def test_a_cut_answer_is_never_passed_off_as_whole(run, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("text,qty\ntwo pens,2\n")
    flags = ["--schema", "--max-new-tokens", "6"]
    assert (
        main(
            [
                "predict",
                str(run),
                "--data",
                str(tmp_path / "in.csv"),
                "--out",
                str(tmp_path / "o.csv"),
                *flags,
            ]
        )
        == 0
    )
    [row] = csv.DictReader((tmp_path / "o.csv").open(encoding="utf-8-sig"))
    assert (row["cut"], row["item"], row["qty"], row["qty_1"]) == ("true", "", "", "2")
    assert main(["chat", str(run), "--prompt", "two pens", *flags]) == 1
    assert capsys.readouterr().err.count("--max-new-tokens") == 2
    assert looptrain.load(run).predict("two pens", 6, schema=True) is None


def test_chat_obeys_a_schema(run, schema_file, capsys):
    assert main(["chat", str(run), "--prompt", "a pen", "--schema", schema_file]) == 0
    jsonschema.validate(json.loads(capsys.readouterr().out), SCHEMA)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("{", "JSONDecodeError"),
        ('{"item": "pen"}', "no JSON schema"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
    ],
)
def test_a_bad_schema_is_refused_by_its_file(text, cause, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=f"bad.json.*{cause}"):
        read_schema(tmp_path / "bad.json")


def test_openais_response_format_serves_as_a_schema():
    assert read_schema({"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}) == SCHEMA


def test_right_answers_are_no_guess_where_the_eval_file_has_other_types(monkeypatch):
    monkeypatch.setattr(Scorer, "_trained_types", schema_of([{"qty": 1}, {"qty": 2}]))
    references, right = ([json.dumps({"qty": kind(at % 2)}) for at in range(40)] for kind in (str, int))
    found = judged(
        measured([2] * 40, ["?"] * 40, references), measured([1] * 40, right, references), "fields"
    )
    assert found["verdict"] == "better" and found["tuned"]["repeating_fields"]["accuracy"] == 1
