"""Messages for people. They go to stderr, so that stdout holds only a command's result."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

# C0 and C1 controls except tab and newline, the bidirectional overrides, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print once for the whole job, above the progress bar if there is one."""
    if is_main_process():
        with suppress(OSError):  # a terminal or launcher that has gone must not cost the run its checkpoint
            tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def quoted(path: Path) -> str:
    """For a command that the user will paste into a shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))
