"""The command line: its arguments and exit codes. Each sub-command is a file in commands/.

Slow imports such as torch wait until the arguments and the config have been checked.
"""

import argparse
import importlib
import io
import sys
import time
from collections.abc import Sequence
from typing import get_args

from looptrain.config.load import load_config, parse_overrides
from looptrain.config.schema import ExportFormat, GgufType, Score
from looptrain.errors import EXIT_FAILED, NO_ROOM, InputError, LooptrainError
from looptrain.terminal import is_main_process, printable

_OVERRIDES = "Any setting can be overridden, as in --train.learning_rate 1e-4."


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="looptrain",
        description="Fine-tune a language model: accelerate launch -m looptrain --config x.toml",
        epilog=_OVERRIDES,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, takes: str = "") -> argparse.ArgumentParser:
        epilog = _OVERRIDES if takes == "config" else None
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        if takes == "config":
            sub.add_argument("--config", required=True, metavar="FILE", help="the run's TOML file")
        if takes == "run":
            sub.add_argument("run", metavar="RUN", help="a finished run's folder")
        return sub

    init = command("init", "write a config that fits this data and this machine")
    init.add_argument("data", metavar="DATA", help="a file, a folder or a Hub id")
    init.add_argument("--model", metavar="NAME", help="the base model (default: one that fits)")
    init.add_argument("--out", metavar="FILE", help="where to write (default: the data's name, as .toml)")

    inspect = command("inspect", "show what will be trained, without loading weights", takes="config")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    inspect.add_argument("--dump", metavar="FILE", help="write each example's tokens and labels")

    command("train", "train, or continue a run (the default command)", takes="config")

    doctor = command("doctor", "test this machine on tiny models, with no network")
    doctor.add_argument("--config", metavar="FILE", help="also try this run's own model and settings")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")

    evaluate = command("eval", "measure a run's result beside its base model", takes="run")
    evaluate.add_argument("--data", metavar="FILE", help="rows to use in place of the held-out ones")
    evaluate.add_argument(
        "--scores", nargs="*", choices=get_args(Score), help="default: the run's own, or all"
    )
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    chat = command("chat", "talk to a run's result", takes="run")
    chat.add_argument("--prompt", metavar="TEXT", help="print one greedy reply and nothing else")
    chat.add_argument("--base", action="store_true", help="talk to the base model")
    chat.add_argument("--system", metavar="TEXT", help="default: the system prompt that was trained")
    chat.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")

    export = command("export", "write the model for other programs, then check it", takes="run")
    export.add_argument("--format", required=True, choices=get_args(ExportFormat))
    export.add_argument("--out", metavar="DIR", help="default: RUN/FORMAT")
    export.add_argument("--type", choices=get_args(GgufType), help="default: export.gguf_type")
    export.add_argument("--name", help="the model's name in Ollama (default: export.ollama_name)")

    push = command("push", "upload a run's result to the Hugging Face Hub", takes="run")
    push.add_argument("--repo", required=True, metavar="USER/NAME")
    push.add_argument("--public", action="store_true", help="default: private")

    report = command("report", "write one self-contained HTML page for one run or several")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="FILE", help="default: RUN/report.html, or comparison.html")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. Arguments that start with an option mean `train`."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0].startswith("--") and words[0] != "--help":
        words.insert(0, "train")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy console cannot print all text
    parser = build_parser()
    args, extra = parser.parse_known_args(words or ["--help"])
    try:
        if getattr(args, "config", None) is not None:
            args.config = load_config(args.config, parse_overrides(extra))
        elif extra:
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        exit_code: int = importlib.import_module(f"looptrain.commands.{args.command}").run(args)
    except LooptrainError as error:
        if isinstance(error, InputError) and not is_main_process():
            # Let rank 0 print first: it usually has the same error, and the launcher then ends this rank.
            time.sleep(5)
        print(printable(f"error: {error}"), file=sys.stderr)
        return error.exit_code
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        print(printable(f"error: {error}. Make room, and run the same command again."), file=sys.stderr)
        return EXIT_FAILED
    except KeyboardInterrupt:
        return 130
    return exit_code
