"""What each kind of row becomes."""

import json

import pytest

import looptrain
from looptrain.cli import main
from looptrain.data.prepare import prepare_data
from looptrain.methods.rewards import _built_in, row_of
from tests.data.bench import trl_template
from tests.runs import write_config
from tests.tiny import write_jsonl

GRPO = {"method.name": "grpo", "method.rewards": ["stops"]}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def prepared(tiny_run, tmp_path):
    def prepare(rows, changes):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        config = tiny_run({"data.path": str(file), "data.eval_size": 0}, changes)
        return prepare_data(config, config.model.name, 512)

    return prepare


def answers(data, row=0):
    """Each example's side and its targets, without the end of the turn."""
    texts = (data.tokenizer.decode(each.input_ids[each.is_target]) for each in data.train.examples(row))
    sides = (each.side for each in data.train.examples(row))
    return [(side, text.removesuffix("<|im_end|>")) for side, text in zip(sides, texts, strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"instruction": "Why", "input": "?", "output": "x", "chosen": "So.", "rejected": "No."},
        {"prompt": "Why?", "history": [["Hi", "Hello"]], "chosen": "So.", "rejected": "No."},
        {
            "prompt": [user("Hi"), bot("Hello"), user("Why?")],
            "chosen": [bot("So.")],
            "rejected": [bot("No.")],
        },
        {"chosen": [user("Why?"), bot("So.")], "rejected": [user("Why?"), bot("No.")]},
        {"prompt": "Why?", "chosen": [user("Why?"), bot("So.")], "rejected": [user("Why?"), bot("No.")]},
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": {"from": "gpt", "value": "So."},
            "rejected": {"from": "gpt", "value": "No."},
        },
        {
            "input": {"messages": [user("Why?")]},
            "preferred_output": [bot("So.")],
            "non_preferred_output": [bot("No.")],
        },
    ],
)
def test_a_pair_in_any_shape_has_one_prompt_and_only_its_answers_as_targets(prepared, row):
    data = prepared([row], {"method.name": "dpo"})
    assert answers(data) == [("chosen", "So."), ("rejected", "No.")]
    assert len({each.input_ids[: each.first_target].tobytes() for each in data.train.examples(0)}) == 1
    assert data.report.warnings == []
    assert 'method.name = "dpo"' in prepared([row], {}).report.warnings[0]


def test_a_call_and_reasoning_on_one_side(prepared):
    rows = [
        {"prompt": "Add", "chosen": [bot("", tool_calls=[CALL])], "rejected": "No."},
        {"prompt": "Why?", "chosen": [bot("So.", reasoning_content="Hm")], "rejected": "No."},
    ]
    data = prepared(rows, {"method.name": "dpo"})
    assert '"name": "add"' in answers(data, 0)[0][1] and "Hm" in answers(data, 1)[0][1]
    assert answers(data, 0)[1] == answers(data, 1)[1] == ("rejected", "No.")


@pytest.mark.parametrize("template", ["gemma4", "qwen3"])
def test_reasoning_on_one_side_leaves_both_with_one_prompt(prepared, tmp_path, template):
    (tmp_path / "chat.jinja").write_text(trl_template(template))
    own = {"model.chat_template": str(tmp_path / "chat.jinja")}
    row = {"prompt": "Why?", "chosen": [bot("So.", reasoning_content="Hm")], "rejected": "No."}
    data = prepared([row], own | {"method.name": "dpo"})
    assert len({each.input_ids[: each.first_target].tobytes() for each in data.train.examples(0)}) == 1
    assert not any("Why?" in text for _, text in answers(data))
    rows = [
        {"messages": [user("Why?"), bot("So." * 300, reasoning_content="Hm")]},
        {"messages": [user("Why?")]},
    ]
    data = prepared(rows, own | GRPO)
    assert (
        len({data.train.examples(at)[0].input_ids.tobytes() for at in (0, 1)}) == 1
        and not data.report.truncated
    )


@pytest.mark.parametrize(
    ("name", "text", "reference", "stopped", "reward"),
    [
        ("final_number", "<think>maybe 3", "3", False, 0),
        ("final_number", "<think>maybe 2</think>3", "3", True, 1),
        ("final_number", "3", None, True, None),
        ("final_number", "So far 3", "3", False, 0),
        ("token_f1", "the", "a", False, 0),
        ("valid_json", "{}", None, False, 0),
        ("valid_json", '{"a": 1}', "prose", True, 1),
        ("tool_call", "Hello.", "Hi.", True, 1),
        ("tool_call", "", "Hi.", True, 0),
        ("tool_call", "Hello and", "Hi.", False, 0),
    ],
)
def test_a_built_in_reward_pays_for_no_unfinished_answer(name, text, reference, stopped, reward):
    assert _built_in(name, text, reference, stopped) == reward


