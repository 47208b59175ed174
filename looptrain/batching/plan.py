"""Which rows each step trains on: a function of the data, the seed and the step's number."""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from looptrain.batching.step import Step
from looptrain.config.schema import Config
from looptrain.data.prepare import PreparedData
from looptrain.data.store.split import apportion, shuffled


class Plan:
    def __init__(self, data: PreparedData, config: Config) -> None:
        train = config.train
        self._split, self._seed, self._batch = data.train, train.seed, train.global_batch_size
        self.steps_per_epoch = math.ceil(len(data.train) / self._batch)
        self.total_steps = train.max_steps or _share_of(self.steps_per_epoch, train.epochs)
        self.warmup_steps = (
            int(train.warmup) if train.warmup >= 1 else _share_of(self.total_steps, train.warmup)
        )
        weights = [source.weight for source in config.data.all_sources()]
        self._sizes: list[int] = np.diff(data.train.starts).tolist()
        # An epoch always has as many rows as the split. Weights decide whose rows they are.
        self.rows_per_epoch = (
            apportion(len(data.train), [weight or 1 for weight in weights]) if any(weights) else self._sizes
        )
        self._order = lru_cache(maxsize=2)(self._epoch_order)

    def step(self, number: int) -> Step:
        epoch, index = divmod(number - 1, self.steps_per_epoch)
        rows = self._order(epoch)[index * self._batch : (index + 1) * self._batch]
        return Step(
            number=number,
            epoch=number / self.steps_per_epoch,
            ends_epoch=index + 1 == self.steps_per_epoch,
            examples=[example for row in rows.tolist() for example in self._split.examples(row)],
        )

    def _epoch_order(self, epoch: int) -> NDArray[np.int64]:
        """Each source goes on where the last epoch left it, so no row repeats before all have been seen."""
        drawn = []
        for source, (size, count) in enumerate(zip(self._sizes, self.rows_per_epoch, strict=True)):
            first_lap, offset = divmod(epoch * count, size)
            laps = range(first_lap, first_lap + (offset + count) // size + 1)
            stream = np.concatenate([shuffled(np.arange(size), self._seed, source, lap) for lap in laps])
            drawn.append(self._split.starts[source] + stream[offset : offset + count])
        rows = np.concatenate(drawn)
        return rows[shuffled(np.arange(len(rows)), self._seed, epoch)]


def _share_of(count: int, share: float) -> int:
    return math.ceil(count * Fraction(str(share)))  # in floats, 100 * 0.07 rounds up to 8
