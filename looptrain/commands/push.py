"""`looptrain push RUN --repo USER/NAME`: upload a run's result, and print its address."""

from argparse import Namespace

from looptrain.errors import InputError
from looptrain.export.hub import push
from looptrain.runs.checkpoints.as_result import open_result
from looptrain.runs.stored import StoredRun


def run(args: Namespace) -> int:
    stored = open_result(args.run, args.trust_code)
    stored.require_final()
    summary = StoredRun(stored.path).summary  # its verdict applies only to the step that became final/
    is_worse = summary.got_worse and summary.final_step == stored.summary.final_step
    if is_worse and not args.allow_worse:
        raise InputError(
            f"The model of {stored.name} got worse in training, so nothing was pushed. See "
            f"{stored.report}. To push it anyway, add --allow-worse."
        )
    print(push(stored, args.repo, args.format, public=args.public, prompt_text=args.prompt_text))
    return 0
