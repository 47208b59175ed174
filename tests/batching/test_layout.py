import random

import numpy as np
import pytest

from looptrain.batching.collators import batches_for_rank
from looptrain.batching.layout import Layout
from looptrain.batching.plan import ungrouped
from looptrain.data.example import Example


def examples(lengths):
    return ungrouped(Example(np.arange(n, dtype=np.int32), np.arange(n) > 0) for n in lengths)


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_each_pass_goes_to_the_first_of_the_ranks_with_room_that_have_least(world_size):
    draw = random.Random(world_size)
    for count in range(1, 40):
        # No two fit in one pass, and many are equal.
        lengths = [draw.choice([12, 12, 13, 16, 21, 60]) for _ in range(count)]
        expected = [[] for _ in range(world_size)]
        for length in sorted(lengths, reverse=True):
            with_room = [rank for rank in expected if len(rank) * world_size < count]
            min(with_room, key=lambda rank: sum(n - 1 for n in rank)).append(length)
        ranks = Layout("flat", 20, 1, world_size).split(examples(lengths))
        assert [[len(each) for batch in rank for (each,) in batch] for rank in ranks] == expected


@pytest.mark.parametrize("world_size", [1, 64])
def test_the_work_of_planning_grows_as_the_rows_do(world_size):
    def work(rows):
        calls = []

        class Counted(Layout):
            def _sorted(self, examples):
                ordered, cost = super()._sorted(examples)
                return ordered, lambda a, b: calls.append(None) or cost(a, b)

        Counted("flat", 20, 1, world_size).split(examples([15] * rows))
        return len(calls)

    assert work(2048) < 4.1 * work(512)


@pytest.mark.parametrize("packing", ["tree", "flat", "padded"])
@pytest.mark.parametrize("world_size", [1, 3])
def test_groups_stay_together_within_the_limit_and_each_is_trained_once(packing, world_size):
    draw = random.Random(0)

    def group():
        rows = [
            [draw.randrange(2) for _ in range(draw.randrange(2, 12))] for _ in range(draw.randrange(1, 4))
        ]
        return tuple(Example(np.array(row, np.int32), np.arange(len(row)) > 0) for row in rows)

    for count in range(1, 30):
        groups, layout = [group() for _ in range(count)], Layout(packing, 40, 1, world_size)
        ranks = [batches_for_rank(groups, layout, rank) for rank in range(world_size)]
        trained = [batch for rank in ranks for batch in rank if not batch.is_filler]
        assert sorted(id(each) for batch in trained for each in batch.groups) == sorted(map(id, groups))
        assert len(set(map(len, ranks))) == 1 and max(batch.size for batch in trained) <= 40
