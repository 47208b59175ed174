"""Each step's batches for this rank. The next step is collated while this one runs."""

from concurrent.futures import Future, ThreadPoolExecutor

from looptrain.batching.collators import Batch, collate
from looptrain.batching.layout import Layout
from looptrain.batching.plan import Plan
from looptrain.batching.step import Step


class Prefetcher:
    def __init__(self, plan: Plan, rank: int) -> None:
        self._plan, self._rank = plan, rank
        self._worker = ThreadPoolExecutor(1, "looptrain-feed")
        self._ahead: dict[tuple[int, Layout], Future[tuple[Step, list[Batch]]]] = {}

    def get(self, number: int, layout: Layout) -> tuple[Step, list[Batch]]:
        ready = self._ahead.get((number, layout))
        prepared = ready.result() if ready else self._prepare(number, layout)
        self._ahead = {(number + 1, layout): self._worker.submit(self._prepare, number + 1, layout)}
        return prepared

    def _prepare(self, number: int, layout: Layout) -> tuple[Step, list[Batch]]:
        step = self._plan.step(number)
        passes = layout.split(step.examples)[self._rank]
        return step, [collate(micro_batch, layout.packing) for micro_batch in passes]
