"""The command line: its arguments and exit codes. Each sub-command is a file in commands/.

Slow imports such as torch wait until the arguments and the config have been checked.
"""

import argparse
import gc
import importlib
import io
import re
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from types import ModuleType
from typing import Any, get_args

from looptrain import __version__
from looptrain.config.load import parse_overrides
from looptrain.config.schema import SCORES, ExportFormat, GgufType
from looptrain.errors import DISK_FULL, EXIT_FAILED, InputError, LooptrainError
from looptrain.methods import DEFAULT_METHOD, METHODS
from looptrain.runs.stored import load_config
from looptrain.terminal import is_main_process, printable

_OVERRIDES = "Any setting can be overridden, as in --train.learning_rate 1e-4."


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="looptrain",
        description="Fine-tune a language model: accelerate launch -m looptrain --config x.toml",
        epilog=_OVERRIDES,
    )
    parser.add_argument("--version", action="version", version=f"looptrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, takes: str = "") -> argparse.ArgumentParser:
        epilog = _OVERRIDES if takes == "config" else None
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        if takes == "config":
            sub.add_argument("--config", required=True, metavar="FILE", help="the run's TOML file")
        if takes == "run":
            sub.add_argument("run", metavar="RUN", help="a finished run's folder, or RUN/checkpoints/step-N")
            sub.add_argument("--trust-code", action="store_true", help="allow RUN's Python code, from now on")
        return sub

    plan = command("plan", "tell how a model fits on a GPU, from its config.json alone")
    plan.add_argument("model", metavar="MODEL", help="a Hub id, or a folder with a config.json")
    plan.add_argument("--json", action="store_true", help="print one JSON object")
    plan.add_argument("--trust-code", action="store_true", help="allow Python code that comes with MODEL")

    init = command("init", "write a config that fits this data and this machine")
    init.add_argument("data", metavar="DATA", help="a file, a folder or a Hub id")
    init.add_argument(
        "--model", metavar="NAME", help="a base model, or a finished run (default: one that fits)"
    )
    init.add_argument("--out", metavar="FILE", help="where to write (default: the data's name, as .toml)")
    init.add_argument(
        "--method",
        default=DEFAULT_METHOD,
        metavar="NAME",
        help=f"{', '.join(METHODS)} or file.py:name (default: {DEFAULT_METHOD})",
    )
    init.add_argument("--teacher", metavar="NAME", help="for distill: a larger model with the same tokenizer")
    init.add_argument(
        "--rewards", nargs="+", metavar="NAME", help="for grpo (default: one that suits the answers)"
    )
    _add_data_flags(init)

    inspect = command("inspect", "show what will be trained, without loading weights", takes="config")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    inspect.add_argument("--dump", metavar="FILE", help="write each example's tokens and labels")

    command("train", "train, or continue a run (the default command)", takes="config")

    doctor = command("doctor", "test this machine on tiny models, with no network")
    doctor.add_argument("--config", metavar="FILE", help="also try this run's own model and settings")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")

    evaluate = command("eval", "compare a run with its base model, or rank runs and models", takes="run")
    evaluate.add_argument("others", nargs="*", metavar="OTHER", help="more runs; any may be a plain model")
    evaluate.add_argument("--data", metavar="FILE", help="rows to use in place of the held-out ones")
    _add_data_flags(evaluate)
    names = f"{', '.join(SCORES)} or file.py:function (default: the run's own, or all that suit)"
    evaluate.add_argument("--scores", nargs="*", metavar="NAME", help=names)
    evaluate.add_argument("--limit", type=int, metavar="N", help="measure and answer only N rows")
    evaluate.add_argument("--max-new-tokens", type=int, metavar="N", help="default: eval.max_new_tokens")
    forgetting = evaluate.add_mutually_exclusive_group()
    forgetting.add_argument(
        "--general", metavar="FILE", help="your own general text, to measure forgetting on"
    )
    forgetting.add_argument("--no-forgetting", action="store_true", help="do not measure forgetting")
    evaluate.add_argument("--out", metavar="FILE", help="write each row's result as .jsonl, .csv or .parquet")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    predict = command("predict", "write each row of a file with the model's answer added", takes="run")
    predict.add_argument("--data", required=True, metavar="FILE", help="the rows, with or without answers")
    predict.add_argument("--out", required=True, metavar="FILE", help="a .jsonl, .csv or .parquet file")
    _add_decoding_flags(predict)
    _add_data_flags(predict)
    predict.add_argument("--generate", action="store_true", help="answer freely, even if the run has classes")
    predict.set_defaults(completion=None, fields=None)

    chat = command("chat", "talk to a run's result", takes="run")
    chat.add_argument("--prompt", metavar="TEXT", help="print one reply and nothing else")
    chat.add_argument("--image", action="append", metavar="FILE", help="an image for the first message")
    chat.add_argument("--system", metavar="TEXT", help="default: the system prompt that was trained")
    chat.add_argument(
        "--tools",
        metavar="FILE",
        help="a JSON file of tool schemas, whose calls you answer; default: the run's own tools",
    )
    chat.add_argument(
        "--whole-prompt", action="store_true", help="send messages as typed, without data.prompt"
    )
    _add_decoding_flags(chat)

    export = command("export", "write the model for other programs, then check it", takes="run")
    export.add_argument("--format", required=True, choices=get_args(ExportFormat))
    export.add_argument("--out", metavar="DIR", help="default: RUN/FORMAT")
    export.add_argument("--type", choices=get_args(GgufType), help="default: export.gguf_type")
    export.add_argument("--name", help="the model's name in Ollama (default: export.ollama_name)")

    push = command("push", "upload a run's result to the Hugging Face Hub", takes="run")
    push.add_argument("--repo", required=True, metavar="USER/NAME")
    push.add_argument("--public", action="store_true", help="default: private")
    push.add_argument("--format", choices=("final", "merged"), default="final", help="default: final")
    push.add_argument(
        "--prompt-text", choices=("keep", "drop"), help="upload or omit system prompts, tools and templates"
    )
    push.add_argument("--allow-worse", action="store_true", help="push a run whose verdict is worse")

    report = command("report", "write one self-contained HTML page for one run or several")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="FILE", help="default: RUN/report.html, or comparison.html")

    for sub in init, evaluate:
        sub.add_argument(
            "--completion", metavar="TEXT", help="the answer's template, as in 'It is {answer}.'"
        )
        sub.add_argument("--fields", nargs="+", metavar="COLUMN", help="the answer is a JSON object of these")
    for sub in plan, init, inspect:
        _add_machine_flags(sub, required=sub is plan)
    for sub in init, inspect, evaluate, predict, export, report:
        sub.add_argument(
            "--overwrite", action="store_true", help="replace an existing output, even if it was edited"
        )
    return parser


