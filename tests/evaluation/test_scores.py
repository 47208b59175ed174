import importlib.util
import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from looptrain.evaluation.classes import are_classes, describe_classes, macro_f1
from looptrain.scoring.scores import SCORERS, Answer
from looptrain.scoring.tool_calls import tool_calls

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": "x"}}\n</tool_call>'
OTHER = '<tool_call>{"name": "g", "arguments": {}}</tool_call>'
DEEPSEEK = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n%s\n```<｜tool▁call▁end｜>"


@pytest.mark.parametrize(
    ("name", "text", "reference", "verdict"),
    [
        ("exact_match", " It is\n4 ", "It is 4", True),
        ("exact_match", "it is 4", "It is 4", False),
        ("exact_match", "<think>hm</think>\n\nParis", "<think>France</think>Paris", True),
        ("final_number", "So she has $1,200.00.", "3 * 400\n#### 1200", True),
        ("final_number", "12, and then 13", "#### 12", False),
        ("final_number", "It is -5", "5", False),
        ("final_number", "It is -$5", "−5", True),
        ("final_number", "pages 3-5", "5", True),
        ("final_number", "1,2,3", "3", False),
        ("final_number", ".5<|reserved_7|>", "0.50", True),
        ("final_number", "no idea", "7", False),
        ("final_number", "7", "no number here", None),
        ("valid_json", '{"other": [1]}', '{"a": 1}', True),
        ("valid_json", '{"a": 1', '{"a": 1}', False),
        ("valid_json", '{"a": NaN}', '{"a": 1}', False),
        ("valid_json", "42", '{"a": 1}', False),
        ("valid_json", "```json\n{}\n```", "{}", False),
        ("valid_json", "```json\n{}\n```", "```json\n[]\n```", True),
        ("valid_json", "{}", "prose", None),
        ("tool_call", '{"name": "f", "parameters": {"b": "x", "a": 1.0}}', CALL, True),
        ("tool_call", r'[TOOL_CALLS][{"name": "f", "arguments": "{\"a\": 1, \"b\": \"x\"}"}]', CALL, True),
        ("tool_call", DEEPSEEK % '{"a": 1, "b": "x"}', CALL, True),
        ("tool_call", CALL.replace('"f"', '"h"'), CALL, False),
        ("tool_call", CALL.replace("1", "true"), CALL, False),
        ("tool_call", CALL[:40], CALL, False),
        ("tool_call", OTHER + CALL, CALL + OTHER, True),
        ("tool_call", CALL + CALL, CALL + OTHER, False),
        ("tool_call", CALL + OTHER, CALL, False),
        ("tool_call", CALL, 'Meet {"name": "Ada"}.', False),
        ("tool_call", "Hello.", "Hi.", None),
        ("tool_invented", CALL[:30], "Hi.", True),
        ("tool_invented", 'Meet {"name": "Ada"}.', "Hi.", False),
        ("tool_invented", CALL, CALL, None),
        ("tool_valid", OTHER, CALL, True),
        ("tool_valid", CALL[:40], CALL, False),
        ("tool_valid", CALL, "Hi.", None),
        ("tool_name", CALL.replace("1", "2"), CALL, True),
        ("tool_name", OTHER, CALL, False),
        ("tool_arguments", CALL.replace("1", "2"), CALL, False),
        ("tool_arguments", CALL, CALL, True),
        ("accuracy", " Open  QA.", "open qa", True),
        ("accuracy", "It is open qa", "open qa", False),
        ("token_f1", "我喜欢猫。", "我喜欢狗", 0.75),
        ("rouge_l", "猫喜欢我", "我喜欢猫", 0.5),
        ("stops", "", "", True),
    ],
)
def test_verdicts(name, text, reference, verdict):
    assert SCORERS[name](Answer(text, reference, True)) == verdict


def test_text_scores_equal_squads_and_googles(shared_data):
    rouge = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rougeL"])
    squad = pytest.importorskip("torchmetrics.functional.text").squad
    rows = [json.loads(line) for line in (shared_data / "gsm8k_test.jsonl").read_text().splitlines()[:200]]
    pairs = [(row["question"], row["answer"]) for row in rows if (row["question"] + row["answer"]).isascii()]
    for text, reference in [*pairs, ("", "Yes."), ("The cat's hat!", "a cat's  HAT")]:
        answer = Answer(text, reference, True)
        theirs = squad({"prediction_text": text, "id": "1"}, {"answers": {"text": [reference]}, "id": "1"})
        assert SCORERS["token_f1"](answer) == pytest.approx(float(theirs["f1"]) / 100, abs=1e-6)
        assert SCORERS["rouge_l"](answer) == pytest.approx(rouge.score(reference, text)["rougeL"].fmeasure)


def test_class_scores_equal_scikit_learns():
    metrics, draw = pytest.importorskip("sklearn.metrics"), random.Random(0)
    references = draw.choices(["a", "b", "c"], [6, 3, 1], k=80)
    named = [draw.choice([each, each, "a", "b", "no idea"]) for each in references]
    answers = [Answer(text, reference, True) for text, reference in zip(named, references, strict=True)]
    value, without_each = macro_f1(answers)
    described, options = describe_classes(answers), {"labels": ["a", "b", "c"], "average": "macro"}
    assert value == pytest.approx(metrics.f1_score(references, named, **options))
    assert without_each[0] == pytest.approx(metrics.f1_score(references[1:], named[1:], **options))
    matrix = metrics.confusion_matrix(references, named, labels=[*described["names"], "no idea"])
    assert described["confusion"] == matrix[:3].tolist()
    assert described["commonest_share"] == metrics.accuracy_score(references, ["a"] * 80)
    assert described["commonest_macro_f1"] == pytest.approx(
        metrics.f1_score(references, ["a"] * 80, **options)
    )


def test_classes_are_short_answers_that_repeat():
    assert are_classes(["Yes."] * 7 + ["no"])
    assert not are_classes([str(number) for number in range(8)])
    assert not are_classes(["I am sorry, but I cannot help with that."] * 8)
    assert not are_classes([OTHER] * 8)


def test_calls_are_read_back_from_every_real_template_that_writes_them():
    arguments = {"city": "Oslo", "days": 3, "units": {"metric": [True, "km"]}}
    call = {
        "type": "function",
        "id": "abcdefghi",
        "function": {"name": "get_weather", "arguments": arguments},
    }
    chat = [{"role": "user", "content": "ASK"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    [wanted] = tool_calls(f'<tool_call>{{"name": "get_weather", "arguments": {json.dumps(arguments)}}}')
    read = {}
    for path in (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"):
        template = path.read_text(encoding="utf-8")
        if "_training" in path.name or "tool_calls" not in template:
            continue
        try:
            [text], _ = render_jinja_template([chat], chat_template=template, bos_token="", eos_token="")
        except (TemplateError, TypeError):
            continue  # it wants other arguments, or a list of tools
        if "Oslo" in text:
            read[path.stem] = tool_calls(text.partition("ASK")[2])
    assert len(read) >= 30
    assert {name: calls for name, calls in read.items() if calls != [wanted]} == {}


@settings(max_examples=200, deadline=None)
@given(
    st.lists(
        st.sampled_from([*'{}[]()":,=-*.1a\0\n', "<function_calls>", "<tool_call>", '"name"', "f(", "**"])
    )
)
def test_any_text_matches_itself_or_is_not_scored(pieces):
    text = "".join(pieces)
    for name in ("exact_match", "final_number", "valid_json", "tool_arguments", "token_f1", "rouge_l"):
        assert SCORERS[name](Answer(text, text, True)) in (1, None)
