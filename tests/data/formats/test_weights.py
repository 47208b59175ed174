"""Weights on rows and turns reach the records, and nothing else is taken for one."""

import pytest

from looptrain.config.schema import SourceConfig
from looptrain.data.formats.records import ErrorRecord
from looptrain.data.read.sources import Source
from looptrain.data.source_records import records_of
from looptrain.errors import InputError
from tests.data.bench import chat, say

PAIR = {"prompt": "Loop?", "completion": "Bowline."}
BY_W = {"columns": {"weight": "w"}}


@pytest.fixture
def records(prepare):
    def read(rows, kind="answers", stored_format=None, **settings):
        config = SourceConfig(path=str(prepare.file("rows.jsonl", rows)), **settings)
        return list(records_of(Source(config, kind=kind, stored_format=stored_format)))

    return read


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (PAIR, "answers"),
        (chat("Loop?", "Bowline."), "answers"),
        ({"text": "A bowline."}, "answers"),
        ({"article": "A long story.", "summary": "Short."}, "answers"),
        ({"input_ids": [5, 6]}, "answers"),
        ({"prompt": "Loop?", "chosen": "Bowline.", "rejected": "No."}, "pairs"),
        (PAIR | {"label": False}, "labelled"),
        ({"prompt": "Loop?"}, "prompts"),
    ],
)
def test_a_column_weighs_its_row_only_where_it_is_named(records, row, kind):
    assert [each.weight for each in records([row | {"w": 2.5}, row | {"w": "0.5"}], kind, **BY_W)] == [
        2.5,
        0.5,
    ]
    if "text" not in row:  # beside plain text, any other column stops the run
        assert [each.weight for each in records([row | {"weight": 70}], kind)] == [1]


@pytest.mark.parametrize("cell", [-1, "heavy", "", None, "nan", "inf", 1e306, True, [1]])
def test_any_other_weight_breaks_its_row(records, cell):
    broken = records([PAIR | {"w": 1}, PAIR | {"w": cell}], **BY_W)[1]
    assert isinstance(broken, ErrorRecord) and "line 2" in broken.place and 'weight in "w"' in broken.problem


def test_a_weight_needs_its_column(prepare, records):
    assert "missing" in records([PAIR | {"w": 1}, PAIR], **BY_W)[1].problem
    with pytest.raises(InputError, match='no column "w"'):
        records([PAIR], **BY_W)
    with pytest.raises(InputError, match="columns.weight.*a text file has none"):
        prepare(prepare.file("book.txt", "Low tide."), **BY_W)


def test_each_answer_of_a_thread_has_its_own_rows_weight(records):
    roles = ["prompter", "assistant"] * 2
    rows = [
        {"message_id": n + 1, "parent_id": n or None, "role": role, "text": "Hi", "w": n}
        for n, role in enumerate(roles)
    ]
    [thread] = records(rows, **BY_W)
    assert thread.weight == 1 and [each.get("weight") for each in thread.messages] == [None, None, None, 3]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"weight": 0.25}, {"train": True, "weight": 0.25}),
        ({"loss": True, "loss_weight": 3}, {"train": True, "weight": 3}),
        ({"weight": 0.5, "train": False}, {"train": True, "weight": 0}),
        ({"weight": 1.0}, {"train": True}),
        ({"loss_weight": 0}, {"train": False}),
    ],
)
def test_a_turn_has_its_weight_except_in_format_1(records, keys, expected):
    rows = [{"messages": [say("user", "Loop?"), say("assistant", "Yes.", **keys)]}]
    assert records(rows)[0].messages[1] == say("assistant", "Yes.", **expected)
    assert records(rows, stored_format=1)[0].messages[1] == say("assistant", "Yes.", train=expected["train"])


@pytest.mark.parametrize("keys", [{"weight": -1}, {"weight": float("inf")}, {"weight": "x"}, {"loss": 2.3}])
def test_any_other_weight_of_a_turn_breaks_its_row(records, keys):
    [broken] = records([{"messages": [say("user", "Loop?"), say("assistant", "Yes.", **keys)]}])
    assert "weight or train flag" in broken.problem


def test_tokenized_rows_may_weigh_each_token_except_in_format_1(records):
    row = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "weights": [1, 0.5, 2]}
    assert records([row])[0].sequences == [([5, 6, 7], [0, 0.5, 2])]
    assert records([row], stored_format=1)[0].sequences == [([5, 6, 7], [0, 1, 1])]
    assert "one for each token" in records([row | {"weights": [1]}])[0].problem


def test_a_csv_weight_reaches_the_examples_0_drops_its_row_and_eval_rows_need_none(prepare):
    path = prepare.file("rows.csv", "q,a,w\nLoop?,Yes.,0.5\nJoin?,No.,0\n")
    data = prepare(path, eval_path=str(prepare.file("held.jsonl", [PAIR])), **BY_W)
    [example] = data.train.examples(0)
    assert set(example.weights[example.weights > 0]) == {0.5} and data.eval.examples(0)[0].weights is None
    assert len(data.train) == 1 and list(data.report.dropped.values()) == [1]
