"""The cache of one source's tokenized rows: flat arrays that are written once, then memory-mapped."""

import errno
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from copy import copy, deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from looptrain.data.example import Example, Side
from looptrain.data.render.renderer import RenderedRow
from looptrain.data.store.counts import RowCounts, SourceSummary
from looptrain.errors import InputError
from looptrain.storage.files import atomic_folder, cache_folder, read_json, write_json
from looptrain.storage.locks import file_lock

_ROW = np.dtype(
    [
        ("number", "<i8"),
        ("first_example", "<i8"),
        ("examples", "<i4"),
        ("first_part", "<i8"),
        ("parts", "<i4"),
        ("digest", "<u8"),  # these four are explained in render/digests.py
        ("group", "<u8"),
        ("prompt", "<u8"),
        ("last_prompt", "<u8"),
        ("held_out", "?"),  # marked as `eval` in a file from `inspect --dump`
        ("trains_stop", "?"),
        ("json_start", "<i8"),
        ("json_length", "<i4"),
    ]
)
_EXAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("targets", "<i4"), ("side", "i1")])
SIDES: tuple[Side | None, ...] = None, "chosen", "rejected"  # as they are numbered in the store
# Each array is a file of this name. `uncut` holds the rows' lengths before truncation.
_ARRAYS: dict[str, Any] = {
    "tokens": "<i4",
    "targets": "?",
    "examples": _EXAMPLE,
    "parts": "<u8",
    "rows": _ROW,
    "uncut": "<i4",
    "json": "u1",
}
_SMALLEST_MAPPED = 4 << 20  # bytes. A mapping keeps its file open, and a process may have only so many.
_ROWS_WRITTEN_AT_ONCE = 256


class Store:
    """One source's rows, read from its cache folder. Raises an error if the folder is damaged."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        if index["checksums"] != _checksums(folder):
            raise ValueError(f"{folder} was altered or cut short")
        summary = index["summary"]
        self.summary = SourceSummary(**summary | {"counts": RowCounts(**summary["counts"])})
        self.tokens, self.targets, self.examples, self.parts, self.rows, self.uncut_lengths, self.json = (
            _loaded(folder / name, dtype) for name, dtype in _ARRAYS.items()
        )

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, position: int, source: int) -> list[Example]:
        """Copy out the examples of the row at `position`, labelled with the index of their source."""
        number, first, count, *_, start, length = self.rows[position].item()
        row_json = self.json[start : start + length].tobytes().decode()
        return [
            Example(
                self.tokens[at : at + n].copy(),
                self.targets[at : at + n].copy(),
                source,
                number,
                side=SIDES[side],
                continues=index > 0,
                row_json=row_json,
            )
            for index, (at, n, _, side) in enumerate(self.examples[first : first + count].tolist())
        ]

    def without(self, unwanted: NDArray[np.bool_], reason: str) -> "Store":
        """The store with these rows dropped, and counted. The cache is not changed."""
        rest = copy(self)
        rest.rows, rest.summary = self.rows[~unwanted], deepcopy(self.summary)
        for number in self.rows["number"][unwanted].tolist():
            rest.summary.counts.drop(number, reason)
        return rest

    def with_field(self, name: str, values: NDArray[Any]) -> "Store":
        """The store with other values in one field of its rows. The cache is not changed."""
        changed = copy(self)
        changed.rows = self.rows.copy()
        changed.rows[name] = values
        return changed

    def first_row_beyond(self, vocabulary_size: int) -> tuple[int, int] | None:
        """The number of the first row that has a token id of this size or more, and that id."""
        for position in range(len(self) if self.summary.counts.max_token_id >= vocabulary_size else 0):
            for example in self.read(position, 0):
                if (largest := int(example.input_ids.max())) >= vocabulary_size:
                    return example.row, largest
        return None


def open_store(key: str, build: Callable[[Path], SourceSummary]) -> Store:
    """Open the store for this key, first calling `build` on an empty folder if it is missing.

    When several ranks ask at once, one builds it and the others wait.
    """
    folder = cache_folder() / "data" / key
    try:
        if (store := _if_intact(folder)) is not None:  # before the lock, which a read-only cache cannot have
            return store
        folder.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(folder.with_suffix(".lock")):
            if (store := _if_intact(folder)) is not None:
                return store
            with atomic_folder(folder) as draft:
                summary = build(draft)
                write_json(draft / "index.json", {"summary": asdict(summary), "checksums": _checksums(draft)})
            return Store(folder)
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise InputError("The data needs more open files than are allowed. Raise `ulimit -n`.") from None
        raise InputError(
            f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
            "Set LOOPTRAIN_CACHE to a folder that can be written and has room."
        ) from None


def _if_intact(folder: Path) -> Store | None:
    try:
        return Store(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_rows(folder: Path, rows: Iterable[RenderedRow], stop_ids: list[int], dedupe: bool) -> RowCounts:
    """Write the arrays of a store, and return the counts of what was kept, changed and dropped."""
    counts, stops = RowCounts(), set(stop_ids)
    seen: set[int] = set()
    waiting: dict[str, list[Any]] = {name: [] for name in ("examples", "parts", "rows", "uncut")}
    token_count = example_count = part_count = json_bytes = 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}

        def write_waiting() -> None:
            for name, values in waiting.items():
                files[name].write(np.array(values, _ARRAYS[name]).tobytes())
                values.clear()

        for row in rows:
            digest, *keys, parts = row.digests
            if dedupe and not row.dropped:
                row = row._replace(dropped="duplicate") if digest in seen else row
                seen.add(digest)
            counts.add(row)
            if row.uncut_length:
                waiting["uncut"].append(row.uncut_length)
            if not row.dropped:
                places = example_count, len(row.examples), part_count, len(parts)
                flags = row.held_out, _trains_stop(row.examples[-1], stops)
                written = files["json"].write(row.row_json.encode(errors="backslashreplace"))
                waiting["rows"].append((row.number, *places, digest, *keys, *flags, json_bytes, written))
                json_bytes += written
                waiting["parts"] += parts
                part_count += len(parts)
                for example in row.examples:
                    waiting["examples"].append(
                        (
                            token_count,
                            len(example),
                            np.count_nonzero(example.is_target),
                            SIDES.index(example.side),
                        )
                    )
                    files["tokens"].write(example.input_ids.astype("<i4", copy=False).tobytes())
                    files["targets"].write(example.is_target.tobytes())
                    token_count, example_count = token_count + len(example), example_count + 1
            if counts.rows % _ROWS_WRITTEN_AT_ONCE == 0:
                write_waiting()
        write_waiting()
    return counts


def _trains_stop(example: Example, stop_ids: set[int]) -> bool:
    targets = example.input_ids[example.is_target]
    # The stop token is nearly always the last target, which saves building the list.
    return int(targets[-1]) in stop_ids or not stop_ids.isdisjoint(targets.tolist())


def _checksums(folder: Path) -> dict[str, int]:
    checksums = dict.fromkeys(_ARRAYS, 0)
    for name in _ARRAYS:
        with (folder / name).open("rb") as file:
            while chunk := file.read(1 << 20):
                checksums[name] = zlib.crc32(chunk, checksums[name])
    return checksums


def _loaded(path: Path, dtype: Any) -> NDArray[Any]:
    is_large = path.stat().st_size >= _SMALLEST_MAPPED
    return np.asarray(np.memmap(path, dtype, "r")) if is_large else np.fromfile(path, dtype)
