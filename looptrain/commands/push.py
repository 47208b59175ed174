"""`looptrain push RUN --repo USER/NAME`: upload a run's result, and print its address."""

from argparse import Namespace

from looptrain.checkpoint.as_result import open_result
from looptrain.export.hub import push


def run(args: Namespace) -> int:
    print(push(open_result(args.run), args.repo, public=args.public))
    return 0
