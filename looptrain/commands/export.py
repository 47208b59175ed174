"""`looptrain export RUN --format FORMAT`: write the model for other programs, and print its folder."""

from argparse import Namespace
from pathlib import Path

from looptrain.errors import InputError
from looptrain.runtime.run_folder import RunFolder
from looptrain.storage.locks import locked_folder


def run(args: Namespace) -> int:
    folder = RunFolder.existing(args.run)
    if args.type and args.format == "merged":
        raise InputError("--type is for gguf and ollama. A merged model is always 16-bit: leave it out.")
    if args.name and args.format != "ollama":
        raise InputError("--name is for --format ollama. Name the folder with --out.")

    from looptrain.export.formats import export_run  # torch is slow to import, so bad flags fail first

    out = Path(args.out).expanduser() if args.out else None
    with locked_folder(folder.path):
        print(export_run(folder, args.format, out, gguf_type=args.type, ollama_name=args.name))
    return 0
