"""A check's result, and running a function as a check."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from looptrain.errors import LooptrainError, cause_of


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


class Skipped(Exception):
    """The check does not apply to this machine. The text is the reason."""


class Failed(Exception):
    """The check found a problem. The text is the cause."""


def run_check(name: str, check: Callable[[], str], remedy: str) -> Check:
    """Run one check. A failure's cause is followed by `remedy`, unless the message has its own."""
    try:
        with _silenced():
            return Check(name, "passed", _for_a_report(check()))
    except Skipped as reason:
        return Check(name, "skipped", _for_a_report(str(reason)))
    except LooptrainError as error:
        return Check(name, "failed", _for_a_report(str(error)))
    except Exception as error:
        cause = str(error) if isinstance(error, Failed) else f"it raised {cause_of(error)}"
        return Check(name, "failed", _for_a_report(f"{cause.rstrip('.')}. {remedy}"))


def require(fault: str | None) -> None:
    if fault:
        raise Failed(fault)


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide what the tiny runs and the libraries print, so that the report has one line for each check."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(level)


def _for_a_report(text: str) -> str:
    """Put the text on one line, and hide the home folder, which holds the user's name."""
    home = str(Path.home())
    return " ".join((text.replace(home, "~") if len(home) > 1 else text).split())


def require_several(world_size: int) -> None:
    if world_size == 1:
        raise Skipped("it needs several processes: run doctor under `accelerate launch`, as you would train")
