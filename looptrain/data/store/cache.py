"""One source's tokenized rows on disk: flat arrays that are appended to once, then memory-mapped."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from looptrain.data.example import Example
from looptrain.errors import InputError
from looptrain.storage.files import atomic_folder, cache_folder, read_json, write_json
from looptrain.storage.locks import file_lock

ROWS_LISTED = 10
_ROW = np.dtype(
    [
        ("number", "<i8"),
        ("first_example", "<i8"),
        ("examples", "<i4"),
        ("digest", "<u8"),  # of the row's tokens and targets
        ("group", "<u8"),  # rows of one group stay on one side of the split
        ("held_out", "?"),  # as a dump says
    ]
)
_EXAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("targets", "<i4")])
_ARRAYS: dict[str, Any] = {
    "tokens": "<i4",
    "targets": "?",
    "examples": _EXAMPLE,
    "rows": _ROW,
    "uncut": "<i4",
}


@dataclass
class Tokenized:
    """A row that is ready to store. One with no examples is only counted."""

    number: int
    examples: list[Example] = field(default_factory=list)
    uncut_length: int = 0
    dropped: str | None = None  # the reason
    changes: Iterable[str] = ()
    group: str | None = None
    held_out: bool = False


@dataclass
class Facts:
    """What was learnt while a source was read."""

    format: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    styles: list[str] = field(default_factory=list)  # how its rows were laid out
    systems: list[str | None] = field(default_factory=list)  # two are enough to show that they differ
    rows: int = 0
    max_token_id: int = 0
    rows_with_stop: int = 0
    dropped: dict[str, dict[str, Any]] = field(default_factory=dict)  # reason: its count and first rows
    changed: dict[str, dict[str, Any]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    first_error: str | None = None  # of the rows that were skipped; it may quote the data


class Store:
    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        if any((folder / name).stat().st_size != size for name, size in index["bytes"].items()):
            raise ValueError(f"{folder} is cut short")
        self.facts = Facts(**index["facts"])
        self.tokens, self.targets, self.examples, self.rows, self.uncut_lengths = (
            _mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()
        )

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, position: int, source: int) -> list[Example]:
        number, first, count = self.rows[position].item()[:3]
        return [
            Example(self.tokens[at : at + n].copy(), self.targets[at : at + n].copy(), source, number)
            for at, n, _ in self.examples[first : first + count].tolist()
        ]


def open_store(key: str, build: Callable[[Path], None]) -> Store:
    """The store for this key. Of the processes that ask at once, one builds it and the others wait."""
    folder = cache_folder() / "data" / key
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(folder.with_suffix(".lock")):
            try:
                return Store(folder)
            except (OSError, ValueError, KeyError, TypeError):
                pass  # absent or damaged
            with atomic_folder(folder) as draft:
                build(draft)
            return Store(folder)
    except OSError as error:
        raise InputError(
            f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
            "Set LOOPTRAIN_CACHE to a folder that can be written and has room."
        ) from None


def write_store(
    folder: Path, rows: Iterable[Tokenized], facts: Facts, stop_ids: list[int], dedupe: bool
) -> None:
    seen: set[int] = set()
    stops = set(stop_ids)
    token_count = example_count = 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}

        def append(name: str, value: Any) -> None:
            files[name].write(np.asarray(value, _ARRAYS[name]).tobytes())

        for row in rows:
            facts.rows += 1
            digest = _digest(part.tobytes() for e in row.examples for part in (e.input_ids, e.is_target))
            if dedupe and not row.dropped:
                row.dropped = "duplicate" if digest in seen else None
                seen.add(digest)
            if row.uncut_length:
                append("uncut", row.uncut_length)
            if row.dropped:
                _tally(facts.dropped, row.dropped, row.number)
                continue
            for change in sorted(row.changes):
                _tally(facts.changed, change, row.number)
            group = digest if row.group is None else _digest([row.group.encode(errors="replace")])
            append("rows", (row.number, example_count, len(row.examples), digest, group, row.held_out))
            for example in row.examples:
                trained = example.input_ids[example.is_target]
                append("examples", (token_count, len(example), len(trained)))
                append("tokens", example.input_ids)
                append("targets", example.is_target)
                token_count, example_count = token_count + len(example), example_count + 1
                facts.max_token_id = max(facts.max_token_id, int(example.input_ids.max()))
            facts.rows_with_stop += int(trained[-1]) in stops or not stops.isdisjoint(trained.tolist())
    sizes = {name: (folder / name).stat().st_size for name in _ARRAYS}
    write_json(folder / "index.json", {"facts": asdict(facts), "bytes": sizes})


def _tally(tallies: dict[str, dict[str, Any]], reason: str, number: int) -> None:
    tally = tallies.setdefault(reason, {"count": 0, "rows": []})
    tally["count"] += 1
    if len(tally["rows"]) < ROWS_LISTED and number not in tally["rows"]:
        tally["rows"].append(number)


def _digest(parts: Iterable[bytes]) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], "little")


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
