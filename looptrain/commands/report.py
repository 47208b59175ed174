"""`looptrain report RUN...`: one self-contained HTML page."""

from argparse import Namespace
from pathlib import Path

from looptrain.errors import InputError
from looptrain.reporting.report import write_report
from looptrain.runs.outputs import owner_of, protected_files
from looptrain.runs.stored import StoredRun
from looptrain.storage.outputs import Output, Protected
from looptrain.terminal import printable


def run(args: Namespace) -> int:
    runs = [StoredRun.existing(path) for path in args.runs]
    out = Path(args.out or (runs[0].report if len(runs) == 1 else "comparison.html")).expanduser()
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} is not the name of a page. Name a file that ends in .html.")
    # A run's own page is also rewritten whenever the run stops.
    is_own_page = len(runs) == 1 and out.resolve() == runs[0].path.resolve() / runs[0].report.name
    protected = Protected() if is_own_page else protected_files(out, {})
    output = Output(out, owner_of("report", runs), protected, args.overwrite or is_own_page)
    with output.claimed(), output.writing() as draft:
        write_report(runs, draft)
    print(printable(str(out)))
    return 0
