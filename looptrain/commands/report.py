"""`looptrain report RUN...`: one self-contained HTML page."""

from argparse import Namespace
from pathlib import Path

from looptrain.errors import InputError
from looptrain.reporting.report import write_report
from looptrain.runtime.run_folder import RunFolder
from looptrain.terminal import printable


def run(args: Namespace) -> int:
    folders = [RunFolder.existing(path) for path in args.runs]
    out = Path(args.out or (folders[0].report if len(folders) == 1 else "comparison.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} is not the name of a page. Name a file that ends in .html.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_report(folders, out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another file with --out.") from None
    print(printable(str(out)))
    return 0
