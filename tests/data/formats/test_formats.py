"""Each way of writing a conversation gives the same tokens, and nothing is guessed."""

import json
import random
import re
from itertools import product
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet
from pyarrow.json import read_json

from looptrain.config.schema import SourceSettings
from looptrain.data.formats.known_formats import FORMATS, LAST_RESORT
from looptrain.data.read.known_columns import expected_columns
from looptrain.errors import InputError
from tests.data.bench import END, chat, examples, say, targets, texts, trl_template
from tests.images.families import picture

ASK, ANSWER = say("user", "Hi?"), say("assistant", "Yes.")
SAME = [
    {"prompt": "Hi?", "completion": "Yes."},
    {"Q": "Hi?", "A": "Yes.", "label": 3},
    {"instruction": "Hi?", "input": "", "output": "Yes.", "text": "### Task: Hi? ### Reply: Yes."},
    {"INSTRUCTION": "Hi?", "RESPONSE": "Yes."},
    {"input": "Hi?", "output": "Yes."},
    {"context": "Hi?", "response": "Yes."},
    {"src": "Hi?", "tgt": "Yes."},
    {"article": "Hi?", "summary": "Yes."},
    {"prompt": [ASK], "completion": [ANSWER]},
    {"prompt": json.dumps([ASK], indent=1), "completion": json.dumps([ANSWER], indent=1)},
    {"messages": [ASK, ANSWER], "prompt": "Hi?", "images": []},
    {"messages": json.dumps([ASK, ANSWER])},
    [ASK, ANSWER],
    {"conversations": [{"from": "Human", "value": "Hi?"}, {"from": "gpt", "value": "Yes."}]},
    chat([{"type": "text", "text": "Hi"}, {"type": "text", "value": "?"}], "Yes."),
    {"prompt": "Hi?", "chosen": "Yes.", "rejected": "No.", "output": "Maybe."},
    {"chosen": [ASK, ANSWER], "rejected": [ASK, say("assistant", "No.")]},
    {"prompt": "Hi?", "chosen": [ASK, ANSWER], "rejected": []},
    {"conversations": [ASK], "chosen": {"from": "gpt", "value": "Yes."}, "rejected": say("gpt", "No.")},
    {"input": {"messages": [ASK]}, "preferred_output": [ANSWER], "non_preferred_output": []},
    {
        "message_tree_id": "t",
        "prompt": {"role": "prompter", "text": "Hi?", "replies": [{"role": "assistant", "text": "Yes."}]},
    },
]


@pytest.mark.parametrize("row", SAME, ids=lambda row: "-".join(row) if isinstance(row, dict) else "list")
def test_one_exchange_in_any_format(prepare, row):
    data = prepare([row])
    assert texts(data) == [f"<|im_start|>user\nHi?{END}\n<|im_start|>assistant\nYes.{END}"]
    assert targets(data) == [f"Yes.{END}"]


def test_alpaca_with_input_system_and_history(prepare):
    row = {"system": "S", "history": [["u1", "a1"]], "instruction": "Do", "input": "this", "output": "a2"}
    spelled_out = {"messages": [say("system", "S"), *chat("u1", "a1", "Do\n\nthis", "a2")["messages"]]}
    data = prepare([row])
    assert (texts(data), targets(data)) == (texts(prepare([spelled_out])), [f"a1{END}", f"a2{END}"])
    assert texts(data)[0].startswith(f"<|im_start|>system\nS{END}\n<|im_start|>user\nu1{END}")


def test_answers_inside_a_prompt_are_not_trained(prepare):
    assert targets(prepare([{"prompt": chat("a", "b", "c")["messages"], "completion": [ANSWER]}])) == [
        f"Yes.{END}"
    ]


