"""Verdicts on synthetic measurements, of the kinds that could flatter."""

import json
import random
import time

import pytest

from looptrain.evaluation import intervals
from looptrain.evaluation.classes import macro_f1
from looptrain.evaluation.measurement import RowSums
from looptrain.methods.build import CROSS_ENTROPY
from looptrain.methods.metric import Metric
from looptrain.reporting.comparison import comparison_text, metrics_table
from looptrain.scoring.scores import Answer
from tests.evaluation.measured import DPO, GRPO, judged, measured, method_with, rewards, verdict, with_metric

ROWS = 80


def around(loss, seed, spread=0.01):
    draw = random.Random(seed)
    return [draw.gauss(loss, spread) for _ in range(ROWS)]


def drawn(seed, weights):
    return random.Random(seed).choices("abc", weights, k=ROWS)


LONG = "a label that has far more than six words in it"
SKEWED = ["yes"] * 70 + ["no"] * 10


@pytest.mark.parametrize(
    ("references", "named", "wanted"),
    [
        (SKEWED, ["yes"] * 79 + ["junk"], "mixed"),
        (drawn(0, [1, 1, 1]), drawn(1, [1, 1, 1]), "mixed"),
        (drawn(0, [6, 3, 1]), drawn(1, [6, 3, 1]), "mixed"),
        (["yes"] * 70 + [LONG] * 10, ["yes"] * 80, "mixed"),
        (SKEWED, ["no"] * 8 + ["yes"] * 64 + ["no"] * 8, "better"),  # less accurate than always "yes"
        (SKEWED, SKEWED, "better"),
    ],
    ids=[
        "one class and junk",
        "at random",
        "at random and skewed",
        "a long label",
        "finds the rare",
        "right",
    ],
)
def test_a_classifier_is_better_only_if_it_beats_guessing(references, named, wanted):
    before = measured(around(5, 0), ["Well"] * ROWS, references)
    assert verdict(before, measured(around(1, 1), named, references), "accuracy") == wanted


@pytest.mark.parametrize(
    ("losses", "answers_well", "wanted"),
    [
        (around(192, 1), True, "worse"),
        (around(6, 1), False, "mixed"),
        ([4] * 20 + [6.1] * 60, False, "mixed"),
        (around(7, 1), False, "worse"),
        (around(7, 1), True, "mixed"),
    ],
    ids=["diverged", "only stops", "few rows gain", "stops and a higher loss", "a score and a higher loss"],
)
def test_a_gain_in_a_score_does_not_hide_the_loss(losses, answers_well, wanted):
    references = [f"answer {row}" for row in range(ROWS)]
    before = measured(around(6, 0), [""] * ROWS, references, stopped=answers_well)
    after = measured(losses, references if answers_well else [""] * ROWS, references)
    assert verdict(before, after, "token_f1", "stops") == wanted


def test_a_change_must_be_large_enough_to_matter():
    start = measured([11.74] * ROWS)
    assert verdict(start, measured(around(11.74, 0, 2e-4))) == "no change"
    assert verdict(start, measured(around(11.73, 0, 1e-3))) == "no change"
    assert verdict(start, measured(around(11.5, 0, 1e-3))) == "better"
    assert verdict(start, measured(around(11.74, 0, 2))) == "too few rows to tell"


def test_copies_of_a_row_count_as_one():
    right = [1, 1, 1, 1, 1, 1, 1, 0, 0, 0]

    def comparison(copies):
        shares = [each for each in right for _ in range(copies)]
        before = with_metric([0.69] * len(shares), [0.5] * len(shares))
        return judged(before, with_metric([0.75] * len(shares), shares), method=DPO, copies=copies)

    once, tenfold = comparison(1), comparison(10)
    assert tenfold["difference"]["ranked_rightly"] == once["difference"]["ranked_rightly"]
    assert (
        "7 of 10 prompts improved" in tenfold["headline"] and "100 rows count as 10" in tenfold["notes"][-1]
    )


def test_rows_that_appear_in_training_have_no_say():
    before, after = measured(around(3, 0)), measured([0.1] * 60 + around(4, 1)[:20])
    assert verdict(before, after) == "better"
    partly = judged(before, after, overlapping=frozenset((0, row) for row in range(60)))
    assert (partly["verdict"], partly["rows"], partly["overlapping"]) == ("worse", 20, 60)
    wholly = judged(before, after, overlapping=frozenset(after.rows))
    assert wholly["verdict"] == "too few rows to tell" and "cannot tell" in wholly["headline"]
    assert verdict(before, measured([30] * ROWS), overlapping=frozenset(after.rows)) == "worse"


