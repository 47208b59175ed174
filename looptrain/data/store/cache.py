"""The cache of one source's tokenized rows: flat arrays that are written once, then memory-mapped."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from looptrain.data.example import Example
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
        ("digest", "<u8"),  # a hash of the row's tokens and targets
        ("group", "<u8"),  # rows of one group are all trained on, or all held out
        ("held_out", "?"),  # marked as `eval` in a file from `inspect --dump`
    ]
)
_EXAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("targets", "<i4")])
# Each array is a file of this name. `uncut` holds the rows' lengths before truncation.
_ARRAYS: dict[str, Any] = {
    "tokens": "<i4",
    "targets": "?",
    "examples": _EXAMPLE,
    "rows": _ROW,
    "uncut": "<i4",
}


class Store:
    """One source's rows, read from its cache folder. Raises an error if the folder is incomplete."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        if any((folder / name).stat().st_size != size for name, size in index["bytes"].items()):
            raise ValueError(f"{folder} is cut short")
        summary = index["summary"]
        self.summary = SourceSummary(**summary | {"counts": RowCounts(**summary["counts"])})
        self.tokens, self.targets, self.examples, self.rows, self.uncut_lengths = (
            _mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()
        )

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, position: int, source: int) -> list[Example]:
        """Copy out the examples of the row at `position`, labelled with the index of their source."""
        number, first, count = self.rows[position].item()[:3]
        return [
            Example(self.tokens[at : at + n].copy(), self.targets[at : at + n].copy(), source, number)
            for at, n, _ in self.examples[first : first + count].tolist()
        ]


def open_store(key: str, build: Callable[[Path], SourceSummary]) -> Store:
    """Open the store for this key, first calling `build` on an empty folder if it is missing.

    When several ranks ask at once, one builds it and the others wait.
    """
    folder = cache_folder() / "data" / key
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(folder.with_suffix(".lock")):
            try:
                return Store(folder)
            except (OSError, ValueError, KeyError, TypeError):
                pass  # missing or damaged, so build it
            with atomic_folder(folder) as draft:
                summary = build(draft)
                sizes = {name: (draft / name).stat().st_size for name in _ARRAYS}
                write_json(draft / "index.json", {"summary": asdict(summary), "bytes": sizes})
            return Store(folder)
    except OSError as error:
        raise InputError(
            f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
            "Set LOOPTRAIN_CACHE to a folder that can be written and has room."
        ) from None


def write_rows(folder: Path, rows: Iterable[RenderedRow], stop_ids: list[int], dedupe: bool) -> RowCounts:
    """Write the arrays of a store, and return the counts of what was kept, changed and dropped."""
    counts, stops = RowCounts(), set(stop_ids)
    seen: set[int] = set()
    token_count = example_count = 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}

        def append(name: str, value: Any) -> None:
            files[name].write(np.asarray(value, _ARRAYS[name]).tobytes())

        for row in rows:
            digest = _digest(part.tobytes() for e in row.examples for part in (e.input_ids, e.is_target))
            if dedupe and not row.dropped:
                if digest in seen:
                    row = row._replace(dropped="duplicate")
                seen.add(digest)
            counts.add(row, stops)
            if row.uncut_length:
                append("uncut", row.uncut_length)
            if row.dropped:
                continue
            group = digest if row.split_group is None else _digest([row.split_group.encode(errors="replace")])
            append("rows", (row.number, example_count, len(row.examples), digest, group, row.held_out))
            for example in row.examples:
                append("examples", (token_count, len(example), np.count_nonzero(example.is_target)))
                append("tokens", example.input_ids)
                append("targets", example.is_target)
                token_count, example_count = token_count + len(example), example_count + 1
    return counts


def _digest(parts: Iterable[bytes]) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], "little")


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
