"""The columns of a few rows, read again from their sources, since the cache keeps only tokens."""

from collections.abc import Collection
from typing import Any

from looptrain.data.prepare import PreparedData
from looptrain.data.source_records import columns_of_rows


def held_out_columns(
    data: PreparedData, wanted: Collection[tuple[int, int]]
) -> dict[tuple[int, int], dict[str, Any]]:
    """The columns of these eval rows, by source and number, read again since the cache has only tokens."""
    found: dict[tuple[int, int], dict[str, Any]] = {}
    for index, store in {part.source: part.store for part in data.eval.parts}.items():
        config = next(each.config for each in data.loaded if each.store is store)
        numbers = {number for source, number in wanted if source == index}
        rows = columns_of_rows(config, store.summary.commit, data.stored_format, numbers)
        found |= {(index, number): row for number, row in rows.items()}
    return found
