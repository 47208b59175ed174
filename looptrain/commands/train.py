"""`looptrain train`, the default command: train, or continue, the run that a config describes."""

from argparse import Namespace

import psutil

from looptrain.api import train_since
from looptrain.errors import EXIT_STOPPED
from looptrain.runtime.launcher import launcher
from looptrain.runtime.processes import destroy_process_group
from looptrain.terminal import say


def run(args: Namespace) -> int:
    # `train.time_limit` counts from the start of the process, so it includes the imports.
    result = train_since(args.config, psutil.Process().create_time(), owns_process=True)
    destroy_process_group()
    if result.status == "finished":
        return 0
    if launcher():
        say(f"The launcher may report exit code {EXIT_STOPPED} as a failure. It only means a stop.")
    return EXIT_STOPPED
