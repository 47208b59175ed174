"""Comparing two formulas with math-verify, in a process that ends itself if one takes too long.

The library's own time limit is a signal handler. That works only in the main thread, takes the signal from
the user's code, and cannot interrupt a long call into C, as 9^9^9^9 makes.
"""

import atexit
import faulthandler
import json
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache, lru_cache
from threading import Lock

from looptrain.errors import LooptrainError

_SECONDS = 2  # of CPU time, so that a busy machine changes no reward
_TOLERANCE = 1e-5
_START = f"import json, sys; sys.path[:] = json.loads(input()); import {__name__} as m; m.serve()"
_lock = Lock()


@lru_cache(maxsize=2**16)
def are_equal(answer: str, reference: str) -> bool:
    """False too where either cannot be read, or the time runs out."""
    with _lock:
        if _process().poll() is not None:
            _end()
        reply = ""
        try:
            reply = _ask(_process(), [answer, reference])
        finally:
            if not reply:  # after a stop too, or its late reply would answer the next question
                _end()
        return reply == "True"


def _ask(process: subprocess.Popen[str], message: list[str]) -> str:
    assert process.stdin and process.stdout
    print(json.dumps(message), file=process.stdin, flush=True)
    return str(process.stdout.readline().strip())


@cache
def _process() -> subprocess.Popen[str]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _START],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # Ctrl-C is for the main process
    )
    if _ask(process, list(map(str, sys.path))) != "ready":
        raise LooptrainError(
            "final_number needs math-verify, which did not start. To see why, run: "
            f'{sys.executable} -c "import math_verify"'
        )
    return process


@atexit.register
def _end() -> None:
    if _process.cache_info().currsize:
        with suppress(OSError), _process() as process:  # which closes its pipes, and waits for it
            process.kill()
        _process.cache_clear()


def serve() -> None:
    """The process's work: answer each line, until the main process closes the pipe or dies."""
    if not _compare(r"\frac{1}{2} x + x", "1.5 x"):  # this also loads the parser, which is slow
        return
    print("ready", flush=True)
    for line in sys.stdin:
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # with no handler, its signal ends the process
        else:
            faulthandler.dump_traceback_later(5 * _SECONDS, exit=True)
        print(_compare(*json.loads(line)), flush=True)
        faulthandler.cancel_dump_traceback_later()


def _compare(answer: str, reference: str) -> bool:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    # Units are gone already, and the library would take the c of 2c for one.
    reading = LatexNormalizationConfig(malformed_operators=True, nits=True, units=False)
    ours, theirs = (
        parse(
            f"$${each}$$",
            [LatexExtractionConfig(normalization_config=reading)],
            "no_fallback",
            "first_match",
            0,
        )
        for each in (answer, reference)
    )
    if not verify(theirs, ours, timeout_seconds=None):
        return False
    # The library rounds to six decimals, and so finds all tiny numbers equal.
    with suppress(TypeError, AttributeError, ValueError):  # not two numbers
        first, second = (getattr(each[0], "rhs", each[0]).doit().evalf() for each in (ours, theirs))
        return not abs(first - second) > _TOLERANCE * abs(second)
    return True
