"""Trains each config that is named until SIGKILL ends it in step 4, and prints its exit code."""

import os
import sys

# Imported before the forks, so that the runs share the time that it takes.
import transformers.models.llama.modeling_llama  # noqa: F401

import looptrain.api
from tests import faults

if __name__ == "__main__":
    for file in sys.argv[1:]:
        if not os.fork():
            with faults.signalled(4, name="SIGKILL"):
                looptrain.train(looptrain.load_config(file))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
