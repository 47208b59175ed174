"""`torch.compile` without its compiler: Dynamo's tracing, guards and recompilations, and no Triton.

Dynamo reads a tensor's real device, so traced code that branches on it takes the CPU's branch.
"""

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from tests.simulated_gpu.calls import Calls, simulated
from tests.simulated_gpu.state import CUDA


def traced(function):
    """For `torch.compile(function)`."""
    skipped = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(Calls.__torch_function__.__code__, skipped)  # what it calls is not the program's
    compiled = torch.compile(function, backend=_on_the_card)

    def call(*args, **kwargs):
        with torch.compiler.set_stance("default"):
            return compiled(*args, **kwargs)

    return call


def _on_the_card(traced_module, inputs):
    """Runs the traced operators as they are, with the card for each device that a tensor told them."""

    def replaced(value):
        return CUDA if isinstance(value, torch.device) and value.type == "cpu" else value

    for module in traced_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), replaced)
            module.recompile()
    return simulated(traced_module)
