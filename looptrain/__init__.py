"""Fine-tune language models from one TOML file.

The names in `__all__` are the public API. Every sub-module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from looptrain.config.schema import Config
from looptrain.errors import InputError, LooptrainError
from looptrain.runs.stored import load_config
from looptrain.storage.tables import build_config

if TYPE_CHECKING:
    from looptrain.api import TrainResult, train
    from looptrain.methods.loss import Loss
    from looptrain.methods.method import Method
    from looptrain.methods.metric import Metric
    from looptrain.methods.pairs import PairMethod
    from looptrain.trained_model import Evaluation, TrainedModel, load

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Evaluation",
    "InputError",
    "LooptrainError",
    "Loss",
    "Method",
    "Metric",
    "PairMethod",
    "TrainResult",
    "TrainedModel",
    "build_config",
    "load",
    "load_config",
    "train",
]

# These modules import torch, which `--help` and a config error must not wait for.
_IMPORTED_ON_USE = {
    "api": ("TrainResult", "train"),
    "methods.loss": ("Loss",),
    "methods.method": ("Method",),
    "methods.metric": ("Metric",),
    "methods.pairs": ("PairMethod",),
    "trained_model": ("Evaluation", "TrainedModel", "load"),
}


def __getattr__(name: str) -> Any:
    for module, names in _IMPORTED_ON_USE.items():
        if name in names:
            return getattr(importlib.import_module(f"looptrain.{module}"), name)
    raise AttributeError(f"module 'looptrain' has no attribute {name!r}")
