import importlib.util
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from looptrain.evaluation.scores import Answer, Rate, score
from looptrain.evaluation.tool_calls import tool_calls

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
        ("final_number", "1,2,3", "3", True),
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
        ("tool_call", CALL, 'Meet {"name": "Ada"}.', None),
    ],
)
def test_verdicts(name, text, reference, verdict):
    assert score(name, [Answer(text, reference, True)]) == Rate(int(bool(verdict)), int(verdict is not None))


def test_stops_counts_every_answer():
    assert score("stops", [Answer("", "", stopped) for stopped in (True, True, False)]).value == 2 / 3


def test_wilson_interval():
    assert Rate(8, 10).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert Rate(0, 20).interval == (0, pytest.approx(0.1611, abs=1e-4))
    assert Rate(20, 20).interval == (pytest.approx(0.8389, abs=1e-4), 1)
    assert (Rate(0, 0).value, Rate(0, 0).interval) == (None, (0, 1))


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
    for name in ("exact_match", "final_number", "valid_json", "tool_call"):
        assert score(name, [Answer(text, text, True)]).value in (1, None)
