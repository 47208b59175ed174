"""Messages for people. They go to stderr, so that stdout holds only a command's result."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

# C0 and C1 controls except tab and newline, the bidirectional overrides, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_SECONDS = 15  # between the lines that stand for a bar in a log

Item = TypeVar("Item")


def printable(text: str) -> str:
    """Escape the control characters that a terminal would act on."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def shows_bars() -> bool:
    """Whether stderr can redraw a line: a terminal's and a notebook's can, and a log cannot."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def say(message: str) -> None:
    """Print once for the whole job, above the progress bar if there is one."""
    if is_main_process():
        with suppress(OSError):  # a terminal or launcher that has gone must not cost the run its checkpoint
            tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def show(result: str) -> None:
    """Print a command's result on stdout. A reader such as `head` may stop reading, which is no fault."""
    try:
        print(result, flush=True)
    except BrokenPipeError:  # Python flushes once more as it exits, so stdout must lead somewhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _LogBar(tqdm):
    """A bar for a log, where each update is a line of its own. Work that is soon done prints nothing."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # tqdm passes "" to erase a bar
            with suppress(OSError):
                print(printable(str(self)), file=sys.stderr)

    def clear(self, nolock: bool = False) -> None:
        """Do nothing, since a log's lines cannot be erased."""


def _bar(what: str, **options: Any) -> "tqdm[Any]":
    if shows_bars():
        return tqdm(desc=what, leave=False, **options)
    options |= {"delay": _LOG_SECONDS, "mininterval": _LOG_SECONDS, "miniters": 1, "ncols": 0}
    return _LogBar(desc=what, leave=False, **options)


@contextmanager
def progress(what: str, total: int, unit: str, initial: int = 0) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar, which only rank 0 shows."""
    options = {"total": total, "initial": initial, "unit": unit, "unit_scale": unit == "B"}
    with _bar(what, disable=not is_main_process(), **options) as bar:
        yield bar.update


def with_progress(
    rows: Iterable[Item], what: str, share_done: Callable[[], float | None]
) -> Generator[Item, None, None]:
    """Yield the rows under a bar. Their number is estimated from `share_done`.

    Every rank shows it, since the one that does such work for all is not always rank 0.
    """
    with _bar(what, unit=" rows", delay=1) as bar:
        for done, row in enumerate(rows, 1):
            yield row
            if done % 100 == 0 and (share := share_done()):
                bar.total = max(round(done / share), done + 100)  # enough until the next estimate
            bar.update()


def quoted(path: Path | str) -> str:
    """A value quoted for a command that the user will paste into a shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


def rough_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(10, round(seconds, -1)):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:,.0f} hours"
