"""Standing in for the convolution and scan functions of a hybrid's module in Transformers.

There is no interface for these, as there is for attention. But every hybrid calls functions of the same few
names from its own module.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

from torch import nn

Functions = Mapping[tuple[ModuleType, str], Callable[..., Any]]  # by the module and the name that they have
_NAMES = r"causal_conv1d_(fn|update)|\w+_delta_(rule|attention)|mamba\w+(scan|update|combined|inner_fn)"


def own_functions(model: nn.Module) -> Functions:
    """Those that the model's recurrent layers call. Each uses a package's GPU kernel, if one is installed."""
    mixers = (each for each in model.modules() if any(isinstance(c, nn.Conv1d) for c in each.children()))
    sources = {sys.modules[type(mixer).__module__] for mixer in mixers}
    return {
        (source, name): function
        for source in sources
        for name, function in vars(source).items()
        if re.fullmatch(_NAMES, name) and callable(function)
    }


def in_plain_pytorch(functions: Functions) -> Functions:
    return {place: inspect.unwrap(function) for place, function in functions.items()}


def without_gpu_kernels(model: nn.Module) -> AbstractContextManager[None]:
    """For a model on the CPU. Older Transformers would call an installed GPU kernel there too."""
    return swapped(in_plain_pytorch(own_functions(model)))


@contextmanager
def swapped(functions: Functions) -> Iterator[None]:
    before = {place: getattr(*place) for place in functions}
    try:
        for place, function in functions.items():
            setattr(*place, function)
        yield
    finally:
        for place, function in before.items():
            setattr(*place, function)
