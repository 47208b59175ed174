"""A causal convolution in which each node reads its ancestors, and not the nodes that precede it."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.kernels.rows import Rearrangement
from looptrain.kernels.tree_scope import as_key, shape_of


def tree_convolution(
    states: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, tree: Tensor
) -> Tensor:
    """Convolve [tokens, channels] by a weight of [channels, taps], each channel by itself.

    Each chain gets copies of its last ancestors in front of it. An ordinary convolution is then right.
    """
    reach = (weight.shape[1] - 1) * dilation
    sources, blanks, to_nodes = _plan(as_key(tree), reach, states.device)
    spread = states.index_select(0, sources).index_fill_(0, blanks, 0)
    # As an image one pixel high with its channels last, which is the order that the states have in memory.
    image, kernel = spread[None, None].permute(0, 3, 1, 2), weight[:, None, None]
    output = F.conv2d(image, kernel, bias, dilation=(1, dilation), groups=len(weight))
    return to_nodes(output.permute(0, 2, 3, 1).flatten(0, 2))


@lru_cache(maxsize=2)
def _plan(tree: bytes, reach: int, device: torch.device) -> tuple[Tensor, Tensor, Rearrangement]:
    """The node for each row of the convolution's input, the rows before a root, and each node's output."""
    shape = shape_of(tree)
    parents = np.r_[shape.parents(), -1]  # so that the parent of -1 is -1
    sources, outputs = [], []
    for number, chain in enumerate(shape.chains()):
        ancestors = [chain.start]
        for _ in range(reach):
            ancestors.append(parents[ancestors[-1]])
        nodes = np.arange(chain.start, chain.stop)
        sources += [np.array(ancestors[:0:-1], np.int64), nodes]
        outputs.append(nodes + number * reach)
    rows = np.concatenate(sources)
    copied, blanks = (
        to_device(torch.from_numpy(each), device) for each in (rows.clip(0), np.flatnonzero(rows < 0))
    )
    return copied, blanks, Rearrangement.of(np.concatenate(outputs), len(rows) - reach, device)
