"""95% intervals and p-values. Each takes one value for each independent unit, such as a prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from looptrain.reporting.comparison import StoredEstimate

Z_95 = 1.959964  # 95% of a normal distribution lies within this many standard deviations


@dataclass(frozen=True)
class Estimate:
    value: float | None  # None where it is not finite, or no row counts
    count: int
    interval: list[float] | None  # None for a single row

    def within(self, low: float, high: float) -> "Estimate":
        return replace(self, interval=self.interval and [min(max(end, low), high) for end in self.interval])

    def as_dict(self) -> StoredEstimate:
        return StoredEstimate(value=self.value, count=self.count, interval=self.interval)


def ratio(sums: Sequence[float], weights: Sequence[float]) -> Estimate:
    """The sum of `sums` over the sum of `weights`, such as a loss over tokens, by the delta method."""
    count, total = len(sums), sum(weights)
    if not count or not all(map(math.isfinite, sums)):
        return Estimate(None, count, None)
    value = math.fsum(sums) / total
    residuals = np.array(sums) - value * np.array(weights)
    return _around(value, count, math.sqrt((residuals**2).sum() * count / max(count - 1, 1)) / total)


def mean(values: Sequence[float]) -> Estimate:
    """The mean with its interval: Wilson's if each value is 0 or 1, and otherwise Student's."""
    count, hits = len(values), sum(values)
    if not _are_binary(values):
        return ratio(values, [1] * count)
    if not count:
        return Estimate(None, 0, [0.0, 1.0])
    spread = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4)
    low, high = ((hits + Z_95**2 / 2 + sign * spread) / (count + Z_95**2) for sign in (-1, 1))
    return Estimate(hits / count, count, [low if hits else 0.0, high if hits < count else 1.0])


def paired_change(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """The mean change of each row's value."""
    changes, count = [new - old for old, new in zip(before, after, strict=True)], len(before)
    if not count or not _are_binary([*before, *after]):
        return ratio(changes, [1] * count)
    # Bonett and Price's interval. It adds a row that rose and one that fell, so it never shrinks to a point.
    rose, fell = ((changes.count(sign) + 1) / (count + 2) for sign in (1, -1))
    margin = Z_95 * math.sqrt((rose + fell - (rose - fell) ** 2) / (count + 2))
    value = sum(changes) / count
    return Estimate(
        value, count, [min(rose - fell - margin, value), max(rose - fell + margin, value)]
    ).within(-1, 1)


def jackknife(value: float, without_each_row: Sequence[float]) -> Estimate:
    """The interval of a statistic that is not a mean, from how it changes as each row is left out."""
    count = len(without_each_row)
    return _around(value, count, float(np.std(without_each_row)) * math.sqrt(count - 1))


def pseudo_values(value: float, without_each_row: Sequence[float]) -> list[float]:
    """Each row's part in such a statistic, which the jackknife treats as a sample with that mean."""
    count, middle = len(without_each_row), float(np.mean(without_each_row))
    return [value + (count - 1) * (middle - each) for each in without_each_row]


def sign_flip_p(changes: Sequence[float]) -> float:
    """The p-value of a sign-flip test: how often random signs would give a sum at least this large.

    It suits values of any shape. For right and wrong answers it is McNemar's test.
    """
    sizes = [abs(each) for each in changes if each]
    if not sizes or not all(map(math.isfinite, sizes)):
        return 1.0
    if min(changes) >= 0 or max(changes) <= 0:
        return 2.0 ** (1 - len(sizes))
    # The normal approximation, with a continuity correction. Exact counts err more on skewed changes.
    excess = max(abs(math.fsum(changes)) - float(np.median(sizes)), 0)
    return math.erfc(excess / math.hypot(*sizes) / math.sqrt(2))


def student_p(estimate: Estimate) -> float:
    """The two-sided p-value, against zero, of an estimate with Student's interval."""
    if not estimate.value or not estimate.interval:
        return 1.0
    freedom = estimate.count - 1
    standard_error = (estimate.interval[1] - estimate.value) / student_quantile(freedom)
    angle = math.atan2(abs(estimate.value), standard_error * math.sqrt(freedom))
    return 1 - float(np.interp(angle, *_student_mass(freedom)))


def student_quantile(freedom: int) -> float:
    """The t value within which 95% of Student's distribution lies."""
    angles, mass = _student_mass(freedom)
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass, angles))


@lru_cache
def _student_mass(freedom: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Angles a, and the mass within t = √f tan a. In a, Student's density is cos(a)^(f - 1)."""
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 4001)
    mass = np.r_[0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))]
    return angles, mass / mass[-1]


def _around(value: float, count: int, standard_error: float) -> Estimate:
    if count < 2:
        return Estimate(value, count, None)
    margin = student_quantile(count - 1) * standard_error
    return Estimate(value, count, [value - margin, value + margin])


def _are_binary(values: Sequence[float]) -> bool:
    return all(value in (0, 1) for value in values)
