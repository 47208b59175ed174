"""Seeded simulations: on noise at most one verdict in twenty is clear, and a real gain is still found.

`python -m tests.evaluation.test_noise` prints the rates of a larger simulation.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tests.evaluation.measured import DPO, GRPO, SFT, measured, rewards, verdict, with_metric

CLEAR = ("better", "worse", "mixed")
SCORES = ("exact_match", "token_f1", "valid_json", "macro_f1")


def normal_loss(draw, prompts):
    return measured([3] * prompts), measured(draw.normal(3, 0.5, prompts))


def skewed_loss(draw, prompts):
    return [measured(draw.lognormal(-1, 1, prompts)) for _ in range(2)]


def skewed_change(draw, prompts):
    """Most rows gain a little, and a few lose much."""
    return measured([3] * prompts), measured(2.5 + draw.exponential(0.5, prompts))


def loss_and_scores(draw, prompts):
    references = [f'["a", {row}]' for row in range(prompts)]

    def texts():
        return [(each, each[1:], "[]", "b")[draw.integers(4)] for each in references]

    return [measured(draw.normal(3, 0.3, prompts), texts(), references) for _ in range(2)], SCORES


def classes(draw, prompts):
    references = draw.choice(list("abc"), prompts, p=[0.6, 0.3, 0.1]).tolist()

    def texts():
        return [each if draw.random() < 0.5 else "abc"[draw.integers(3)] for each in references]

    return [measured(draw.normal(3, 0.3, prompts), texts(), references) for _ in range(2)], ("accuracy",)


def preferences(draw, prompts):
    """The margins are small enough that the loss is noise too."""
    margins = draw.normal(0, 0.1, prompts)
    before = with_metric([0.69] * prompts, [0.5] * prompts)
    return before, with_metric(0.69 - margins, (margins > 0).astype(float))


def right_or_wrong(draw, prompts):
    return [rewards(1.0 * (draw.random(prompts) < 0.4)) for _ in range(2)]


def skewed_reward(draw, prompts):
    return [rewards(draw.lognormal(0, 1, prompts)) for _ in range(2)]


def skewed_reward_change(draw, prompts):
    return rewards(np.ones(prompts)), rewards(draw.exponential(1, prompts))


def weighted_loss(draw, prompts):
    """A few rows have most of the weight."""
    weights = draw.lognormal(0, 1.5, prompts)
    return [with_metric(each, each, weights) for each in ([3] * prompts, draw.normal(3, 0.5, prompts))]


KINDS = dict.fromkeys([normal_loss, skewed_loss, skewed_change, weighted_loss, loss_and_scores, classes], SFT)
KINDS |= {preferences: DPO} | dict.fromkeys([right_or_wrong, skewed_reward, skewed_reward_change], GRPO)


def copied(measurement, copies):
    def rows(values):
        return {
            (0, key[1] * copies + copy, *key[2:]): value
            for key, value in values.items()
            for copy in range(copies)
        }

    return replace(measurement, rows=rows(measurement.rows), answers=rows(measurement.answers))


def clear_rate(kind, prompts, copies, steps, draws):
    """With several `steps`, the result is the best of them."""
    metric = KINDS[kind].best_metric
    options = {"method": KINDS[kind], "are_weighted": kind is weighted_loss}
    sign = -1 if metric.higher_is_better else 1
    draw, clear = np.random.default_rng([prompts, copies, steps]), 0
    for _ in range(draws):
        drawn = kind(draw, prompts)
        (before, after), scores = drawn if isinstance(drawn[1], tuple) else (drawn, ())
        others = [kind(draw, prompts)[1] for _ in range(steps - 1)]
        after = min(
            [after, *others], key=lambda each: sign * sum(row.of(metric)[0] for row in each.rows.values())
        )
        before, after = copied(before, copies), copied(after, copies)
        clear += verdict(before, after, *scores, copies=copies, steps_tried=steps, **options) in CLEAR
    return clear / draws


def cases(kind, sizes):
    """Steps share their references and weights, which some kinds draw anew."""
    best_of = [] if kind in (loss_and_scores, classes, weighted_loss) else [(size, 1, 8) for size in (10, 30)]
    return [*product(sizes, (1,), (1,)), (10, 3, 1), (10, 10, 1), *best_of]


@pytest.fixture(autouse=True)
def _without_the_test_for_guessing(monkeypatch):
    """It is slow, and only ever turns one clear verdict into another."""
    monkeypatch.setattr("looptrain.evaluation.classes._SHUFFLES", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_at_most_one_verdict_in_twenty_is_clear_on_noise(kind):
    draws = 25 if kind in (loss_and_scores, classes) else 60
    rates = [clear_rate(kind, *case, draws) for case in cases(kind, (5, 10, 30))]
    assert np.mean(rates) <= 0.05
    assert max(rates) <= 0.05 + 2 * (0.05 * 0.95 / draws) ** 0.5  # one case's own sampling error


def test_real_gains_are_found():
    draw = np.random.default_rng(0)

    def share_better(method, pair):
        return np.mean([verdict(*pair(), method=method) == "better" for _ in range(100)])

    def right(share):
        return 1.0 * (draw.random(100) < share)

    chance = with_metric([0.69] * 100, [0.5] * 100)
    assert share_better(SFT, lambda: (measured([3] * 8), measured(draw.normal(2, 0.4, 8)))) >= 0.95
    assert share_better(DPO, lambda: (chance, with_metric([0.6] * 100, right(0.72)))) >= 0.95
    weights = draw.choice([1, 3], 30)
    start = with_metric([3] * 30, [0] * 30, weights)
    gained = with_metric(draw.normal(2.5, 0.4, 30), [0] * 30, weights)
    assert verdict(start, gained, are_weighted=True) == "better"
    assert share_better(GRPO, lambda: (rewards(right(0.3)), rewards(right(0.6)))) >= 0.9


if __name__ == "__main__":
    from looptrain.evaluation import classes as module

    module._SHUFFLES = 1
    for kind in KINDS:
        rates = {case: clear_rate(kind, *case, 500) for case in cases(kind, (5, 7, 10, 30, 100))}
        print(kind.__name__, "(prompts, copies, steps):", rates, flush=True)
