"""`looptrain eval RUN [OTHER]`: a run's result beside its base model, or beside another run's."""

import json
from argparse import Namespace
from pathlib import Path

from looptrain.checkpoint.as_result import open_result
from looptrain.evaluation.after_training import Options
from looptrain.reporting.comparison import comparison_text
from looptrain.runtime.processes import destroy_process_group
from looptrain.storage.tables import refuse_unwritable, write_table
from looptrain.terminal import is_main_process, printable, say, show
from looptrain.trained_model import evaluate_runs


def run(args: Namespace) -> int:
    out = Path(args.out).expanduser() if args.out else None
    options = Options(args.scores, args.limit, args.max_new_tokens, args.general or not args.no_forgetting)
    folders = [open_result(path) for path in (args.run, args.other) if path]
    if out:
        of_runs = [path for folder in folders for path in folder.data_paths()]
        refuse_unwritable(out, "--out", [args.data, args.general, *of_runs])
    comparison, rows = evaluate_runs(folders, args.data, options)
    if is_main_process():
        show(json.dumps(comparison, indent=2) if args.json else printable(comparison_text(comparison)))
        if out:
            write_table(out, lambda: rows)
            say(f"Wrote each row's result to {out}.")
    destroy_process_group()
    return 0
