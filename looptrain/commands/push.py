"""`looptrain push RUN --repo USER/NAME`: upload a run's result, and print its address."""

from argparse import Namespace

from looptrain.export.hub import push
from looptrain.runtime.run_folder import RunFolder


def run(args: Namespace) -> int:
    print(push(RunFolder.existing(args.run), args.repo, public=args.public))
    return 0
