"""Steps, and which rows each one trains on: a function of the data, the seed and the step's number."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from looptrain.config.schema import TrainConfig
from looptrain.data.example import Example
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import apportion, shuffled

Group = Sequence[Example]  # examples that must share a micro-batch, such as a chosen and a rejected answer
MicroBatch = list[Group]  # what one rank puts through the model at once


@dataclass(frozen=True)
class Step:
    """One update's examples. They depend on the data, the seed and its number, and never on the hardware."""

    groups: Sequence[Group]
    denominator: float  # the summed loss is divided by this
    number: int = 0  # from 1; held-out rows are evaluated as step 0
    epoch: float = 0  # the epochs done once this step is taken
    ends_epoch: bool = False
    metrics: Mapping[str, float | None] = field(default_factory=dict)  # from the method's preparation of it
    idle: str | None = None  # why it has nothing to learn from, with the remedy

    @property
    def examples(self) -> list[Example]:
        return examples_of(self.groups)

    @property
    def targets(self) -> int:
        return sum(example.targets for example in self.examples)

    @property
    def total_weight(self) -> float:
        return sum(example.total_weight for example in self.examples)

    @property
    def tokens(self) -> int:
        return sum(len(example) for example in self.examples)


def ungrouped(examples: Iterable[Example]) -> list[Group]:
    """Each example as a group of its own."""
    return [(example,) for example in examples]


def by_rows(examples: Iterable[Example]) -> list[Group]:
    """The examples of each row as one group."""
    rows: list[list[Example]] = []
    for example in examples:
        if not example.continues:
            rows.append([])
        rows[-1].append(example)
    return list(rows)


def examples_of(groups: Iterable[Group]) -> list[Example]:
    return [example for group in groups for example in group]


class Plan:
    """A run's steps: how many there are, and the rows of each."""

    def __init__(self, data: PreparedData, settings: TrainConfig) -> None:
        self._split, self._seed, self._batch_size = data.train, settings.seed, settings.global_batch_size
        self.steps_per_epoch = math.ceil(len(data.train) / self._batch_size)
        self.total_steps = settings.max_steps or _share_of(self.steps_per_epoch, settings.epochs)
        warmup = settings.warmup
        self.warmup_steps = int(warmup) if warmup >= 1 else _share_of(self.total_steps, warmup)
        self._source_sizes: list[int] = np.diff(data.train.starts).tolist()
        # An epoch always has as many rows as the training split. Weights decide each source's share of them.
        self.rows_per_epoch = self._source_sizes
        if any(data.source_weights):
            sources = zip(data.source_weights, self._source_sizes, strict=True)
            weights = [(weight or 1) if size else 0 for weight, size in sources]  # dedupe can empty a source
            self.rows_per_epoch = apportion(len(data.train), weights)
        self._rows_together = data.rows_together
        self._order = lru_cache(maxsize=2)(self._epoch_order)

    def step(self, number: int) -> Step:
        """The step before its method has prepared it: each example is a group, and counts once."""
        groups = ungrouped(example for row in self.rows(number) for example in self._split.examples(row))
        return Step(
            groups,
            denominator=len(groups),
            number=number,
            epoch=number / self.steps_per_epoch,
            ends_epoch=number % self.steps_per_epoch == 0,
        )

    def rows(self, number: int) -> list[int]:
        """A step's rows, by their indices in the training split."""
        epoch, index = divmod(number - 1, self.steps_per_epoch)
        return list(self._order(epoch)[index * self._batch_size : (index + 1) * self._batch_size].tolist())

    def _epoch_order(self, epoch: int) -> NDArray[np.int64]:
        """An epoch's shuffled rows. A source repeats no row until all of its rows have been used."""
        drawn = []
        for source, (size, count) in enumerate(zip(self._source_sizes, self.rows_per_epoch, strict=True)):
            if not size:
                continue
            first_lap, offset = divmod(epoch * count, size)  # a lap goes once through the source's rows
            laps = range(first_lap, first_lap + (offset + count) // size + 1)
            stream = np.concatenate([shuffled(np.arange(size), self._seed, source, lap) for lap in laps])
            drawn.append(self._split.starts[source] + stream[offset : offset + count])
        rows = np.concatenate(drawn)
        rows = rows[shuffled(np.arange(len(rows)), self._seed, epoch)]
        images = self._split.row_field("image_set")[rows]
        return rows[self._in_bundles(images, epoch)] if images.any() and self._rows_together > 1 else rows

    def _in_bundles(self, images: NDArray[np.uint64], epoch: int) -> NDArray[np.int64]:
        """An order that keeps a few rows of the same images side by side, and shuffles those bundles."""
        by_image = np.argsort(images, kind="stable")
        ordered = images[by_image]
        place = np.arange(len(ordered)) - ordered.searchsorted(ordered)  # among the rows of its images
        bundles = np.cumsum((place % self._rows_together == 0) | (ordered == 0))
        return by_image[shuffled(bundles, self._seed, epoch, 0)]


def _share_of(count: int, share: float) -> int:
    return math.ceil(count * Fraction(str(share)))  # in floats, 100 * 0.07 would round up to 8
