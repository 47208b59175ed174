"""Messages for people. They go to stderr, so that stdout holds only a command's result."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

# C0 and C1 controls except tab and newline, the bidirectional overrides, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 15

Item = TypeVar("Item")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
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


@contextmanager
def progress(what: str, total: int, unit: str, initial: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. A log gets a line at the start, and then one now and then."""
    on_terminal = is_main_process() and shows_bars()
    started, printed, done = time.monotonic(), 0.0, initial
    style: dict[str, Any] = {"unit": unit, "unit_scale": unit == "B", "initial": initial}

    def advance(amount: int) -> None:
        nonlocal printed, done
        bar.update(amount)
        elapsed, done = time.monotonic() - started, done + amount
        if not on_terminal and (done == initial or elapsed - printed >= _SECONDS_BETWEEN_LINES):
            say(tqdm.format_meter(done, total, elapsed, ncols=0, prefix=what, **style))
            printed = elapsed

    with tqdm(desc=what, total=total, leave=False, disable=not on_terminal, **style) as bar:
        advance(0)
        yield advance


def with_progress(rows: Iterable[Item], what: str, share_done: Callable[[], float | None]) -> Iterator[Item]:
    """Yield the rows, with a bar once they have taken a second. Their number is estimated from `share_done`.

    Every rank shows it, since the one that does such work for all is not always rank 0.
    """
    on_terminal = shows_bars()
    started = shown = time.monotonic()
    with tqdm(desc=what, unit=" rows", delay=1, leave=False, disable=not on_terminal) as bar:
        for done, row in enumerate(rows, 1):
            yield row
            if time.monotonic() - shown < (0.2 if on_terminal else _SECONDS_BETWEEN_LINES):
                continue
            shown, share = time.monotonic(), share_done()
            bar.total = max(round(done / share), done) if share else None
            if on_terminal:
                bar.update(done - bar.n)
            else:
                line = tqdm.format_meter(
                    done, bar.total or 0, shown - started, ncols=0, prefix=what, unit=" rows"
                )
                print(printable(line), file=sys.stderr)


def quoted(path: Path | str) -> str:
    """For a command that the user will paste into a shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))
