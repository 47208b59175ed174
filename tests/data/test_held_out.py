"""Held-out rows that training gives away, and `split_by`."""

import re

import pytest

from looptrain.errors import InputError
from tests.data.bench import chat, texts


def row_for_each_turn(count):
    turns = [[f"Boat {n} {what}" for what in ("q1", "a1", "q2", "a2", "q3", "a3")] for n in range(count)]
    return [chat(*each[:end], meta={"chat": n}) for n, each in enumerate(turns) for end in (2, 4, 6)]


def boats(data, split):
    return [re.search(r"(?i)boat (\d+)", text)[1] for text in texts(data, split)]


def test_rows_inside_training_rows_are_counted_and_the_remedy_is_named(prepare):
    data = prepare(row_for_each_turn(20), eval_size=15)
    trained, held_out = texts(data), texts(data, data.eval)
    inside = sum(any(text in other for other in trained) for text in held_out)
    shared = sum(boat in boats(data, data.train) for boat in boats(data, data.eval))
    assert 0 < inside < shared == data.report.eval_overlap
    assert data.report.eval_overlap_by_kind == {"equal": 0, "inside": inside, "same_prompt": shared - inside}
    assert "data.split_by" in data.report.warnings[-1]


@pytest.mark.parametrize("split_by", ["prompt", "meta.chat"])
def test_split_by_keeps_each_chat_on_one_side(prepare, split_by):
    data = prepare(row_for_each_turn(20), eval_size=15, split_by=split_by)
    assert len(data.eval) == 15 and set(boats(data, data.eval)).isdisjoint(boats(data, data.train))
    assert not data.report.eval_overlap and not data.report.warnings


def test_split_by_holds_across_sources_and_letter_case(prepare):
    files = [
        prepare.file(f"{name}.jsonl", [chat(f"{word} {n}", f"{name} {n}") for n in range(30)])
        for name, word in (("first", "boat"), ("second", "BOAT"))
    ]
    data = prepare(sources=[{"path": str(file)} for file in files], eval_size=10, split_by="prompt")
    assert len(data.eval) == 10 and set(boats(data, data.eval)).isdisjoint(boats(data, data.train))


def test_a_text_inside_a_training_text_is_counted(prepare):
    held_out = prepare.file("held.jsonl", [{"text": "It turns."}, {"text": "It turns. It ebbs."}])
    data = prepare([{"text": "The tide rises. It turns. It falls."}], eval_path=str(held_out))
    assert data.report.eval_overlap == 1 and "out of data.eval_path" in data.report.warnings[-1]


def test_one_question_about_different_documents_is_no_overlap(prepare):
    rows = [chat("Sum it up.", f"Boat {n}.", system=f"Log of boat {n}") for n in range(10)]
    assert not prepare(rows, eval_size=3).report.eval_overlap


def test_a_column_that_the_rows_lack_is_named(prepare):
    with pytest.raises(InputError, match='data.split_by names the column "chat_id".*"messages", "meta"'):
        prepare(row_for_each_turn(2), split_by="chat_id")
