"""Which rows are trained on, and which are held out."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from looptrain.config.schema import DataConfig
from looptrain.data.example import Example
from looptrain.data.prompting import SHORT_SHARE
from looptrain.data.store.cache import SIDES, Store
from looptrain.errors import InputError

# A row's source, its number there, and its index among the rows that a transform made from that one.
RowKey = tuple[int, int, int]
Indices = NDArray[np.int64]
Marks = NDArray[np.bool_]
_DEFAULT_SHARE = DataConfig.model_fields["eval_size"].default


class SourceRows(NamedTuple):
    """The rows of one source that belong to a split."""

    source: int
    store: Store
    positions: NDArray[np.int64]


class Split:
    """The training rows or the held-out rows, indexed one source after another.

    A row usually has one example. A chat whose turns are rendered separately has one for each turn.
    """

    def __init__(self, parts: Sequence[SourceRows]) -> None:
        self.parts = list(parts)
        self.starts = np.cumsum([0, *(len(part.positions) for part in parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def examples(self, index: int) -> list[Example]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        which = int(np.searchsorted(self.starts, index, side="right")) - 1
        source, store, positions = self.parts[which]
        return store.read(positions[index - self.starts[which]], source)

    def spread(self, count: int) -> NDArray[np.int64]:
        """The indices of up to `count` rows, evenly spaced so that every source has its share."""
        return np.linspace(0, len(self), min(count, len(self)), endpoint=False).astype(np.int64)

    def only(self, indices: Sequence[int]) -> "Split":
        """These rows, in this order."""
        which = (np.searchsorted(self.starts, indices, side="right") - 1).tolist()
        parts = []
        for part, pairs in groupby(zip(which, indices, strict=True), key=lambda pair: pair[0]):
            own = np.array([index for _, index in pairs]) - self.starts[part]
            parts.append(self.parts[part]._replace(positions=self.parts[part].positions[own]))
        return Split(parts)

    def row_keys(self) -> list[RowKey]:
        keys, seen = [], Counter[tuple[int, int]]()
        for source, store, positions in self.parts:
            for number in store.rows["number"][positions].tolist():
                keys.append((source, number, seen[source, number]))
                seen[source, number] += 1
        return keys

    def by_side(self, name: str) -> NDArray[np.int64]:
        """For each row, a field such as `length` summed over its chosen and over its rejected examples."""
        rows = np.repeat(np.arange(len(self)), self.row_field("examples"))
        sums = np.zeros((len(self), len(SIDES)), np.int64)
        np.add.at(sums, (rows, self.example_field("side")), self.example_field(name))
        return sums[:, 1:]

    def longest_row(self) -> int:
        return int(self.row_field("examples").cumsum().searchsorted(self.example_lengths.argmax(), "right"))

    def longest(self) -> Example:
        """The longest example, to try a model on. A prompt gets a one-token answer, so that it has a loss."""
        example = max(self.examples(self.longest_row()), key=len)
        return example if example.targets else example.with_answer(example.input_ids[-1:])

    @cached_property
    def example_lengths(self) -> NDArray[np.int64]:
        return self.example_field("length")

    def row_field(self, name: str) -> NDArray[Any]:
        """One stored field, such as `digest`, for every row of the split."""
        return np.concatenate([store.rows[name][positions] for _, store, positions in self.parts])

    def row_items(self, name: Literal["examples", "parts", "images"]) -> NDArray[Any]:
        """The items that the rows have in one of the stored arrays, one row after another."""
        found = []
        for _, store, positions in self.parts:
            firsts, counts = store.rows[f"first_{name[:-1]}"][positions], store.rows[name][positions]
            indices = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
            found.append(store.arrays[name][indices])
        return np.concatenate(found)

    def example_field(self, name: str) -> NDArray[np.int64]:
        """One stored field, such as `length`, for every example of the split."""
        return self.row_items("examples")[name].astype(np.int64)

    def images(self) -> NDArray[Any]:
        """The `key` and the `tokens` of each distinct image."""
        return np.unique(self.row_items("images"))


def all_rows(stores: Sequence[Store], first_source: int = 0) -> Split:
    numbered = enumerate(stores, first_source)
    return Split([SourceRows(source, store, np.arange(len(store))) for source, store in numbered])


def shuffled(keys: NDArray[Any], *salts: int) -> NDArray[np.int64]:
    """Return indices that shuffle `keys`, by a hash of each key and the salts.

    NumPy's generators are not used, since their output may change between versions.
    """
    mixed = keys.astype(np.uint64)
    for salt in salts:  # a round of SplitMix64 for each
        mixed = mixed + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(31)
    return np.argsort(mixed, kind="stable")


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Divide `total` into whole numbers in proportion to the weights, with no 0 if that is possible."""
    exact = total * np.array(weights, float) / sum(weights)
    counts = exact.astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    for index in np.flatnonzero((counts == 0) & (exact > 0)):
        if counts.max() > 1:
            counts[counts.argmax()] -= 1
            counts[index] = 1
    return counts.tolist()


