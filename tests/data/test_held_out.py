"""Held-out rows that training gives away, and `split_by`."""

import re
from collections import Counter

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


def labelled(sizes):
    return [
        chat(f"Boat {kind}{n:04}?", f"kind {kind}") for kind, size in enumerate(sizes) for n in range(size)
    ]


def kinds(data, split):
    return Counter(int(re.search(r"kind (\d+)", text)[1]) for text in texts(data, split))


@pytest.mark.parametrize("seed", [0, 1])
def test_classes_are_held_out_in_proportion_and_rare_ones_stand_on_both_sides(prepare, seed):
    data = prepare(labelled([120, 60, 3, 2, 2, 1]), eval_size=21, train={"seed": seed})
    assert kinds(data, data.eval) == {0: 12, 1: 6, 2: 1, 3: 1, 4: 1} and len(kinds(data, data.train)) == 6
    other = prepare(labelled([120, 60, 3, 2, 2, 1]), eval_size=21, train={"seed": 2})
    assert set(boats(data, data.eval)) != set(boats(other, other.eval))


@pytest.mark.parametrize(
    ("sizes", "eval_size", "expected"),
    [
        ([2, 50, 3, 30, 2], 3, [1, 2, 3]),
        ([10] * 1000, 0.05, range(1000)),
        ([20, 20, 4, 3, 3, *[2] * 20], 0.05, range(18)),
        ([20, 20, 4, 3, 3, *[2] * 20], 0.06, range(5)),
    ],
    ids=["a count is kept", "the default grows", "but only to a fifth", "a share is kept"],
)
def test_with_more_classes_than_eval_rows(prepare, sizes, eval_size, expected):
    data = prepare(labelled(sizes), eval_size=eval_size, workers=1)
    held_out = kinds(data, data.eval)
    assert sorted(sizes[kind] for kind in held_out.elements()) == sorted(sizes[kind] for kind in expected)
    assert set(held_out.values()) == {1}


def test_a_large_eval_size_leaves_each_class_a_row_to_train_on(prepare):
    data = prepare(labelled([6, 6, 4, 2, 2]), eval_size=18)
    assert kinds(data, data.train) == dict.fromkeys(range(5), 1)


@pytest.mark.parametrize("eval_size", [1, 12, 14, 15])
def test_groups_of_several_classes_stay_whole(prepare, eval_size):
    rare = {0: 2, 1: 2, 2: 3, 3: 3, 4: 4}
    rows = [
        chat(f"Boat {n}, part {part}?", f"kind {kind}", ship=n)
        for n in range(30)
        for part, kind in enumerate([0, 0, 1, rare.get(n, 1)])
    ]
    data = prepare(rows, eval_size=eval_size, split_by="ship")
    assert set(boats(data, data.eval)).isdisjoint(boats(data, data.train))
    assert len(data.eval) == {1: 4, 12: 12, 14: 12, 15: 16}[eval_size] and len(kinds(data, data.train)) == 5
    assert eval_size == 1 or kinds(data, data.eval).keys() == {0, 1, 2, 3}


def test_classes_in_format_1_and_free_text_are_split_without_regard_to_their_answers(prepare):
    free_text = [chat(f"Boat {n}?", f"Pier {n}" if n % 3 == 0 else "I do not know.") for n in range(90)]
    for rows, has_classes in (labelled([40, *[2] * 10]), True), (free_text, False):
        data = prepare(rows, eval_size=0.05)
        before = prepare_data(prepare.config, prepare.config.model.name, None, stored_format=1)
        assert len(before.eval) == round(len(rows) / 20)
        assert (data.fingerprint != before.fingerprint) == has_classes
