"""Held-out rows that training gives away, and `split_by`."""

import re

import pytest

from looptrain.data.prepare import prepare_data
from looptrain.errors import InputError
from tests.data.bench import chat, texts
from tests.tiny import TEMPLATE


def row_for_each_turn(count):
    turns = [[f"Boat {n} {what}" for what in ("q1", "a1", "q2", "a2", "q3", "a3")] for n in range(count)]
    return [chat(*each[:end], meta={"chat": n}) for n, each in enumerate(turns) for end in (2, 4, 6)]


def boats(data, split):
    return [re.search(r"(?i)boat (\d+)", text)[1] for text in texts(data, split)]


def test_rows_inside_training_rows_are_counted_and_the_remedy_is_named(prepare):
    rows = [row | {"number": number} for number, row in enumerate(row_for_each_turn(20))]
    data = prepare(rows, eval_size=15, split_by="number")
    trained, held_out = texts(data), texts(data, data.eval)
    inside = sum(any(text in other for other in trained) for text in held_out)
    shared = sum(boat in boats(data, data.train) for boat in boats(data, data.eval))
    assert 0 < inside < shared == data.report.eval_overlap
    assert data.report.eval_overlap_by_kind == {"equal": 0, "inside": inside, "same_prompt": shared - inside}
    assert "data.split_by" in data.report.warnings[-1]


@pytest.mark.parametrize("template", [TEMPLATE, None], ids=["chat", "completion"])
def test_no_held_out_prompt_is_trained_on(prepare, template):
    rows = [{"prompt": f"Boat {n}?", "completion": f"Pier {n}{end}"} for n in range(40) for end in ".!?"]
    data = prepare(rows, eval_size=0.1, template=template)
    assert len(data.eval) == 12 and set(boats(data, data.eval)).isdisjoint(boats(data, data.train))


@pytest.mark.parametrize("others", [0, 60])
def test_chats_that_open_with_one_greeting_are_different_prompts(prepare, others):
    rows = [chat("Hello", "Hi.", f"Boat {n}?", f"Pier {n}{end}") for n in range(30) for end in ".!"]
    rows += [chat(f"Boat {100 + n}?", "Sunk.") for n in range(others)]
    data = prepare(rows, eval_size=20)
    assert len(data.eval) == 20 and any("Hello" in text for text in texts(data, data.eval))
    assert not data.report.eval_overlap and set(boats(data, data.eval)).isdisjoint(boats(data, data.train))


def test_with_one_prompt_rows_are_held_out_and_known_to_overlap(prepare):
    data = prepare([chat("Name a boat.", f"Boat {n}") for n in range(40)], eval_size=0.1)
    assert len(data.eval) == data.report.eval_overlap == 4


def test_rows_with_prompts_of_their_own_are_split_as_they_were_released(prepare):
    data = prepare([chat(f"Boat {n}?", "Sunk.") for n in range(40)], eval_size=5)
    before = prepare_data(prepare.config, prepare.config.model.name, None, stored_format=1)
    assert data.fingerprint == before.fingerprint


@pytest.mark.parametrize("split_by", [None, "prompt", "meta.chat"])
def test_split_by_keeps_each_chat_on_one_side(prepare, split_by):
    data = prepare(row_for_each_turn(20), eval_size=15, split_by=split_by)
    assert len(data.eval) == 15 and set(boats(data, data.eval)).isdisjoint(boats(data, data.train))
    assert not data.report.eval_overlap and not data.report.warnings


@pytest.mark.parametrize("split_by", [None, "prompt"])
def test_a_prompt_stays_on_one_side_across_sources_and_letter_case(prepare, split_by):
    files = [
        prepare.file(f"{name}.jsonl", [chat(f"{word} {n}", f"{name} {n}") for n in range(30)])
        for name, word in (("first", "boat"), ("second", "BOAT"))
    ]
    data = prepare(sources=[{"path": str(file)} for file in files], eval_size=10, split_by=split_by)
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
