"""The cache of one source's tokenized rows: flat arrays that are written once, then memory-mapped."""

import errno
import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from looptrain.data.example import Example, Side, images_from_json, short_hash
from looptrain.data.render.rows import Dropped, RenderedRow
from looptrain.data.store.counts import RowCounts, SourceSummary
from looptrain.data.store.draft import PROGRESS, Draft, abandoned_drafts, checksums, images_changed
from looptrain.errors import InputError
from looptrain.storage.files import atomic_folder, cache_folder, draft_of, read_json, write_json
from looptrain.storage.locks import file_lock

# A field named `first_...` is where the row's or the example's items start in another array.
_ROW = np.dtype(
    [
        ("number", "<i8"),
        ("first_example", "<i8"),
        ("examples", "<i4"),
        ("first_json_byte", "<i8"),
        ("json_bytes", "<i4"),
        ("first_part", "<i8"),
        ("parts", "<i4"),
        ("first_image", "<i8"),
        ("images", "<i4"),
        ("image_set", "<u8"),  # a hash of all of its images, or 0 for a row of text
        ("digest", "<u8"),  # the parts and these six are explained in RowDigests
        ("group", "<u8"),
        ("prompt", "<u8"),
        ("last_prompt", "<u8"),
        ("answer", "<u8"),
        ("may_be_class", "?"),
        ("held_out", "?"),  # marked as `eval` in a file from `inspect --dump`
        ("trains_stop", "?"),
        ("is_weighted", "?"),
    ]
)
_EXAMPLE = np.dtype(
    [
        ("first_token", "<i8"),
        ("length", "<i4"),
        ("first_weight", "<i8"),
        ("weights", "<i4"),  # 0 where all of them are 1
        ("targets", "<i4"),
        ("side", "i1"),
        ("first_image_byte", "<i8"),  # its images and their places, as JSON
        ("image_bytes", "<i4"),
    ]
)
SIDES: tuple[Side | None, ...] = None, "chosen", "rejected"  # as they are numbered in the store
# Each array is a file of this name.
_ARRAYS: dict[str, Any] = {
    "tokens": "<i4",
    "targets": "?",
    "weights": "<f4",
    "examples": _EXAMPLE,
    "parts": "<u8",
    "images": np.dtype([("key", "<i8"), ("tokens", "<i4")]),
    "rows": _ROW,
    "uncut_lengths": "<i4",  # every row's length before truncation, including dropped rows
    "json": "u1",
}
_SMALLEST_MAPPED = 4 << 20  # in bytes; smaller files are copied, since each mapping keeps a file open
_DAYS_DRAFTS_ARE_KEPT = 7


class Store:
    """One source's rows, read from its cache folder. Raises an error if the folder is damaged or outdated.

    `rows` and `summary` are this object's own copies, so changing them leaves the cache as it is.
    """

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        if index["checksums"] != checksums(folder, _ARRAYS):
            raise ValueError(f"{folder} was altered or cut short")
        if images_changed(index["image_files"]):
            raise InputError("An image changed while the data was being read. Run the command again.")
        self.summary = SourceSummary(**index["summary"] | {"counts": RowCounts(**index["summary"]["counts"])})
        self.arrays = {name: _loaded(folder / name) for name in _ARRAYS}
        self.rows = self.arrays.pop("rows")

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, position: int, source: int) -> list[Example]:
        """Copy out the examples of the row at `position`, labelled with the index of their source."""

        def copied(name: str, start: int, count: int) -> NDArray[Any]:
            return self.arrays[name][start : start + count].copy()

        number, first, count, first_byte, json_bytes, *_ = self.rows[position].item()
        row_json = copied("json", first_byte, json_bytes).tobytes().decode()
        examples: list[Example] = []
        for fields in copied("examples", first, count).tolist():
            start, length, first_weight, weights, _, side, *images = fields
            example = Example(
                copied("tokens", start, length),
                copied("targets", start, length),
                source,
                number,
                side=SIDES[side],
                continues=bool(examples),
                weights=copied("weights", first_weight, weights) if weights else None,
                row_json=row_json,
                images=images_from_json(json.loads(copied("json", *images).tobytes())) if images[1] else (),
            )
            examples.append(example)
        return examples

    def drop(self, unwanted: NDArray[np.bool_], reason: str) -> None:
        for number in self.rows["number"][unwanted].tolist():
            self.summary.counts.drop(number, reason)
        self.rows = self.rows[~unwanted]

    def first_row_beyond(self, vocabulary_size: int) -> tuple[int, int] | None:
        """The number of the first row that has a token id of this size or more, and that id."""
        for position in range(len(self) if self.summary.counts.max_token_id >= vocabulary_size else 0):
            for example in self.read(position, 0):
                if (largest := int(example.input_ids.max())) >= vocabulary_size:
                    return example.row, largest
        return None