def hold_out(
    stores: Sequence[Store], eval_size: float, seed: int, keeps_groups: Sequence[bool], by_class: bool
) -> tuple[Split, Split]:
    """Return the training and the held-out split. Each source with enough rows contributes to both.

    The sources that `keeps_groups` marks put a group that they share on one side. With `by_class`, a source
    whose answers are classes has each class on both sides.
    """
    sizes = [len(store) for store in stores]
    spare = [max(size - 1, 0) for size in sizes]  # each source keeps at least one row to train on
    if eval_size > max(sum(spare), 0.999):
        raise InputError(
            f"data.eval_size is {eval_size:,}, but the data has only {sum(sizes):,} usable rows. "
            "Lower it, so that some are left to train on."
        )
    if eval_size >= 1:
        quotas = apportion(int(eval_size), spare)
    else:
        quotas = [
            min(max(round(eval_size * size), eval_size > 0), most)
            for size, most in zip(sizes, spare, strict=True)
        ]
    own_groups = [np.unique(store.rows["group"]) for store in stores]
    groups, source_counts = np.unique(np.concatenate(own_groups), return_counts=True)
    train: list[SourceRows] = []
    held: list[SourceRows] = []
    for source, (store, quota) in enumerate(zip(stores, quotas, strict=True)):
        chosen = store.rows["held_out"] & (eval_size > 0)
        if not chosen.any() or chosen.all():
            earlier = np.flatnonzero(keeps_groups[:source]) if keeps_groups[source] else ()
            chosen = _in_groups_of([held[at] for at in earlier], store)
            rest = np.flatnonzero(~chosen & ~_in_groups_of([train[at] for at in earlier], store))
            wanted = max(quota - int(chosen.sum()), 0)
            found, group_of_row = np.unique(store.rows["group"][rest], return_inverse=True)
            order, is_shared = shuffled(found, seed), np.isin(found, groups[source_counts > 1])
            taken = np.zeros(len(found), bool)
            if by_class and wanted and _has_classes(store):
                # The default is known by its value, since a run's stored config has it written out.
                most = max(wanted, len(rest) // 5) if eval_size == _DEFAULT_SHARE else wanted
                answers = store.rows["answer"][rest]
                taken = _choose_by_class(group_of_row, answers, order, is_shared, wanted, most)
            if not taken.any():
                taken = _choose_groups(np.bincount(group_of_row), order, is_shared, wanted)
            chosen[rest] = taken[group_of_row]
            chosen &= not chosen.all()
        if eval_size >= 1 and not chosen.any():
            # All rows are in one group, but the user asked for a count. The report warns of the overlap.
            chosen[:quota] = True
        train.append(SourceRows(source, store, np.flatnonzero(~chosen)))
        held.append(SourceRows(source, store, np.flatnonzero(chosen)))
    return Split(train), Split(held)


def _in_groups_of(parts: list[SourceRows], store: Store) -> Marks:
    """Mark the store's rows whose group is in these parts of earlier sources."""
    return np.isin(store.rows["group"], Split(parts).row_field("group") if parts else [])


def _choose_groups(sizes: Indices, order: Indices, is_shared: Marks, quota: int) -> Marks:
    """Mark whole groups to hold out, as close to `quota` rows as possible and never all groups."""
    # Groups that another source has too come last, since that source might train on them.
    order = order[np.argsort(is_shared[order], kind="stable")]
    taken = np.zeros(len(sizes), bool)
    for index in order:
        if quota == 0:
            break
        if sizes[index] <= quota:
            taken[index], quota = True, quota - sizes[index]
    if quota and (left := order[~taken[order]]).size > 1:
        smallest = left[sizes[left].argmin()]
        taken[smallest] = sizes[smallest] < 2 * quota or not taken.any()
    return taken


def _has_classes(store: Store) -> bool:
    answers, prompts = (len(np.unique(store.rows[name])) for name in ("answer", "prompt"))
    return 2 <= answers <= prompts / 2 and bool(store.rows["may_be_class"].mean() >= SHORT_SHARE)


def _choose_by_class(
    group_of_row: Indices,
    answers: NDArray[np.uint64],
    order: Indices,
    is_shared: Marks,
    quota: int,
    most: int,
) -> Marks:
    """Mark a group of each class, within `most` rows, and then more in proportion, up to `quota` rows.

    Every class keeps a group to train on. Nothing is marked if many answers are in only one group.
    """
    sizes, taken = np.bincount(group_of_row), np.zeros(len(order), bool)
    # A group may have rows of several classes, so these two list each group with each of its classes.
    distinct, class_of_row = np.unique(answers, return_inverse=True)
    groups, classes = np.divmod(np.unique(group_of_row * len(distinct) + class_of_row), len(distinct))
    starts, place = groups.searchsorted(np.arange(len(sizes) + 1)), np.argsort(order)
    in_all, in_training = np.bincount(classes), np.bincount(classes)  # the groups of each class
    if np.count_nonzero(in_all == 1) > len(classes) / 5:  # as with free text beside a common "I don't know"
        return taken
    held = 0

    def take(group: int, limit: int) -> None:
        nonlocal held
        own = classes[starts[group] : starts[group + 1]]
        if held + sizes[group] <= limit and not taken[group] and in_training[own].min() > 1:
            taken[group], held = True, held + sizes[group]
            in_training[own] -= 1

    # The common classes choose first. Each takes its smallest group, to leave room for the others.
    for at in np.lexsort((place[groups], sizes[groups], is_shared[groups], -in_all[classes])):
        if held < most and in_training[classes[at]] == in_all[classes[at]]:
            take(groups[at], most)
    # Each class's groups are spaced evenly from 0 to 1, so that any start of that order is in proportion.
    main = classes[starts[:-1]]
    ranked = np.lexsort((place, ~taken, main))
    rank_in_class = np.arange(len(main)) - main[ranked].searchsorted(main[ranked])
    spaced = (rank_in_class + 0.5) / np.bincount(main)[main[ranked]]
    for group in ranked[np.lexsort((place[ranked], spaced, is_shared[ranked]))]:
        if held < quota:
            take(group, quota)
    if held < quota:  # one more group, if that comes closer or nothing is held out yet
        for group in order[np.argsort(sizes[order], kind="stable")]:
            take(group, 2 * quota - held - 1 if held else len(answers))
    return taken