def test_a_completion_that_begins_with_the_user_loses_nothing_of_the_prompt(prepare):
    system, turns = say("system", "S"), chat("q1", "a1", "q2", "a2", "q3", "a3")["messages"]
    repeated = prepare([{"prompt": [system, ASK], "chosen": [ASK, ANSWER], "rejected": []}])
    assert texts(repeated) == texts(prepare([{"messages": [system, ASK, ANSWER]}]))
    carried_on = prepare([{"prompt": [system, *turns[:2]], "completion": turns[2:]}])
    assert texts(carried_on) == texts(prepare([{"messages": [system, *turns]}]))
    assert targets(carried_on) == [f"a2{END}", f"a3{END}"]


@pytest.mark.parametrize(
    "answer",
    [
        {"text": "Paris", "label": "LOC"},
        [{"text": "Paris", "label": "LOC"}],
        {"speaker": "agent", "text": "Hello", "mood": "glad"},
        {"from": "USD", "to": "EUR", "value": 10},
    ],
)
def test_a_structured_answer_is_trained_whole(prepare, answer):
    for row in chat("q", answer), {"prompt": "q", "completion": answer}:
        assert targets(prepare([row])) == [f"{json.dumps(answer)}{END}"]


def test_an_empty_list_is_a_tool_s_result(prepare):
    row = openai_row()
    row["messages"][2]["content"] = []
    assert "<tool_response>\n[]\n" in texts(prepare([row], template=trl_template("qwen2_5")))[0]


@pytest.mark.parametrize("switch", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": "false"}])
def test_a_turn_can_be_switched_off(prepare, switch):
    data = prepare([{"messages": [ASK, say("assistant", "Bad.", **switch), ASK, ANSWER]}])
    assert targets(data) == [f"Yes.{END}"] and "Bad." in texts(data)[0]


def test_only_good_answers_are_trained_with_a_notice(prepare):
    data = prepare(
        [{"prompt": "a", "completion": text, "kto_tag": text == "good"} for text in ("good", "bad")]
    )
    assert (targets(data), data.report.dropped) == ([f"good{END}"], {"labelled as a bad answer": 1})
    data = prepare([{"chosen": "The sky is blue.", "rejected": "The sky is brown."}], template=None)
    assert targets(data) == [f" blue.{END}"] and "Only the chosen" in data.report.warnings[0]


def test_the_system_prompt_can_follow_a_column(prepare):
    rows = [{"instruction": f"On {name}?", "output": "o", "Category": name} for name in ("law", "art")]

    def systems(setting):
        return [text.split("\n")[1].removesuffix(END) for text in texts(prepare(rows, system=setting))]

    assert systems('On {category}: {"a": 1}') == ['On law: {"a": 1}', 'On art: {"a": 1}']
    assert systems({"column": "category", "values": {"law": "L"}, "default": "D"}) == ["L", "D"]
    assert prepare(rows, system="S").prompting.system == "S"
    assert prepare(rows, system="{category}").prompting.system is None
    with pytest.raises(InputError, match='column "categry"'):
        systems("{categry}")


def tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"name": name, "description": "d", "parameters": schema}


def openai_row(name="f", parameter="x", arguments=None, **content):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": name, "arguments": arguments or {parameter: "é"}},
    }
    calling = {"role": "assistant", "tool_calls": [call], **content}
    messages = [ASK, calling, say("tool", "REPLY", tool_call_id="c1"), ANSWER]
    return {"messages": messages, "tools": [{"type": "function", "function": tool(name, parameter)}]}


CALL = '{"name": "f", "arguments": {"x": "é"}}'
TURNS = [("human", "Hi?"), ("function_call", CALL), ("observation", "REPLY"), ("gpt", "Yes.")]
LEGACY = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": "é"}'}}


