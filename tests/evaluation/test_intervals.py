"""The intervals in seeded simulations, whose truth is known."""

import numpy as np
import pytest

from looptrain.evaluation import intervals
from looptrain.evaluation.classes import macro_f1
from looptrain.scoring.scores import Answer

REPEATS = 1500


def coverage(estimate, truth, repeats=REPEATS):
    draw = np.random.default_rng(0)
    return np.mean([low <= truth <= high for low, high in (estimate(draw).interval for _ in range(repeats))])


@pytest.mark.parametrize("rows", [8, 21, 200])
def test_a_change_in_loss_over_rows_of_unequal_length(rows):
    def estimate(draw):
        targets = draw.integers(5, 100, rows)
        sums = targets * draw.normal(-0.2, 0.1, rows) + np.sqrt(targets) * draw.normal(0, 0.5, rows)
        return intervals.ratio(sums.tolist(), targets.tolist())

    assert 0.92 <= coverage(estimate, -0.2) <= 0.97


@pytest.mark.parametrize(("rows", "rose", "fell"), [(21, 0.3, 0.1), (200, 0.1, 0.1), (200, 0.05, 0.01)])
def test_a_paired_change_in_a_share(rows, rose, fell):
    def estimate(draw):
        cells = draw.choice(3, rows, p=[rose, fell, 1 - rose - fell])
        return intervals.paired_change((cells == 1).tolist(), (cells == 0).tolist())

    assert 0.93 <= coverage(estimate, rose - fell) <= 0.985


def test_a_share_and_a_mean():
    assert 0.93 <= coverage(lambda draw: intervals.mean((draw.random(50) < 0.2).tolist()), 0.2) <= 0.97
    assert 0.93 <= coverage(lambda draw: intervals.mean(draw.beta(2, 3, 20).tolist()), 0.4) <= 0.97


def test_macro_f1():
    def answers(draw, rows):
        wanted = draw.choice(3, rows, p=[0.6, 0.25, 0.15])
        named = np.where(draw.random(rows) < 0.6, wanted, draw.choice(3, rows))
        return [
            Answer(str(text), str(reference), True) for text, reference in zip(named, wanted, strict=True)
        ]

    truth = macro_f1(answers(np.random.default_rng(1), 50_000))[0]
    assert (
        0.92 <= coverage(lambda draw: intervals.jackknife(*macro_f1(answers(draw, 100))), truth, 600) <= 0.975
    )


def test_known_values():
    quantiles = [intervals.student_quantile(freedom) for freedom in (1, 4, 20, 100_000)]
    assert quantiles == pytest.approx([12.7062, 2.7764, 2.0860, 1.9600], abs=2e-4)
    assert intervals.mean([1] * 8 + [0] * 2).interval == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert intervals.mean([0] * 20).interval == [0, pytest.approx(0.1611, abs=1e-4)]
    assert intervals.mean([1] * 20).interval == [pytest.approx(0.8389, abs=1e-4), 1]
    assert intervals.mean([]).as_dict() == {"value": None, "count": 0, "interval": [0, 1]}
    low, high = intervals.paired_change([1, 0] * 10, [1, 0] * 10).interval
    assert low == pytest.approx(-high) and high > 0