@pytest.mark.parametrize(("drop", "wanted"), [(-0.2, "better"), (0.4, "better"), (1, "mixed"), (2, "worse")])
def test_the_chosen_answers_may_lose_a_little_likelihood(drop, wanted):
    before = with_metric([0.69] * ROWS, [0.5] * ROWS)
    assert verdict(before, with_metric(around(0.2, 0), [1] * ROWS), method=DPO, drop=drop) == wanted


def test_a_lower_loss_on_preferences_counts_only_in_a_model_that_ranks_well():
    def after_training(shares):
        return judged(*(with_metric(around(loss, loss), shares) for loss in (3, 1)), method=DPO)

    assert after_training([1] * ROWS)["verdict"] == "better"
    at_chance = after_training([0, 1] * (ROWS // 2))
    assert at_chance["verdict"] == "too few rows to tell"
    assert "the preference accuracy has not clearly improved" in at_chance["notes"][0]


def test_ktos_labels_count_equally_in_the_rows_that_are_left():
    labels = {(0, row): row < 40 for row in range(ROWS)}
    before = with_metric([0.5] * ROWS, [0.5] * ROWS)
    all_bad = with_metric([0.5] * ROWS, [0] * 40 + [1] * 40)
    found = judged(
        before, all_bad, method=DPO, labels=labels, overlapping=frozenset((0, row) for row in range(35))
    )
    assert found["tuned"]["scores"]["ranked_rightly"]["value"] == pytest.approx(0.5)
    assert found["verdict"] != "better"


@pytest.mark.parametrize(("stopped_before", "words"), [(True, "no longer stop"), (False, "None of the")])
def test_a_model_whose_answers_do_not_stop_is_not_better(stopped_before, words):
    references, rambling = ["Yes.", "No.", "Maybe."], ["and so on " * 5] * 3
    before = measured(around(3, 0), rambling, references, stopped=stopped_before)
    found = judged(before, measured(around(1, 1), rambling, references, stopped=False))
    assert found["verdict"] == "mixed" and words in found["warnings"][0]
    assert verdict(before, measured(around(1, 1), ["Y", "N", "M"], references, stopped=False)) == "better"


def test_cut_answers_cannot_fake_a_gain_or_hide_a_loss():
    references, losses = [f"answer {row}" for row in range(ROWS)], around(3, 0)
    right, wrong = (measured(losses, texts, references) for texts in (references, ["no"] * ROWS))
    cut = measured(losses, ["Let me"] * ROWS, references, stopped=False)
    assert verdict(wrong, right, "exact_match") == "better"
    found = judged(cut, right, "exact_match")
    assert found["verdict"] == "too few rows to tell" and "cut 80 before and 0 after" in found["notes"][-1]
    half_cut = measured(losses, references[:40] + ["Let me"] * 40, references, [True] * 40 + [False] * 40)
    assert verdict(half_cut, wrong, "exact_match") == "worse"


def test_guessing_among_more_classes_than_rows_is_found():
    names = [f"topic {number}" for number in range(300)]
    references, guesses = (random.Random(seed).choices(names, k=ROWS) for seed in (0, 1))
    before = measured(around(5, 0), ["Well"] * ROWS, references)
    for named, wanted in (guesses, "mixed"), (references[:20] + guesses[20:], "better"):
        assert verdict(before, measured(around(1, 1), named, references), "accuracy", classes=names) == wanted


def test_a_policy_that_is_rewarded_for_naming_the_majority_class_is_not_better():
    def policy(named):
        found = rewards([float(text == reference) for text, reference in zip(named, SKEWED, strict=True)])
        found.answers.update(measured([], named, SKEWED).answers)
        return found

    assert verdict(policy(["Well"] * ROWS), policy(["yes"] * ROWS), method=GRPO) == "mixed"
    assert verdict(policy(["Well"] * ROWS), policy(SKEWED), method=GRPO) == "better"


@pytest.mark.parametrize(
    ("start", "end", "wanted"),
    [(3, 2, "better"), (-2, -3, "better"), (1, -1, "better"), (-3, -2.9, "worse"), (-8, -8, "no change")],
)
def test_a_method_without_a_metric_is_judged_by_its_loss_of_any_sign(start, end, wanted):
    found = judged(measured(around(start, 0)), measured(around(end, 1)), method=method_with(None))
    low, high = found["tuned"]["scores"]["loss"]["interval"]
    assert found["verdict"] == wanted and low < found["tuned"]["loss"] < high
    assert [row[0] for row in metrics_table(found)[1:]] == ["loss"]


def test_a_negative_loss_can_diverge_on_few_rows():
    assert verdict(measured([-4] * 3), measured([-0.5] * 3), method=method_with(None)) == "worse"


@pytest.mark.parametrize(
    "metric", [Metric("errors", "error count", higher_is_better=False), CROSS_ENTROPY], ids=["own", "plain"]
)
@pytest.mark.parametrize(
    ("loss", "value", "wanted"),
    [(2, 4, "better"), (3, 4, "better"), (2, 6, "mixed"), (3, 6, "worse"), (2, float("nan"), "worse")],
)
def test_a_metric_may_be_better_when_lower(metric, loss, value, wanted):
    before, after = with_metric([3] * ROWS, [5] * ROWS), with_metric([loss] * ROWS, around(value, 0))
    found = judged(before, after, method=method_with(metric))
    assert found["verdict"] == wanted
    assert found["difference"][metric.name]["improved"] == (ROWS if value < 5 else 0)
    assert ("perplexity" in found["tuned"]) == metric.is_cross_entropy
    shown = comparison_text(json.loads(json.dumps(found, allow_nan=False)))
    assert f"\n{metric.label}  " in shown and f"The {metric.label} " in shown


def test_a_cross_entropy_must_change_by_as_much_as_a_loss():
    before, after = (with_metric([3] * ROWS, around(each, 0, 1e-3)) for each in (11.74, 11.73))
    assert verdict(before, after, method=method_with(CROSS_ENTROPY)) == "no change"


def test_a_metric_that_replaces_the_loss_decides_alone():
    method = method_with(Metric("seconds", higher_is_better=False, replaces_loss=True))
    found = judged(with_metric([1] * ROWS, [9] * ROWS), with_metric([50] * ROWS, around(7, 0)), method=method)
    assert found["verdict"] == "better" and "loss" not in comparison_text(found)


@pytest.mark.parametrize("covered", [0, 20])
def test_a_metric_counts_only_the_rows_that_it_covers(covered):
    before, after = with_metric([3] * ROWS, [0.9] * ROWS), with_metric([2] * ROWS, [0.1] * ROWS)
    for each in before, after:
        each.rows.update({key: RowSums(row.loss, 0, 1, 0) for key, row in [*each.rows.items()][covered:]})
    found = judged(before, after, method=method_with(Metric("recall", is_share=True)))
    assert found["verdict"] == ("mixed" if covered else "better")
    assert ("from 90.0% to 10.0%" in found["headline"]) == bool(covered)


@pytest.mark.parametrize("unit", [0.01, 1, 100])
def test_weights_count_against_each_other_and_their_unit_does_not(unit):
    weights = [3 * unit] * 40 + [0.5 * unit] * 40
    heavy_rows_gain = [0.9] * 40 + [0.3] * 40
    found = judged(rewards([0.5] * ROWS, weights), rewards(heavy_rows_gain, weights), method=GRPO)
    change = found["difference"]["reward"]
    assert (found["verdict"], change["count"], change["improved"]) == ("better", ROWS, 40)
    assert (change["value"], change["threshold"]) == pytest.approx((1.1 / 3.5, 0.006))
    assert (
        verdict(rewards([0.5] * ROWS, weights), rewards(heavy_rows_gain[::-1], weights), method=GRPO)
        == "worse"
    )


def test_ktos_labels_count_equally_whatever_their_weights():
    labels, weights = {(0, row): row < 40 for row in range(ROWS)}, [0.5] * 40 + [4] * 40
    before, all_bad = (
        with_metric([0.5] * ROWS, each, weights) for each in ([0.5] * ROWS, [0] * 40 + [1] * 40)
    )
    found = judged(before, all_bad, method=DPO, labels=labels)
    assert found["tuned"]["scores"]["ranked_rightly"]["value"] == pytest.approx(0.5)


def test_macro_f1_without_each_row_is_exact_and_takes_linear_time():
    draw = random.Random(0)
    references = draw.choices(range(77), k=4000)
    answers = [Answer(str(draw.choice([each, draw.randrange(90)])), str(each), True) for each in references]
    few = answers[:60]  # most classes have one row
    assert macro_f1(few)[1] == pytest.approx([macro_f1(few[:at] + few[at + 1 :])[0] for at in range(60)])
    started = time.process_time()
    macro_f1(answers)
    assert time.process_time() - started < 0.5


def test_known_p_values():
    assert intervals.sign_flip_p([1, 2, 3, 4, 5, 6, 70, 0]) == 2 / 128
    assert intervals.sign_flip_p([1] * 30 + [-1] * 12 + [0] * 9) == pytest.approx(0.00871, abs=1e-5)
    assert intervals.student_p(intervals.ratio([1, 2, 3, 4, 5], [1] * 5)) == pytest.approx(0.01324, abs=1e-5)