@pytest.mark.parametrize(
    "row",
    [
        openai_row(content=None),
        openai_row(arguments='{"x":"\\u00e9"}'),
        {
            "conversations": [{"from": role, "value": text} for role, text in TURNS],
            "tools": json.dumps([tool("f", "x")]),
        },
        {
            "messages": [ASK, LEGACY, say("function", "REPLY", name="f"), ANSWER],
            "functions": [tool("f", "x")],
        },
    ],
)
def test_tool_calls_in_any_shape_give_the_template_s_own_tokens(prepare, row):
    data = prepare([row], template=trl_template("qwen2_5"))
    clean = openai_row()
    expected = data.tokenizer.apply_chat_template(clean["messages"], clean["tools"], tokenize=False)
    assert texts(data) == [expected.rstrip()] and "None" not in expected
    assert targets(data) == [f"<tool_call>\n{CALL}\n</tool_call>{END}", f"Yes.{END}"]


def test_rows_with_different_tools_render_as_they_do_alone(prepare):
    rows, template = [openai_row("f", "x"), openai_row("g", "y")], trl_template("qwen2_5")
    alone = [texts(prepare([row], template=template))[0] for row in rows]
    # Through JSON, since older versions of Arrow sort the keys of Python's dicts.
    table = read_json(pa.BufferReader("\n".join(map(json.dumps, rows)).encode()))
    parquet.write_table(table, path := prepare.folder / "rows.parquet")
    assert texts(prepare(rows, template=template)) == texts(prepare(path, template=template)) == alone


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5"])
@pytest.mark.parametrize(
    "answer",
    [
        ANSWER | {"reasoning_content": "Hm."},
        say("assistant", [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Yes."}]),
        say("assistant", "<think>\nHm.\n</think>\n\nYes."),
    ],
)
def test_reasoning_as_a_field_a_part_or_inline(prepare, answer, template):
    data = prepare([{"messages": [ASK, answer]}], template=trl_template(template))
    assert targets(data) == [f"<think>\nHm.\n</think>\n\nYes.{END}"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat([{"type": "image_url", "image_url": {"url": "a.png"}}], "b"), "this model takes only text"),
        (chat([{"type": "input_audio"}], "b"), 'media ."input_audio"'),
        (chat("<image>a", "b", images=["a.png"]), "this model takes only text"),
        ({"prompt": "Hi?", "completion": f"[{ANSWER} {ASK}]"}, "list of messages is not valid JSON"),
        ({"messages": [say("narrator", "a")]}, 'message 1: its role is "narrator"'),
        (openai_row(arguments="{oops"), "message 2: a call's arguments is not valid JSON"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "Do not shift"),
        ({"input_ids": [5, 6, 7], "labels": [5]}, "one for each token"),
        ({"input_ids": [5, -1]}, "not a token id"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(prepare, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 1: .*{message}"):
        prepare([row])


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "Hi?", "solution": "Yes.", "answer": "1"},
        {"instruction": "Hi?", "question": "Why?", "answer": "Yes."},
        {"prompt": "Hi?", "completion": "No.", "messages": [ASK, ANSWER]},
        {"text": "Hi?", "label": "Yes."},
        {"Frage": "Hi?", "Antwort": "Yes."},
    ],
)
def test_unclear_columns_are_listed_with_the_shape_of_the_line(prepare, row):
    with pytest.raises(InputError) as caught:
        prepare([row])
    assert all(f'"{name}": ' in str(caught.value) for name in row) and '"Hi?"' in str(caught.value)
    assert 'columns = { prompt = "INPUT", completion = "ANSWER" }' in str(caught.value)


def test_a_named_format_or_column_must_exist(prepare):
    for settings, message in [
        ({"format": "alpaka"}, "no format alpaka"),
        ({"format": "sharegpt"}, "not sharegpt"),
        ({"columns": {"prompt": "Z"}}, 'no column "Z"'),
        ({"columns": {"promt": "prompt"}}, "keys of data.columns can be: input_ids, "),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(SAME[:1], **settings)


def test_tokenized_rows_are_taken_as_they_are(prepare):
    rows = [
        {"input_ids": [5, 6, 7], "labels": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    ]
    found = examples(prepare(rows).train)
    assert [e.input_ids.tolist() for e in found] == [[5, 6, 7]] * 3
    assert [e.labels.tolist() for e in found] == [[-100, 6, 7], [-100, 6, 7], [-100, -100, 7]]


def tree(name):
    links = [("q", None), ("a", "q"), ("b", "q"), ("r", "a"), ("c", "r"), ("d", "r"), ("s", "b")]
    return [
        {
            "message_id": name + node,
            "parent_id": parent and name + parent,
            "role": "assistant" if node in "abcd" else "prompter",
            "text": name + node,
        }
        for node, parent in links
    ]


def test_each_answer_of_a_branching_thread_is_trained_once(prepare):
    data = prepare([*reversed(tree("1")), tree("2")[1]])
    assert sorted(targets(data)) == [f"1{node}{END}" for node in "abcd"]
    assert sorted(re.findall(r"1\w", text) for text in texts(data)) == [
        ["1q", "1a", "1r", "1c"],
        ["1q", "1a", "1r", "1d"],
        ["1q", "1b"],
    ]
    assert data.report.dropped == {
        "a prompt that nobody answered": 1,
        "its parent message is absent or dropped": 1,
    }


def test_no_tree_is_on_both_sides(prepare):
    data = prepare([row for name in "0123456789" for row in tree(name)], eval_size=9)
    train, held = (
        {re.search(r"\d", text)[0] for text in texts(data, split)} for split in (data.train, data.eval)
    )
    assert (len(data.eval), len(held), train & held) == (9, 3, set())


def test_the_docs_show_every_format_with_an_example_that_is_read_as_it(prepare, seeing_model):
    picture(0).save(prepare.folder / "pier.jpg")
    page = (Path(__file__).parents[3] / "docs/formats.md").read_text(encoding="utf-8")
    shown = dict(re.findall(r"### `(\w+)`\n.*?```json\n(.*?)```", page, re.DOTALL))
    assert set(shown) == {form.name for form in FORMATS}
    for name, lines in shown.items():
        model = {"name": str(seeing_model())} if name == "captions" else None
        assert prepare(prepare.file("shown.jsonl", lines), model=model).report.sources[0]["format"] == name


ODD = [
    None,
    True,
    0,
    -1.5,
    "",
    " ",
    "[",
    "{}",
    "[1]",
    [],
    {},
    [None],
    [[]],
    [{}],
    {"type": []},
    [{"type": "text"}],
]


def damaged(value, draw):
    """A copy with one value, at any depth, replaced by an odd one."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
        return draw.choice(ODD)
    copy = value.copy()
    key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = damaged(copy[key], draw)
    return copy


OTHERS = [
    openai_row(),
    tree("1")[1],
    {"input_ids": [5, 6, 7], "labels": [5, 6, 7], "continues": False},
    {"segments": [{"label": True, "text": "ab"}]},
    {
        "instruction": "i",
        "input": "c",
        "output": "o",
        "system": "s",
        "history": [["u", "a"]],
        "reasoning": "r",
    },
    {"conversations": [{"from": role, "value": text} for role, text in TURNS]},
    {"chosen": "a b", "rejected": "a c"},
    {"text": "ab"},
]


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_a_damaged_row_is_trained_or_counted_and_never_crashes(prepare, monkeypatch, template):
    monkeypatch.setattr("looptrain.data.source_records.DETECTION_ROWS", 1)
    draw = random.Random(0)
    for row in SAME + OTHERS:
        rows = (
            [row] + [damaged(damaged(row, draw), draw) for _ in range(60)] + tree("1")[:1] * ("role" in row)
        )
        report = prepare(rows, template=template and trl_template(template), bad_rows="skip").report
        assert report.train_rows >= 1 and report.train_rows + sum(report.dropped.values()) == report.rows


def test_readers_know_the_header_of_every_format_that_names_alone_identify():
    known = expected_columns(SourceSettings())
    for form in FORMATS:
        if not form.fits and form.priority < LAST_RESORT:
            assert all(map(known.match, product(*form.required.values()))), form.name
