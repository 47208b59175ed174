"""The columns of a few rows, read again from their sources, since the cache keeps only tokens."""

from collections.abc import Collection
from typing import Any

from looptrain.data.formats.columns.mappings import known_columns
from looptrain.data.prepare import PreparedData
from looptrain.data.read.sources import Source, find_source
from looptrain.data.source_list import PLACE_KEYS
from looptrain.data.source_records import SourceRecords
from looptrain.user_code import load_function


def held_out_columns(
    data: PreparedData, wanted: Collection[tuple[int, int]]
) -> dict[tuple[int, int], dict[str, Any]]:
    """The columns of these held-out rows, by source and number, after any transform.

    Where a transform made several rows of one, they get the columns that all of them agree on.
    """
    found: dict[tuple[int, int], dict[str, Any]] = {}
    for index, store in {part.source: part.store for part in data.eval.parts}.items():
        last = max((number for source, number in wanted if source == index), default=0)
        config = next(each.config for each in data.loaded if each.store is store)
        source = Source(config, set(PLACE_KEYS), store.summary.commit, stored_format=data.stored_format)
        transform = load_function(config.transform, "data.transform") if config.transform else None
        records = SourceRecords(source, find_source(source, known_columns(config)), transform, False)
        for number, row in records.rows():
            if number > last:
                break
            if (index, number) in wanted and isinstance(row.value, dict):
                earlier = found.get((index, number), row.value)
                found[index, number] = {
                    name: value
                    for name, value in row.value.items()
                    if earlier is row.value or earlier.get(name) == value
                }
    return found
