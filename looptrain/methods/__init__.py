"""Training methods: what a step's loss is.

Each takes the policy and a batch. It gives a loss to differentiate, and metrics to log.
"""

from collections.abc import Callable

from looptrain.methods.context import Context
from looptrain.methods.distill import Distillation
from looptrain.methods.dpo import Dpo, Ipo
from looptrain.methods.grpo import Grpo
from looptrain.methods.kto import Kto
from looptrain.methods.method import Method
from looptrain.methods.orpo import Orpo
from looptrain.methods.sft import SupervisedTuning
from looptrain.methods.simpo import Simpo

METHODS: dict[str, Callable[[Context], Method]] = {
    "sft": lambda _: SupervisedTuning(),
    "dpo": Dpo,
    "ipo": Ipo,
    "simpo": Simpo,
    "orpo": Orpo,
    "kto": Kto,
    "distill": Distillation,
    "grpo": Grpo,
}
