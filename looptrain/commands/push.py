"""`looptrain push RUN --repo USER/NAME`: upload a run's result, and print its address."""

from argparse import Namespace

from looptrain.errors import InputError
from looptrain.export.hub import push
from looptrain.runs.checkpoints.as_result import open_result
from looptrain.runs.stored import StoredRun


def run(args: Namespace) -> int:
    folder = open_result(args.run, args.trust_code)
    folder.require_final()
    summary = StoredRun(folder.path).summary  # the verdict is on one step, and on no other checkpoint
    is_worse = summary.got_worse and summary.final_step == folder.summary.final_step
    if is_worse and not args.allow_worse:
        raise InputError(
            f"The model of {folder.name} got worse in training, so nothing was pushed. See "
            f"{folder.report}. To push it all the same, add --allow-worse."
        )
    print(push(folder, args.repo, args.format, public=args.public, prompt_text=args.prompt_text))
    return 0
