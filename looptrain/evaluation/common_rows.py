"""Pairing the held-out rows of two runs, whose data, splits or tokenizers may differ."""

import os
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from looptrain.data.prepare import PreparedData
from looptrain.errors import InputError
from looptrain.evaluation.measurement import Measurement


def with_rows(data: PreparedData, indices: Any) -> PreparedData:
    """The data with only these held-out rows, in this order."""
    return replace(data, eval=data.eval.only(list(indices)))


def on_common_rows(first: PreparedData, second: PreparedData) -> tuple[PreparedData, PreparedData, list[str]]:
    """Keep the rows that both runs hold out, in one order. Also returns notes on what was left out."""
    ours, theirs = _places(first), _places(second)
    if set(ours).isdisjoint(theirs):  # another file may still have the same rows
        ours, theirs = _contents(first), _contents(second)
    our_indices = {identity: index for index, identity in enumerate(ours)}
    pairs = [
        (our_indices[identity], index) for index, identity in enumerate(theirs) if identity in our_indices
    ]
    if not pairs:
        raise InputError(
            "The two runs hold out no row in common. Name rows that neither was trained on with --data FILE."
        )
    first, second = map(with_rows, (first, second), zip(*pairs, strict=True))
    notes = []
    if len(pairs) < max(len(ours), len(theirs)):
        notes.append(
            f"The runs have {len(ours):,} and {len(theirs):,} rows to measure. Only the {len(pairs):,} "
            "that they have in common count."
        )
    if not np.array_equal(first.eval.row_field("digest"), second.eval.row_field("digest")):
        notes.append(
            "The runs turn these rows into different tokens. The change in loss is for each of the first "
            "run's targets, and is fair only if both train the same text."
        )
    return first, second, notes


def with_row_keys_of(measured: Measurement, own: PreparedData, other: PreparedData) -> Measurement:
    """A measurement on `own`, with each row named as the row at its index in `other` is."""
    keys = dict(zip(own.eval.row_keys(), other.eval.row_keys(), strict=True))
    losses = {new[:2]: measured.losses[old[:2]] for old, new in keys.items()}
    return replace(
        measured, losses=losses, answers={keys[key]: each for key, each in measured.answers.items()}
    )


def _places(data: PreparedData) -> list[Any]:
    configs = {id(each.store): each.config for each in data.loaded}
    sources = {part.source: configs[id(part.store)] for part in data.eval.parts}
    files = {at: (os.path.realpath(each.path), each.subset, each.split) for at, each in sources.items()}
    return [(files[source], *rest) for source, *rest in data.eval.row_keys()]


def _contents(data: PreparedData) -> list[Any]:
    seen, identities = Counter[int](), []
    for digest in data.eval.row_field("digest").tolist():
        identities.append((digest, seen[digest]))
        seen[digest] += 1
    return identities
