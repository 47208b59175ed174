"""Public files as they are, with no `format` or `columns`. The expected text is read from each file."""

import csv
import json

import pytest

from looptrain.errors import InputError
from tests.data.bench import targets, texts, trl_template


def turn(row, role, key="messages"):
    return next(m for m in row[key] if m.get("role", m.get("from")) == role)


def part(row, role):
    return turn(row, role)["content"][0]["value"].strip()


# For each file: text that must be a target, and text that must be there and not be one, from its first rows.
FILES = {
    "alpaca_en.json": lambda rows: (rows[0]["output"], rows[0]["instruction"]),
    "alpaca_zh.json": lambda rows: (rows[0]["output"], rows[0]["instruction"]),
    "dolly_categories.json": lambda rows: (rows[0]["response"], rows[0]["instruction"]),
    "faq_covid.csv": lambda rows: (rows[0]["answer"], rows[0]["question"]),
    "gsm8k_test.jsonl": lambda rows: (rows[0]["answer"], rows[0]["question"]),
    "gsm8k_train.jsonl": lambda rows: (rows[0]["answer"], rows[0]["question"]),
    "messages_multiturn_tools.jsonl": lambda rows: (
        turn(rows[0], "assistant")["content"],
        turn(rows[0], "system")["content"],
    ),
    "messages_plain.jsonl": lambda rows: (
        turn(rows[0], "assistant")["content"],
        turn(rows[0], "user")["content"],
    ),
    "messages_tool_calls.jsonl": lambda rows: (
        turn(rows[0], "assistant")["tool_calls"][0]["function"]["arguments"],
        rows[0]["tools"][0]["function"]["description"],
    ),
    "oasst_messages.jsonl": lambda rows: (rows[1]["text"], rows[0]["text"]),
    "oasst_trees.jsonl": lambda rows: (rows[0]["prompt"]["replies"][2]["text"], rows[0]["prompt"]["text"]),
    "preference_pairs.json": lambda rows: (rows[0]["chosen"], rows[0]["instruction"]),
    "prompt_completion.jsonl": lambda rows: (rows[0]["completion"], rows[0]["prompt"]),
    "reasoning_content.jsonl": lambda rows: (
        turn(rows[5], "assistant")["reasoning_content"],
        turn(rows[5], "system")["content"],
    ),
    "reasoning_parts.jsonl": lambda rows: (part(rows[1], "assistant"), part(rows[1], "tool")),
    "sharegpt_glaive_tools.json": lambda rows: (
        turn(rows[0], "function_call", "conversations")["value"],
        turn(rows[0], "observation", "conversations")["value"],
    ),
    "sharegpt_identity.json": lambda rows: (
        rows[0]["conversations"][1]["value"],
        rows[0]["conversations"][0]["value"],
    ),
}


def load(path):
    with path.open(encoding="utf-8") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file]


@pytest.mark.parametrize("name", FILES)
def test_the_answers_are_trained_and_the_rest_is_not(prepare, shared_data, name):
    rows = load(shared_data / name)
    target, context = FILES[name](rows)
    settings = {"bad_rows": "skip"} if name == "reasoning_content.jsonl" else {}
    # A byte is a token here, and the multiturn rows have 25 KB.
    limit = 2 if "multiturn" in name else 200 if settings or name == "oasst_messages.jsonl" else 20
    data = prepare(
        shared_data / name, template=trl_template("qwen3"), max_length=50_000, limit=limit, **settings
    )
    trained = "\0".join(targets(data))
    assert target in trained and context not in trained and any(context in text for text in texts(data))
    if "rejected" in rows[0]:
        assert rows[0]["rejected"] not in trained
    if not name.startswith("oasst"):
        assert len(data.train) == min(len(rows), limit) - 5 * bool(settings)


def test_rows_with_media_are_refused_by_name(prepare, shared_data):
    with pytest.raises(InputError, match="line 13: it has an image, and this model takes only text"):
        prepare(shared_data / "reasoning_content.jsonl", template=trl_template("qwen3"))


def test_plain_text_is_trained_whole_and_without_a_template(prepare, shared_data):
    data = prepare(shared_data / "text_wikisql.jsonl", limit=50)
    assert targets(data) == [
        row["text"][1:] + "<|im_end|>" for row in load(shared_data / "text_wikisql.jsonl")[:50]
    ]
    play = (shared_data / "tiny_shakespeare.txt").read_text()[:50_000]
    data = prepare(prepare.file("play.txt", play))
    assert "".join(texts(data)) == play + "<|im_end|>"
    assert set(data.train.example_lengths[:-1]) == {2048} and data.report.targets == data.report.tokens - len(
        data.train
    )
