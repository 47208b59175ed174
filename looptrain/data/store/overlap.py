"""Duplicates across sources, and eval rows that also appear in training."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from looptrain.data.render.rows import Dropped
from looptrain.data.store.cache import Store
from looptrain.data.store.split import Split

Digests = dict[str, NDArray[np.uint64]]
_MOST_CHATS_OF_A_PROMPT = 20


class Overlap(TypedDict):
    """How many eval rows also appear in training. Each is counted under the first kind that fits."""

    equal: int
    inside: int  # each of its exchanges, or sentences, is in a training row
    same_prompt: int


def trained_digests(train: Split) -> Digests:
    """The hashes of the training rows, with which eval rows are compared."""
    fields = {name: train.row_field(name) for name in ("digest", "prompt", "last_prompt")}
    return {name: np.unique(values) for name, values in (fields | {"parts": train.part_digests()}).items()}


def is_overlapping(trained: Digests, held_out: Split) -> NDArray[np.bool_]:
    """For each held-out row, whether `overlap` counts it."""
    equal, inside, same_prompt = _kinds(trained, held_out)
    return equal | inside | same_prompt


def _kinds(
    trained: Digests, held_out: Split
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.bool_]]:
    equal, same_first, same_last = (
        np.isin(held_out.row_field(name), trained[name]) for name in ("digest", "prompt", "last_prompt")
    )
    counts = held_out.row_field("parts")
    is_new = ~np.isin(held_out.part_digests(), trained["parts"])
    inside = counts > 0
    inside[np.repeat(np.arange(len(counts)), counts)[is_new]] = False
    return equal, inside, same_first | same_last


def overlap(train: Split, held_out: Split) -> Overlap:
    if not len(held_out):
        return Overlap(equal=0, inside=0, same_prompt=0)
    equal, inside, same_prompt = _kinds(trained_digests(train), held_out)
    return Overlap(
        equal=int(equal.sum()),
        inside=int((inside & ~equal).sum()),
        same_prompt=int((same_prompt & ~inside & ~equal).sum()),
    )


def with_greetings_skipped(stores: Sequence[Store]) -> list[Store]:
    """Where many chats open alike, as with "Hello", take all before the last answer as each one's prompt."""
    greetings = []
    for store in stores:
        _, chats = np.unique(store.rows["last_prompt"], return_index=True)
        openings, counts = np.unique(store.rows["prompt"][chats], return_counts=True)
        is_usual = counts > max(min(_MOST_CHATS_OF_A_PROMPT, len(chats) / 2), len(chats) / 20, 1)
        greetings.append(openings[is_usual])
    if not (known := np.concatenate(greetings)).size:
        return list(stores)
    return [
        store.with_field(
            "prompt",
            np.where(np.isin(store.rows["prompt"], known), store.rows["last_prompt"], store.rows["prompt"]),
        )
        for store in stores
    ]


def without_repeats(stores: Sequence[Store], dedupes: Sequence[bool]) -> list[Store]:
    """From each source that has `dedupe`, drop the rows that an earlier source has."""
    kept: list[Store] = []
    for store, dedupe in zip(stores, dedupes, strict=True):
        if dedupe and kept:
            earlier = np.concatenate([each.rows["digest"] for each in kept])
            store = store.without(np.isin(store.rows["digest"], earlier), Dropped.DUPLICATE)
        kept.append(store)
    return kept