def _add_machine_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    def gigabytes(text: str) -> float:
        if not 0 < (value := float(re.sub("(?i)g(i?b)?$", "", text))) <= 1e5:
            raise argparse.ArgumentTypeError("give a number above 0 and up to 100000")
        return value

    def count(text: str) -> int:
        if not 1 <= (value := int(text)) <= 10**5:
            raise argparse.ArgumentTypeError("give a number from 1 to 100000")
        return value

    card = "a card's memory" + ("" if required else ", to size the run for in place of this machine")
    parser.add_argument("--gpu", type=gigabytes, required=required, metavar="GB", help=card)
    parser.add_argument("--gpus", type=count, default=1, metavar="N", help="the number of cards (default: 1)")
    parser.add_argument(
        "--host", type=gigabytes, metavar="GB", help="their machine's memory (default: enough)"
    )


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns", action="append", metavar="MAP", help="as in prompt=Question,completion=Answer"
    )
    parser.add_argument(
        "--prompt", metavar="TEXT", help="a template over the columns, as in '{question}\\n{options}'"
    )
    parser.add_argument("--transform", metavar="NAME", help="your function for each row, as in prep.py:rows")
    parser.epilog = "Any other key of [data] can be given too, as in --data.encoding cp1250."


def _add_decoding_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", action="store_true", help="use the base model")
    parser.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="default: 512, or more for long answers"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy"
    )
    parser.add_argument(
        "--top-k", type=int, default=0, metavar="K", help="sample from the K likeliest tokens"
    )
    parser.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="sample from the likeliest tokens that add up to P",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for sampling (default: 0)")
    parser.add_argument(
        "--schema", nargs="?", const=True, metavar="FILE", help="a JSON schema to obey (alone: the run's own)"
    )


