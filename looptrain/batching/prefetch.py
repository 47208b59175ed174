"""Reading and collating the next step on a thread, while the current one runs."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from looptrain.batching.collators import Batch, batches_for_rank
from looptrain.batching.layout import Layout
from looptrain.batching.plan import Plan
from looptrain.batching.step import Step


class _Collated(NamedTuple):
    step: Step
    layout: Layout
    batches: list[Batch]


class Prefetcher:
    def __init__(self, plan: Plan, rank: int) -> None:
        self._plan, self._rank = plan, rank
        self._worker = ThreadPoolExecutor(1, "looptrain-prefetch")
        self._upcoming: dict[int, Future[_Collated]] = {}
        self._current: _Collated | None = None

    def step(self, number: int, layout: Layout) -> Step:
        """Return this step, and start on the one after it."""
        ready = self._upcoming.get(number)
        self._current = ready.result() if ready else self._collate(number, layout)
        self._upcoming = {number + 1: self._worker.submit(self._collate, number + 1, layout)}
        return self._current.step

    def batches(self, step: Step, layout: Layout) -> list[Batch]:
        """This rank's micro-batches: the prefetched ones, unless the groups or the layout have changed."""
        current = self._current
        if current and current.step.groups is step.groups and current.layout == layout:
            return current.batches
        return batches_for_rank(step.groups, layout, self._rank)

    def _collate(self, number: int, layout: Layout) -> _Collated:
        step = self._plan.step(number)
        return _Collated(step, layout, batches_for_rank(step.groups, layout, self._rank))
