"""The activations of gated MLPs, each with the kernel for its gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # takes the output's gradient, and the input


SILU = Activation(F.silu, torch.ops.aten.silu_backward)
GELU = Activation(
    partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")
)
ACTIVATIONS = {"SiLU": SILU, "SiLUActivation": SILU, "GELUTanh": GELU}  # by the name of the module's class


def activation_of(mlp: Any) -> Activation:
    return ACTIVATIONS[type(mlp.act_fn).__name__]
