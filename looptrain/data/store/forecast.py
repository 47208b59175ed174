"""Telling early on how much time and disk a long preparation needs, and stopping if the disk is too small."""

import shutil
import sys
import time
from contextlib import suppress

from tqdm import tqdm

from looptrain.config.schema import SourceConfig
from looptrain.data.store.draft import Draft, abandoned_drafts
from looptrain.errors import InputError
from looptrain.terminal import printable, rough_duration

_LONG_SECONDS = 30
_MARGIN = 0.9  # an estimate may be a little high, so the disk need only hold this share of it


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
