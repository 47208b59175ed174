"""Training methods: what a step's loss is.

Each takes the policy and a batch. It gives a loss to differentiate, and metrics to log.
"""

from collections.abc import Callable

from looptrain.methods.method import Method
from looptrain.methods.sft import SupervisedTuning

METHODS: dict[str, Callable[[], Method]] = {"sft": SupervisedTuning}
