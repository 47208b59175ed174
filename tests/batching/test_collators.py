"""Examples as tensors: each target keeps its own context, in any packing and layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from looptrain.batching.collators import collate
from looptrain.batching.layout import Layout
from looptrain.batching.plan import examples_of, ungrouped
from looptrain.batching.tree import count_nodes, input_tokens
from looptrain.data.example import Example, Image, PlacedImage
from looptrain.data.formats.records import Record
from looptrain.data.render.rows import digests_of
from tests.kernels.test_attention import (
    ROWS,
    seeded,
    with_known_shapes,
)
from tests.reference import example


@seeded(max_examples=150)
@given(rows=ROWS, packing=st.sampled_from(["tree", "flat", "padded"]))
@with_known_shapes(packing="tree")
def test_each_target_is_predicted_from_its_own_context(rows, packing):
    examples = [example(row, first_target=len(row) // 2) for row in rows]
    batch = collate(examples, packing)
    tokens = batch.inputs["input_ids"].flatten()
    assert batch.repeats.sum() == sum(each.targets for each in examples)
    for index, each in enumerate(examples):
        predictions = batch.prediction_of_target[batch.example_of_target == index]
        targets = np.flatnonzero(each.is_target)
        assert batch.target_ids[predictions].tolist() == each.input_ids[targets].tolist()
        assert tokens[batch.predictors[predictions]].tolist() == each.input_ids[targets - 1].tolist()
    if packing == "tree":
        prefixes = {tuple(row[:end]) for row in rows for end in range(1, len(row))}
        assert len(tokens) == len(prefixes) == count_nodes(examples)


@seeded(max_examples=200)
@given(
    ROWS,
    st.sampled_from(["tree", "flat", "padded"]),
    st.integers(1, 60),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_a_layout_holds_each_example_once_within_its_cap(rows, packing, cap, passes, world_size):
    examples = [example(row) for row in rows]
    ranks = Layout(packing, cap, passes, world_size).split(ungrouped(examples))
    micro_batches = [examples_of(micro_batch) for rank in ranks for micro_batch in rank]
    assert len(ranks) == world_size and len({len(rank) for rank in ranks}) == 1
    assert sorted(id(each) for micro_batch in micro_batches for each in micro_batch) == sorted(
        map(id, examples)
    )
    for micro_batch in micro_batches:
        assert len(micro_batch) < 2 or collate(micro_batch, packing).inputs["input_ids"].numel() <= cap


def test_ranks_get_even_work_and_whole_families():
    families = [
        [example([family] * 50 + [member, 9, 9]) for member in range(10, 14)] for family in (3, 4, 5, 6)
    ]
    ranks = Layout("tree", 1000, 2, 2).split(
        ungrouped(each for members in zip(*families, strict=True) for each in members)
    )
    assert [[count_nodes(examples_of(micro_batch)) for micro_batch in rank] for rank in ranks] == [
        [58, 58],
        [58, 58],
    ]


def test_tokens_after_the_last_target_are_not_computed():
    row = example([3, 4, 5, 6, 7])
    row.is_target[3:] = False
    assert input_tokens(row).tolist() == [3, 4]


def with_image(letter):
    image = PlacedImage(Image(32 * letter, "a.png", 8, 8, tokens=2), 1, 3)
    return Example(np.array([0, 9, 9, 2, 3], np.int32), np.arange(5) > 3, images=(image,))


@pytest.mark.parametrize(("packing", "size"), [("tree", 7), ("flat", 12), ("padded", 12)])
def test_equal_tokens_with_other_images_are_not_merged(packing, size):
    assert collate([with_image("a"), with_image("b"), with_image("a")], packing).size == size


def test_keys_and_digests_tell_other_images_apart():
    first, other = with_image("a"), with_image("b")
    blind = Example(first.input_ids, first.is_target)
    assert len({first.key, other.key, blind.key, with_image("a").key}) == 3
    assert len({digests_of(Record(), [each], False).row for each in (first, other, blind)}) == 3
    text = Example(np.arange(4, dtype=np.int32), np.arange(4) > 1)
    assert text.key == -425405611175890374  # as reference.safetensors stores it


def test_a_shared_prediction_has_the_summed_weight_of_its_targets():
    plain = Example(np.arange(4, dtype=np.int32), np.arange(4) > 1)
    weighted = Example(plain.input_ids, plain.is_target, weights=np.array([0.5, 3], np.float32))
    batch = collate([plain, weighted], "tree")
    assert (batch.weights.tolist(), batch.repeats.tolist()) == ([1, 1, 0.5, 3], [1.5, 4])
