"""A `label` column drops rows only where the settings say that it marks bad answers."""

import json

import pytest

from looptrain.errors import InputError
from tests.data.bench import exchanges


def rows(labels):
    return [{"question": f"Q{n}", "answer": f"A{n}", "label": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize("third", [2, "other", 0.5])
def test_a_sorted_class_label_drops_nothing_wherever_its_third_value_is(prepare, third):
    data = prepare(rows([0] * 120 + [1] * 20 + [third]))
    assert len(data.train) == 141 and not data.report.warnings


def test_the_third_value_may_be_in_a_later_file_and_format_1_looked_past_the_limit(prepare, as_format_1):
    prepare.file("parts/1.jsonl", rows([0, 1]))
    folder = prepare.file("parts/2.jsonl", rows([2])).parent
    assert len(prepare(folder).train) == 3
    with pytest.raises(InputError, match="may mark a bad answer"):
        prepare(folder, limit=2)
    as_format_1()
    assert len(prepare(folder, limit=2).train) == 2
    cut_short = prepare.file("cut.json", json.dumps(rows([0, 1] * 200))[:-30])
    assert len(prepare(cut_short, limit=10).train) == 5


@pytest.mark.parametrize("labels", [[True, False, "true", 0], [1, 0, 1, 0]])
def test_two_classes_stop_the_run_with_a_line_for_each_meaning(prepare, as_format_1, labels):
    with pytest.raises(InputError, match='line 2: "label" is false or 0.*label = "label".*label = ""'):
        prepare(rows(labels))
    good = [("Q0", "A0"), ("Q2", "A2")]
    assert exchanges(prepare(rows(labels), columns={"label": "label"})) == good
    assert len(prepare(rows(labels), columns={"label": ""}).train) == 4
    as_format_1()
    assert exchanges(prepare(rows(labels))) == good


def test_a_small_file_for_evaluation_follows_the_training_file(prepare):
    held_out = prepare.file("held.jsonl", rows([0, 1]))
    assert len(prepare(rows([0, 1, 2]), eval_path=str(held_out)).eval) == 2


def test_labels_that_have_names_are_classes(prepare):
    named = [row | {"label_text": ("no", "yes")[row["label"]]} for row in rows([0, 1])]
    assert exchanges(prepare(named, completion="{label_text}")) == [("Q0", "no"), ("Q1", "yes")]
