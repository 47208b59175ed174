"""A store that is still being written: saving its progress against a kill, and forecasting the rest."""

import json
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout
from tqdm import tqdm

from looptrain.config.schema import SourceConfig
from looptrain.data.render.renderer import Blocks
from looptrain.data.store.counts import RowCounts
from looptrain.errors import InputError
from looptrain.storage.files import PARTIAL, clean_up_after_kill, file_state, flush, write_bytes
from looptrain.storage.locks import file_lock
from looptrain.terminal import Item, printable, rough_duration

PROGRESS = "progress"  # the file's name
_SECONDS_BETWEEN_SAVES = 3.0
_LONG_SECONDS = 30
_MARGIN = 0.9  # an estimate may be a little high, so the disk need only hold this share of it


@dataclass
class Progress:
    """All that is needed to go on after the records that have been written."""

    sizes: dict[str, int]  # of each file, in bytes
    checksums: dict[str, int]
    records: int = 0
    counts: RowCounts = field(default_factory=RowCounts)
    blocks: Blocks = field(default_factory=Blocks)
    image_files: dict[str, list[int]] = field(default_factory=dict)  # the state of each one that was read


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
        if (
            not images_changed(saved["image_files"])
            and checksums(folder, saved["sizes"]) == saved["checksums"]
        ):
            saved |= {"counts": RowCounts(**saved["counts"]), "blocks": Blocks(**saved["blocks"])}
            return Progress(**saved)
    return None


def images_changed(states: dict[str, list[int]]) -> bool:
    return any(file_state(Path(path)) != state for path, state in states.items())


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


class Forecast:
    """Scales up what a draft holds to the whole of its source."""

    def __init__(self, source: SourceConfig, draft: Draft) -> None:
        self._path, self._limit, self._draft, self._has_told = source.path, source.limit, draft, False
        self._first: tuple[float, float] | None = None  # the time and the share at the first update

    def update(self, share: float) -> None:
        """Check the disk, given the share of the source that is written. If much is left, say so once."""
        if self._limit:  # in plain text it counts blocks, which the reader does not see
            share = max(share, self._draft.progress.blocks.count / self._limit)
        sizes, now = self._draft.progress.sizes, time.monotonic()
        written = sum(sizes.values())
        self._require_room(written / share - written)
        # The speed is measured from the first update on, since starting the workers slows the time before it.
        began, share_then = self._first = self._first or (now, share)
        seconds = (now - began) * (1 - share) / (share - share_then) if share > share_then else 0
        if seconds > _LONG_SECONDS and not self._has_told:
            self._has_told = True
            tokens = sizes["targets"] / share  # that file has one byte for each token
            tell(
                f"Tokenizing {self._path}: about {tokens / 1e6:,.1f} million tokens, "
                f"{rough_duration(seconds)} more, and {_size(written / share)} of disk in "
                f"{self._draft.folder.parent}."
            )

    def _require_room(self, need: float) -> None:
        own = self._draft.folder
        free = shutil.disk_usage(own).free
        if (missing := _MARGIN * need - free) <= 0:
            return
        if missing > sum(file.stat().st_size for draft in abandoned_drafts(own) for file in draft.iterdir()):
            raise InputError(
                f"Tokenizing {self._path} needs about {_size(need)} more in {own.parent}, which has "
                f"{_size(free)} free. Free some space, set LOOPTRAIN_CACHE to a folder on a larger disk, "
                "or take fewer rows with data.limit."
            )
        for draft in abandoned_drafts(own):
            shutil.rmtree(draft, ignore_errors=True)


def tell(message: str) -> None:
    """Print on any rank, unlike `say`, since the one that tokenizes for all is not always rank 0."""
    with suppress(OSError):
        tqdm.write(printable(message), file=sys.stderr)


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
