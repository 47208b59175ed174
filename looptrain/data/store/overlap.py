"""Duplicates across sources, and eval rows that also appear in training."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from looptrain.data.render.rows import Dropped
from looptrain.data.store.cache import Store
from looptrain.data.store.split import Split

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
    return {name: np.unique(values) for name, values in (fields | {"parts": train.part_digests()}).items()}


def is_overlapping(trained: Digests, held_out: Split) -> NDArray[np.bool_]:
    """For each eval row, whether it also appears in training."""
    return overlap_kinds(trained, held_out) != ""


def overlap_kinds(trained: Digests, held_out: Split) -> NDArray[np.str_]:
    """For each eval row, the first of OVERLAPS that fits it, or "" if none does."""
    equal, same_first, same_last = (
        np.isin(held_out.row_field(name), trained[name]) for name in ("digest", "prompt", "last_prompt")
    )
    counts = held_out.row_field("parts")
    is_new = ~np.isin(held_out.part_digests(), trained["parts"])
    inside = counts > 0
    inside[np.repeat(np.arange(len(counts)), counts)[is_new]] = False
    return np.select([equal, inside, same_first | same_last], list(OVERLAPS), "")


def with_greetings_skipped(stores: Sequence[Store]) -> list[Store]:
    """If many chats start alike, as with "Hello", use everything before the last answer as the prompt."""
    greetings = []
    for store in stores:
        _, chats = np.unique(store.rows["last_prompt"], return_index=True)
        greetings.append(_usual(store.rows["prompt"][chats]))
    if not (known := np.concatenate(greetings)).size:
        return list(stores)
    return [
        store.with_field(
            "prompt",
            np.where(np.isin(store.rows["prompt"], known), store.rows["last_prompt"], store.rows["prompt"]),
        )
        for store in stores
    ]


def with_tasks_apart(store: Store, salt: int) -> Store:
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
        store = store.with_field(name, np.where(has_no_task, tasks, rows[name]))
    return store.with_field("parts", np.where(has_no_task, 0, rows["parts"]))


def _usual(prompts: NDArray[np.uint64]) -> NDArray[np.uint64]:
    distinct, counts = np.unique(prompts, return_counts=True)
    return distinct[counts > max(min(_MOST_CHATS_OF_A_PROMPT, len(prompts) / 2), len(prompts) / 20, 1)]


def without_repeats(stores: Sequence[Store], dedupes: Sequence[bool]) -> list[Store]:
    """From each source that has `dedupe`, drop the rows that an earlier source has."""
    kept: list[Store] = []
    for store, dedupe in zip(stores, dedupes, strict=True):
        if dedupe and kept:
            earlier = np.concatenate([each.rows["digest"] for each in kept])
            store = store.without(np.isin(store.rows["digest"], earlier), Dropped.DUPLICATE)
        kept.append(store)
    return kept
