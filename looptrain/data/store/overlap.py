"""Rows that are alike: duplicates, groups that must not be split, and eval rows that appear in training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from looptrain.data.render.rows import Dropped
from looptrain.data.store.cache import Store
from looptrain.data.store.split import Split, all_rows

Digests = dict[str, NDArray[np.uint64]]
_MOST_CHATS_OF_A_PROMPT = 20
OVERLAPS = {
    "equal": "equal to a training row",
    "inside": "inside training rows",  # each of its exchanges, or sentences, is in a training row
    "same_prompt": "with a training row's prompt",
}


def trained_digests(train: Split) -> Digests:
    """The hashes of the training rows, with which eval rows are compared."""
    fields = {name: train.row_field(name) for name in ("digest", "prompt", "last_prompt")}
    return {
        name: np.unique(values) for name, values in (fields | {"parts": train.row_items("parts")}).items()
    }


def is_overlapping(trained: Digests, held_out: Split) -> NDArray[np.bool_]:
    """For each eval row, whether it also appears in training."""
    return overlap_kinds(trained, held_out) != ""


def overlap_kinds(trained: Digests, held_out: Split) -> NDArray[np.str_]:
    """For each eval row, the first of OVERLAPS that fits it, or "" if none does."""
    equal, same_first, same_last = (
        np.isin(held_out.row_field(name), trained[name]) for name in ("digest", "prompt", "last_prompt")
    )
    counts = held_out.row_field("parts")
    is_new = ~np.isin(held_out.row_items("parts"), trained["parts"])
    inside = counts > 0
    inside[np.repeat(np.arange(len(counts)), counts)[is_new]] = False
    return np.select([equal, inside, same_first | same_last], list(OVERLAPS), "")


def drop_repeats(stores: Sequence[Store], dedupes: Sequence[bool]) -> None:
    """From each source that has `dedupe`, drop the rows that an earlier source has."""
    for at, store in enumerate(stores):
        if at and dedupes[at]:
            earlier = all_rows(stores[:at]).row_field("digest")
            store.drop(np.isin(store.rows["digest"], earlier), Dropped.DUPLICATE)


def skip_greetings(stores: Sequence[Store]) -> None:
    """If many chats start alike, as with "Hello", use everything before the last answer as the prompt."""
    greetings = []
    for store in stores:
        _, chats = np.unique(store.rows["last_prompt"], return_index=True)
        greetings += _usual(store.rows["prompt"][chats]).tolist()
    for store in stores:
        greets = np.isin(store.rows["prompt"], np.array(greetings, np.uint64))
        store.rows["prompt"][greets] = store.rows["last_prompt"][greets]


def tell_tasks_apart(store: Store, salt: int) -> None:
    """For a run with an environment. A prompt that many rows share is no task, since `reset` adds that.

    Those rows are then told apart by their columns. If all of those are equal too, each row is a task.
    """
    rows = store.rows
    has_no_task = np.isin(rows["prompt"], _usual(rows["prompt"]))
    tasks, fields = rows["digest"], ["prompt", "last_prompt"]
    if len(np.unique(tasks)) == 1:
        tasks = tasks + rows["number"].astype(np.uint64) + np.uint64(salt << 32)
        fields += ["digest", "group"]
    for name in fields:
        rows[name][has_no_task] = tasks[has_no_task]
    rows["parts"][has_no_task] = 0


def _usual(prompts: NDArray[np.uint64]) -> NDArray[np.uint64]:
    distinct, counts = np.unique(prompts, return_counts=True)
    return distinct[counts > max(min(_MOST_CHATS_OF_A_PROMPT, len(prompts) / 2), len(prompts) / 20, 1)]


def group_by_prompt(stores: Sequence[Store]) -> None:
    """Join the groups that share a prompt.

    A store with under four prompts keeps its groups, since holding one out would cost much of its rows.
    """
    if joined := [store for store in stores if len(np.unique(store.rows["prompt"])) >= 4]:
        rows = all_rows(joined)
        _join_groups(rows, np.arange(len(rows)), rows.row_field("prompt"))


def group_by_image(stores: Sequence[Store]) -> None:
    """Join the groups that share an image, unless over half of all rows have it, as they may have a logo."""
    rows = all_rows(stores)
    owners, keys = np.repeat(np.arange(len(rows)), rows.row_field("images")), rows.row_items("images")["key"]
    _, places, uses = np.unique(keys, return_inverse=True, return_counts=True)
    is_link = 2 * uses[places] <= len(rows)
    _join_groups(rows, owners[is_link], keys[is_link])


def _join_groups(rows: Split, owners: NDArray[np.int64], keys: NDArray[Any]) -> None:
    """Join the groups of rows that have the same key. `owners` has the row of each key.

    A joined group takes the least hash of its rows, so that data without shared keys splits as by rows.
    """
    groups = own = rows.row_field("group")
    while True:
        wider = groups.copy()
        np.minimum.at(wider, owners, _least_among(groups[owners], keys))
        if np.array_equal(groups, wider := _least_among(wider, own)):
            break
        groups = wider
    for part, values in zip(rows.parts, np.split(groups, rows.starts[1:-1]), strict=True):
        part.store.rows["group"] = values


def _least_among(values: NDArray[np.uint64], keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """For each item, the smallest value among all items with the same key."""
    distinct, places = np.unique(keys, return_inverse=True)
    least = np.full(len(distinct), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, places, values)
    return least[places]
