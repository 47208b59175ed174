"""Lends the CPU the operators that only CUDA has. This works without the rest of the simulator."""

from contextlib import contextmanager
from functools import partial

import torch

from tests.simulated_gpu import efficient, flash, norm
from tests.simulated_gpu.state import CARDS, card, counts

KERNELS = {
    "_flash_attention_forward": flash.forward,
    "_flash_attention_backward": flash.backward,
    "_efficient_attention_forward": efficient.forward,
    "_efficient_attention_backward": efficient.backward,
    "_fused_rms_norm": norm.forward,
    "_fused_rms_norm_backward": norm.backward,
}


def _run(kernel, *args, **kwargs):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        return kernel(*args, **kwargs)


@contextmanager
def cpu_kernels(name="h100"):
    """Meanwhile CPU tensors can go through these operators, by that card's rules. Yields the live counts."""
    library, before = torch.library.Library("aten", "IMPL"), card.capability
    card.capability = CARDS[name][0]
    try:
        for operator, kernel in KERNELS.items():
            library.impl(operator, partial(_run, kernel), "CPU")
        yield counts
    finally:
        library._destroy()
        card.capability = before