@pytest.mark.slow
def test_a_token_across_the_prompts_end_gives_both_sides_one_boundary(prepared):
    plain = {
        "method.name": "dpo",
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "model.chat_template": "none",
    }
    data = prepared(
        [{"prompt": "It is un", "chosen": "able", "rejected": " dog"}], plain | {"data.separator": ""}
    )
    assert answers(data) == [("chosen", "able"), ("rejected", " dog")] and not data.report.changed


def test_pairs_that_teach_nothing_are_dropped_and_counted(prepared):
    rows = [
        {"prompt": "Q", "chosen": "a", "rejected": "b"},
        {"prompt": "Q", "chosen": "same", "rejected": "same"},
        {"prompt": "Q", "chosen": "x" * 60 + "a", "rejected": "x" * 60 + "b"},
        {"prompt": "Q", "chosen": "a", "rejected": ""},
        {"prompt": "Q", "chosen": [user("Q"), bot("a")], "rejected": [user("R"), bot("b")]},
    ]
    data = prepared(rows, {"method.name": "dpo", "data.max_length": 50})
    assert {reason: tally["rows"] for reason, tally in data.report.sources[0]["dropped"].items()} == {
        "the two answers are the same": [2],
        "the two answers are the same within max_length": [3],
        "no answer to train": [4],
        "the chosen and the rejected answer have different prompts": [5],
    }


def test_labelled_rows_and_pairs_for_kto(prepared):
    chat = [user("Hi"), bot("Hello"), user("Why?"), bot("No.")]
    data = prepared(
        [{"messages": chat, "label": False}, {"messages": chat, "label": "true"}], {"method.name": "kto"}
    )
    assert answers(data, 0) + answers(data, 1) == [("rejected", "No."), ("chosen", "No.")]
    data = prepared([{"prompt": "Why?", "chosen": "So.", "rejected": "No."}], {"method.name": "kto"})
    assert answers(data) == [("chosen", "So."), ("rejected", "No.")]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": "Why?", "level": 3}, "Why?", None),
        ({"question": "Why?", "answer": 7}, "Why?", "7"),
        ({"question": "Why?", "answer": ""}, "Why?", None),
        ({"prompt": [user("Why?")], "label": False}, [user("Why?")], None),
        ({"messages": [user("Why?")]}, [user("Why?")], None),
        (
            {"messages": [user("Why?"), bot("", tool_calls=[CALL])]},
            [user("Why?")],
            f"<tool_call>{json.dumps(CALL['function'])}</tool_call>",
        ),
    ],
)
def test_a_prompt_keeps_its_form_and_its_columns_for_the_rewards(prepared, row, prompt, answer):
    data = prepared([row], GRPO)
    [example] = data.train.examples(0)
    assert row_of(example) == {"columns": row, "prompt": prompt, "answer": answer}
    assert data.tokenizer.decode(example.input_ids[: example.first_target]).endswith(
        "Why?<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("changes", "row", "message"),
    [
        ({"method.name": "dpo"}, {"prompt": "Q", "completion": "a"}, "needs a chosen and a rejected answer"),
        ({"method.name": "dpo"}, {"input_ids": [1, 2]}, "give it a `side`"),
        ({"method.name": "kto"}, {"prompt": "Q", "completion": "a"}, "needs a label"),
        (
            {"method.name": "kto"},
            {"prompt": "Q", "completion": "a", "label": "sport"},
            'line 1: its label is "sport"',
        ),
        (
            GRPO,
            {"question": "Which?", "A": "x", "B": "y", "C": "z", "answer": "B"},
            "several columns, write prompt = ",
        ),
        (GRPO, {"text": "Once"}, "needs a prompt in each row"),
    ],
)
def test_rows_that_do_not_suit_the_method_are_refused(prepared, changes, row, message):
    with pytest.raises(looptrain.InputError, match=message):
        prepared([row], changes)


def test_inspect_shows_both_sides_and_its_dump_trains_alike(tiny_run, prepared, tmp_path, capsys):
    rows = [{"prompt": f"Q{at}", "chosen": "A long answer.", "rejected": "No."} for at in range(12)]
    data = prepared(rows, {"method.name": "dpo"})
    config = tiny_run({"data.path": str(tmp_path / "rows.jsonl"), "data.eval_size": 0, "method.name": "dpo"})
    file, dump = str(write_config(config, tmp_path / "x.toml")), tmp_path / "dump.jsonl"
    assert main(["inspect", "--config", file, "--dump", str(dump)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert all(
        part in shown for part in ("row 1, chosen", "row 1, rejected", "is longer in 100% of the pairs")
    )
    lines = list(map(json.loads, dump.read_text().splitlines()))
    assert [line["side"] for line in lines] == ["chosen", "rejected"] * 12
    assert prepared(lines, {"method.name": "dpo"}).fingerprint == data.fingerprint
    assert answers(prepared(lines, {})) == [(None, "A long answer.")]
