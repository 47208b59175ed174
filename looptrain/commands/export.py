"""`looptrain export RUN --format FORMAT`: write the model for other programs, and print its folder."""

from argparse import Namespace

from looptrain.errors import InputError
from looptrain.runs.stored import StoredRun
from looptrain.terminal import printable


def run(args: Namespace) -> int:
    StoredRun.existing(args.run)
    if args.type and args.format == "merged":
        raise InputError("--type is for gguf and ollama. A merged model is always 16-bit: leave it out.")
    if args.name and args.format != "ollama":
        raise InputError("--name is for --format ollama. Name the folder with --out.")

    from looptrain.trained_model import load  # torch is slow to import, so bad flags fail first

    written = load(args.run, trust_code=args.trust_code).export(
        args.format, args.out, gguf_type=args.type, ollama_name=args.name, overwrite=args.overwrite
    )
    print(printable(str(written)))
    return 0