def open_store(key: str, build: Callable[[Draft], SourceSummary]) -> Store:
    """Open the store for this key, first calling `build` to finish its draft if it is missing or damaged.

    When several ranks ask at once, one builds it and the others wait.
    """
    folder = cache_folder() / "data" / key
    try:
        for old in abandoned_drafts(draft_of(folder), _DAYS_DRAFTS_ARE_KEPT):
            shutil.rmtree(old, ignore_errors=True)
        if (store := _if_intact(folder)) is not None:  # before the lock, which a read-only cache cannot have
            return store
        with file_lock(folder.with_suffix(".lock")):
            if (store := _if_intact(folder)) is not None:
                return store
            with atomic_folder(folder, kept_by=PROGRESS) as unfinished, ExitStack() as open_files:
                draft = Draft(unfinished, list(_ARRAYS), open_files)
                index = {"summary": asdict(build(draft)), "checksums": draft.progress.checksums}
                write_json(unfinished / "index.json", index | {"image_files": draft.progress.image_files})
            (folder / PROGRESS).unlink(missing_ok=True)
            return Store(folder)
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise InputError("The data needs more open files than are allowed. Raise `ulimit -n`.") from None
        raise InputError(
            f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
            "Set LOOPTRAIN_CACHE to a folder that can be written and has free space."
        ) from None


def _if_intact(folder: Path) -> Store | None:
    try:
        return Store(folder)
    except (OSError, ValueError, KeyError, TypeError, InputError):
        return None


def write_rows(draft: Draft, rows: Iterable[RenderedRow], stop_ids: list[int], dedupe: bool) -> None:
    """Add the rows to the draft's arrays, and count what was kept, changed and dropped."""
    counts, stops = draft.progress.counts, set(stop_ids)
    seen = set(_loaded(draft.folder / "rows")["digest"].tolist() if dedupe else ())
    sizes = {name: size // np.dtype(_ARRAYS[name]).itemsize for name, size in draft.progress.sizes.items()}

    def append(name: str, values: Any) -> tuple[int, int]:
        """Write values to an array. Return where they start, and how many they are."""
        if count := len(values):
            draft.append(name, np.asarray(values, _ARRAYS[name]).tobytes())
            sizes[name] += count
        return sizes[name] - count, count

    def write_example(example: Example) -> tuple[int, ...]:
        append("targets", example.is_target)
        weights = (0, 0) if example.weights is None else append("weights", example.weights)
        images = json.dumps(list(map(asdict, example.images))).encode() if example.images else b""
        tokens, side = append("tokens", example.input_ids), SIDES.index(example.side)
        return *tokens, *weights, example.targets, side, *append("json", bytearray(images))

    for row in rows:
        if dedupe and not row.dropped:
            row = row._replace(dropped=Dropped.DUPLICATE) if row.digests.row in seen else row
            seen.add(row.digests.row)
        counts.add(row)
        if row.uncut_length:
            append("uncut_lengths", [row.uncut_length])
        if row.dropped:
            continue
        *digests, parts = row.digests
        images = {each.image.key: each.image.tokens for one in row.examples for each in one.images}
        fields = (
            row.number,
            *append("examples", list(map(write_example, row.examples))),
            *append("json", bytearray(row.row_json.encode(errors="backslashreplace"))),
            *append("parts", parts),
            *append("images", list(images.items())),
            short_hash(repr(list(images)).encode()) if images else 0,
            *digests,
            row.held_out,
            _trains_stop(row.examples[-1], stops),
            any(example.weights is not None for example in row.examples),
        )
        append("rows", [fields])


def _trains_stop(example: Example, stop_ids: set[int]) -> bool:
    """Whether a row trains a stop token. A prompt does, since its sampled answer will end in one."""
    targets = example.input_ids[example.is_target]
    # The stop token is nearly always the last target, which saves building the list.
    return not len(targets) or int(targets[-1]) in stop_ids or not stop_ids.isdisjoint(targets.tolist())


def _loaded(path: Path) -> NDArray[Any]:
    dtype, is_mapped = _ARRAYS[path.name], path.name != "rows" and path.stat().st_size >= _SMALLEST_MAPPED
    return np.asarray(np.memmap(path, dtype, "r")) if is_mapped else np.fromfile(path, dtype)
