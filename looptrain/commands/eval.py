"""`looptrain eval RUN [OTHER ...]`: a run's result beside its base model or another, or several ranked."""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from looptrain.evaluation.after_training import EvalOptions
from looptrain.model.gguf.base import is_gguf
from looptrain.reporting.comparison import comparison_text, ranking_text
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
    options = EvalOptions(args.data, args.scores, args.limit, args.max_new_tokens, forgetting, args.settings)
    models = [
        each if _is_plain_model(each) else open_result(each, args.trust_code)
        for each in (args.run, *args.others)
    ]
    runs = [each for each in models if isinstance(each, StoredRun)]
    output = _output(args, runs) if args.out and is_main_process() else None
    with output.claimed() if output else nullcontext():
        result, rows = evaluate_runs(models, options, args.trust_code)
        if is_main_process():
            as_text: Callable[[Any], str] = ranking_text if "ranking" in result else comparison_text
            show(json.dumps(result, indent=2) if args.json else printable(as_text(result)))
        if output:
            with output.writing() as draft:
                table_writer(output.path)(draft, lambda: rows)
            say(f"Wrote each row's result to {output.path}.")
    destroy_process_group()
    return 0


def _is_plain_model(name: str) -> bool:
    """A model's folder or file, or a Hub id. `runs/typo` is none, since that folder's parent exists."""
    path = Path(name).expanduser()
    if path.is_dir():
        return (path / "config.json").exists() and not (path.name == "final" and StoredRun.at(path.parent))
    return is_gguf(name) or (len(path.parts) == 2 and not path.parent.exists())


def _output(args: Namespace, runs: list[StoredRun]) -> Output:
    out = Path(args.out).expanduser()
    table_writer(out)
    configs = {each: each.config for each in runs}
    protected = protected_files(
        out, configs, args.data, args.general, (args.transform or "").rpartition(":")[0]
    )
    return Output(out, owner_of("eval", runs), protected, args.overwrite)