def _import_without_gc(name: str) -> ModuleType:
    """Import a module, and hide all objects so far from the garbage collector.

    The libraries' objects live as long as the process. Going through them would take about a second during
    the import, half a second at each full collection, and another second at the exit.
    """
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. Arguments that start with an option mean `train`."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0].startswith("--") and words[0] not in ("--help", "--version"):
        words.insert(0, "train")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy console cannot print all text
    parser = build_parser()
    args, extra = parser.parse_known_args(words or ["--help"])
    if getattr(args, "host", None) and not args.gpu:
        parser.error("--host needs --gpu")
    while args.command == "eval" and extra and extra[0][:1] != "-":  # argparse looks for none after a flag
        args.others.append(extra.pop(0))
    try:
        if getattr(args, "config", None) is not None:
            args.config_file, args.config = args.config, load_config(args.config, parse_overrides(extra))
        elif args.command in ("init", "predict", "eval"):
            args.settings = data_settings(args, extra)
        elif extra:
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        load = _import_without_gc if argv is None else importlib.import_module
        exit_code: int = load(f"looptrain.commands.{args.command}").run(args)
    except LooptrainError as error:
        if isinstance(error, InputError) and not is_main_process():
            # Let rank 0 print first: it usually has the same error, and the launcher then ends this rank.
            time.sleep(5)
        print(printable(f"error: {error}"), file=sys.stderr)
        return error.exit_code
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        print(
            printable(f"error: {error}. Free some disk space, and run the same command again."),
            file=sys.stderr,
        )
        return EXIT_FAILED
    except KeyboardInterrupt:
        return 130
    return exit_code


def data_settings(args: Namespace, other_words: list[str]) -> dict[str, Any]:
    """The settings from the flags of `init`, `predict` or `eval`. `other_words` has any `--data.KEY X`."""
    settings = parse_overrides(other_words)
    for key in settings:
        is_of_data = key.startswith("data.") and key.split(".")[1] not in ("path", "sources")
        # With on_policy = 1, `init --method distill` takes rows that have no answers.
        is_for_init = (args.command, key) == ("init", "method.on_policy")
        if not (is_of_data or is_for_init or (args.command == "eval" and key.startswith("judge."))):
            raise InputError(
                f"{args.command} does not take --{key}. It takes keys of [data], as in --data.encoding gbk."
            )
    for text in args.columns or ():
        settings["data.columns"] = settings.get("data.columns", {}) | _columns(text)
    for key in "prompt", "completion":
        if (template := getattr(args, key)) is not None:  # a shell passes \n as two characters
            settings[f"data.{key}"] = re.sub(r"\\(\\?)n", lambda found: "\\n" if found[1] else "\n", template)
    return settings | {
        f"data.{key}": value for key in ("transform", "fields") if (value := getattr(args, key))
    }


def _columns(text: str) -> dict[str, str]:
    """Read `a=b,c=d`. A column's name may hold commas and spaces."""
    pairs = [part.partition("=") for part in re.split(r"[,\s]\s*(?=\w+\s*=)", text.strip().rstrip(","))]
    if not all(field.strip().isidentifier() and equals for field, equals, _ in pairs):
        raise InputError(f"--columns {text} cannot be read. Write it as prompt=Question,completion=Answer.")
    return {field.strip(): column.strip() for field, _, column in pairs}
