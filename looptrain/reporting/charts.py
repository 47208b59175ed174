"""The geometry of the report's line charts. The template draws them as SVG, so the page needs no script."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

Points = list[tuple[float, float]]

LEFT, RIGHT, TOP, BOTTOM = 66, 468, 10, 216  # the plot area within a 490 by 244 drawing
_MAX_POINTS = 240


@dataclass(frozen=True)
class Series:
    run: int  # the run's index on the page, which picks the colour
    points: Points
    has_dots: bool = False  # for evaluations, which are few
    faint: bool = False


@dataclass(frozen=True)
class Chart:
    """One chart's lines and axes. `x` and `y` turn a step and a value into SVG coordinates."""

    title: str
    series: list[Series]
    is_percentage: bool
    from_zero: bool

    @cached_property
    def x_ticks(self) -> list[float]:
        return [tick for tick in _ticks(0, self._last_step, min_gap=1) if tick <= self._last_step]

    @cached_property
    def y_ticks(self) -> list[float]:
        values = [y for each in self.series for _, y in each.points]
        ticks = _ticks(0 if self.from_zero else min(values), max(values))
        return _ticks(0, 1) if self.is_percentage and ticks[-1] > 1 else ticks

    @cached_property
    def _last_step(self) -> float:
        return max(1, *(each.points[-1][0] for each in self.series))

    def x(self, step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / self._last_step, 1)

    def y(self, value: float) -> float:
        return _height(value, self.y_ticks)


@dataclass(frozen=True)
class RateChart:
    """The trials of `learning_rate = "auto"`, with the rate on a logarithmic axis."""

    search: dict[str, Any]

    @cached_property
    def y_ticks(self) -> list[float]:
        losses = [trial["loss"] for trial in self.search["trials"] if trial["loss"] is not None] or [1.0]
        return _ticks(min(losses), max(losses))

    def x(self, rate: float) -> float:
        rates = [self.search["value"], *(trial["rate"] for trial in self.search["trials"])]
        low, high = min(rates) / 1.5, max(rates) * 1.5
        return round(LEFT + (RIGHT - LEFT) * math.log(rate / low) / math.log(high / low), 1)

    def y(self, loss: float | None) -> float:
        """A trial that was ended early stands at the top."""
        return TOP if loss is None else _height(loss, self.y_ticks)


def _height(value: float, ticks: list[float]) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def downsample(points: Points) -> Points:
    """Average neighbouring steps, so that a long run's page stays small and readable."""
    size = max(1, math.ceil(len(points) / _MAX_POINTS))
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(y for _, y in group)) for group in groups]


def _ticks(low: float, high: float, min_gap: float = 0) -> list[float]:
    """Round values that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-3):
        low, high = min(0, low * 1.25), max(0, high * 1.25) if high else 1
    rough = max((high - low) / 5, min_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
