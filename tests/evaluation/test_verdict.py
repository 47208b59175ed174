"""Verdicts on synthetic measurements, of the kinds that could flatter."""

import random

import pytest

from looptrain.evaluation.compare import compare
from looptrain.evaluation.measurement import Measurement, RowLoss
from looptrain.evaluation.scorer import Scorer
from looptrain.evaluation.scores import Answer
from looptrain.evaluation.verdict import with_verdict

ROWS = 80


def measured(losses, texts=(), references=(), stopped=True):
    answers = [Answer(text, reference, stopped) for text, reference in zip(texts, references, strict=True)]
    return Measurement(
        {(0, row): RowLoss(10 * loss, 5, 10) for row, loss in enumerate(losses)},
        {(0, row, 0): answer for row, answer in enumerate(answers)},
        32,
    )


def verdict(before, after, *scores):
    return with_verdict(compare(before, after, Scorer(scores, None)), [])["verdict"]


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
    before = measured(around(6, 0), [""] * ROWS, references, stopped=False)
    after = measured(losses, references if answers_well else [""] * ROWS, references)
    assert verdict(before, after, "token_f1", "stops") == wanted


def test_rounding_is_no_change_and_noise_is_seldom_called_a_change():
    assert verdict(measured([1] * ROWS), measured(around(1, 0, 2e-4))) == "no change"
    verdicts = [verdict(measured([1] * ROWS), measured(around(1, seed, 0.1))) for seed in range(400)]
    assert 0.92 <= verdicts.count("too few rows to tell") / 400 <= 0.98
