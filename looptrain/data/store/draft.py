"""A store that is still being written. It saves its progress, so that a killed preparation can continue."""

import json
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from looptrain.data.render.renderer import Blocks
from looptrain.data.store.counts import RowCounts
from looptrain.storage.files import PARTIAL, clean_up_after_kill, file_state, flush, write_bytes
from looptrain.storage.locks import file_lock
from looptrain.terminal import Item

PROGRESS = "progress"  # the file's name
_SECONDS_BETWEEN_SAVES = 3.0


@dataclass
class Progress:
    """All that is needed to go on after the records that have been written."""

    sizes: dict[str, int]  # of each file, in bytes
    checksums: dict[str, int]
    records: int = 0
    counts: RowCounts = field(default_factory=RowCounts)
    blocks: Blocks = field(default_factory=Blocks)
    image_files: dict[str, list[int]] = field(default_factory=dict)


class Draft:
    """Files that only grow. They start as they were last saved, or empty if that cannot be trusted."""

    def __init__(self, folder: Path, names: list[str], stack: ExitStack) -> None:
        clean_up_after_kill(folder)
        self.folder = folder
        self.progress = _restored(folder) or Progress(dict.fromkeys(names, 0), dict.fromkeys(names, 0))
        mode = "ab" if self.progress.records else "wb"
        self._files = {name: stack.enter_context((folder / name).open(mode)) for name in names}
        self._save_points: dict[int, float | None] = {}  # the share of the source that is done at each

    def append(self, name: str, content: bytes) -> None:
        self.progress.sizes[name] += self._files[name].write(content)
        self.progress.checksums[name] = zlib.crc32(content, self.progress.checksums[name])

    def with_save_points(self, records: Iterable[Item], share: Callable[[], float | None]) -> Iterator[Item]:
        """Choose a record to save after, every few seconds. Reading runs ahead, so note its share now."""
        last = time.monotonic()
        for count, record in enumerate(records, self.progress.records + 1):
            if time.monotonic() - last >= _SECONDS_BETWEEN_SAVES:
                self._save_points[count], last = share(), time.monotonic()
            yield record

    def saving(self, results: Iterable[Item], on_save: Callable[[float], None]) -> Iterator[Item]:
        """Yield each record's result, which must be written before the next is asked for."""
        for result in results:
            yield result
            self.progress.records += 1
            if self.progress.records in self._save_points:
                self._save()
                if share := self._save_points.pop(self.progress.records):
                    on_save(share)

    def _save(self) -> None:
        for name, file in self._files.items():
            file.flush()
            flush(self.folder / name)
        # zlib adds a checksum, so damage to this file is noticed too.
        write_bytes(self.folder / PROGRESS, zlib.compress(json.dumps(self.progress, default=vars).encode()))


def _restored(folder: Path) -> Progress | None:
    """Cut the files back to the last save, and return its progress. None if anything differs from then."""
    with suppress(OSError, zlib.error):
        saved = json.loads(zlib.decompress((folder / PROGRESS).read_bytes()))
        for name, size in saved["sizes"].items():
            with (folder / name).open("r+b") as file:
                file.truncate(size)
        has_same_images = all(file_state(Path(path)) == state for path, state in saved["image_files"].items())
        if has_same_images and checksums(folder, saved["sizes"]) == saved["checksums"]:
            saved |= {"counts": RowCounts(**saved["counts"]), "blocks": Blocks(**saved["blocks"])}
            return Progress(**saved)
    return None


def checksums(folder: Path, names: Iterable[str]) -> dict[str, int]:
    found = dict.fromkeys(names, 0)
    for name in found:
        with (folder / name).open("rb") as file:
            while chunk := file.read(1 << 20):
                found[name] = zlib.crc32(chunk, found[name])
    return found


def abandoned_drafts(own: Path, days: float = 0) -> Iterator[Path]:
    """The drafts beside `own` that nobody has written for this long. Each is locked while it is yielded."""
    for draft in own.parent.glob(f".*{PARTIAL}"):
        with suppress(Timeout, OSError):
            if draft != own and draft.is_dir() and time.time() - draft.stat().st_mtime >= days * 86400:
                with file_lock(draft.with_name(f"{draft.stem[1:]}.lock"), wait=False):
                    yield draft
