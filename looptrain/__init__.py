"""Fine-tune language models from one TOML file.

The names in `__all__` are the public API. Every sub-module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from looptrain.config.schema import Config
from looptrain.errors import InputError, LooptrainError
from looptrain.runs.folder import load_config
from looptrain.storage.tables import build_config

if TYPE_CHECKING:
    from looptrain.api import TrainResult, train
    from looptrain.trained_model import Evaluation, TrainedModel, load

__all__ = [
    "Config",
    "Evaluation",
    "InputError",
    "LooptrainError",
    "TrainResult",
    "TrainedModel",
    "build_config",
    "load",
    "load_config",
    "train",
]


def __getattr__(name: str) -> Any:
    # These import torch, which `--help` and a config error must not wait for.
    if name in ("TrainResult", "train"):
        return getattr(importlib.import_module("looptrain.api"), name)
    if name in ("Evaluation", "TrainedModel", "load"):
        return getattr(importlib.import_module("looptrain.trained_model"), name)
    raise AttributeError(f"module 'looptrain' has no attribute {name!r}")
