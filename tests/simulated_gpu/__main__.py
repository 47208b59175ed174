"""The command line: runs a module on a simulated card, and reports the counts when it ends."""

import argparse
import atexit
import json
import runpy
import sys
from pathlib import Path

from tests import simulated_gpu
from tests.simulated_gpu import CARDS, counts, install


def report(file):
    figures = {
        "launches": counts.launches,
        "waits": counts.waits.total(),
        "peak_bytes": counts.highest,
        "flash_calls": counts.flash_calls,
        "efficient_calls": counts.efficient_calls,
        "emulated_bf16": counts.emulated_bf16,
        "captures": counts.captures,
        "replays": counts.replays,
        "waits_by_line": dict(counts.waits.most_common(12)),
        "launches_by_operator": dict(counts.operators.most_common()),
    }
    if file:
        file.write_text(json.dumps(figures, indent=1) + "\n")
    else:
        print(json.dumps(figures, indent=1), file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulated_gpu",
        description=simulated_gpu.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--memory", type=float, help="GB, in place of the card's own")
    parser.add_argument("--report", type=Path, help="a file for the counts, in place of stderr")
    parser.add_argument(
        "-m", dest="program", nargs=argparse.REMAINDER, required=True, help="a module and its arguments"
    )
    options = parser.parse_args()
    if not options.program:
        parser.error("-m needs a module")
    install(options.card, options.memory)
    atexit.register(report, options.report and options.report.absolute())
    sys.argv = options.program
    runpy.run_module(options.program[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
