"""`looptrain eval RUN [OTHER]`: a run's result beside its base model, or beside another run's."""

import json
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from looptrain.evaluation.after_training import EvalOptions
from looptrain.reporting.comparison import comparison_text
from looptrain.runs.checkpoints.as_result import open_result
from looptrain.runs.outputs import owner_of, protected_files
from looptrain.runs.stored import StoredRun
from looptrain.runtime.processes import destroy_process_group
from looptrain.storage.outputs import Output
from looptrain.storage.tables import table_writer
from looptrain.terminal import is_main_process, printable, say, show
from looptrain.trained_model import evaluate_runs


def run(args: Namespace) -> int:
    forgetting = args.general or not args.no_forgetting
    options = EvalOptions(args.data, args.scores, args.limit, args.max_new_tokens, forgetting)
    runs = [open_result(path, args.trust_code) for path in (args.run, args.other) if path]
    output = _output(args, runs) if args.out and is_main_process() else None
    with output.claimed() if output else nullcontext():
        comparison, rows = evaluate_runs(runs, options, args.trust_code)
        if is_main_process():
            show(json.dumps(comparison, indent=2) if args.json else printable(comparison_text(comparison)))
        if output:
            with output.writing() as draft:
                table_writer(output.path)(draft, lambda: rows)
            say(f"Wrote each row's result to {output.path}.")
    destroy_process_group()
    return 0


def _output(args: Namespace, runs: list[StoredRun]) -> Output:
    out = Path(args.out).expanduser()
    table_writer(out)
    configs = {each: each.config for each in runs}
    protected = protected_files(out, configs, args.data, args.general)
    return Output(out, owner_of("eval", runs), protected, args.overwrite)
