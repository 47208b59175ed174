"""The gated delta rule along a tree, by flash-linear-attention's kernel for rows of varying lengths.

The tree is cut at every fork. The runs between forks go to the kernel a level at a time, each starting from
the final state of the run above it.
"""

import importlib
import importlib.util
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from looptrain.kernels.recurrence.chunks import Rearrangement
from looptrain.kernels.tree_scope import as_key, on_device, shape_of


def suits_fla(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32


def has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


class _Level(NamedTuple):
    tokens: int
    bounds: Tensor  # where each run starts among the level's tokens, and where the last one ends
    parents: Tensor  # for each run, the index of the run that it continues in the level before


def fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, normalize: bool, tree: Tensor
) -> Tensor:
    """`log_decay` and `beta` are [tokens, heads], and the others [tokens, heads, width]."""
    kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    by_level, levels = _plan(as_key(tree), value.device)
    query, key = (each.repeat_interleave(value.shape[1] // each.shape[1], 1) for each in (query, key))
    sizes = [level.tokens for level in levels]
    parts = [by_level(each)[None].split(sizes, 1) for each in (query, key, value, log_decay, beta)]
    outputs, states = [], None
    for level, q, k, v, g, b in zip(levels, *parts, strict=True):
        output, states = kernel(
            q,
            k,
            v,
            g=g,
            beta=b,
            initial_state=None if states is None else states.index_select(0, level.parents),
            output_final_state=level is not levels[-1],
            use_qk_l2norm_in_kernel=normalize,
            cu_seqlens=level.bounds,
        )
        outputs.append(output[0])
    return by_level.inverse(torch.cat(outputs))


@lru_cache(maxsize=2)
def _plan(tree: bytes, device: torch.device) -> tuple[Rearrangement, list[_Level]]:
    shape = shape_of(tree)
    parents, count = shape.parents(), len(shape.positions)
    children = np.bincount(parents + 1, minlength=count + 1)[parents + 1]  # of each node's parent
    starts = np.flatnonzero((parents < 0) | (children > 1))
    lengths, above = np.diff(np.r_[starts, count]), np.searchsorted(starts, parents[starts], side="right") - 1
    levels, order = [], []
    before = np.array([-1])
    while len(runs := np.flatnonzero(np.isin(above, before))):
        arrays = np.r_[0, lengths[runs].cumsum()], np.searchsorted(before, above[runs])
        bounds, continued = (on_device(each, device) for each in arrays)
        levels.append(_Level(int(lengths[runs].sum()), bounds, continued))
        order += [np.arange(starts[run], starts[run] + lengths[run]) for run in runs]
        before = runs
    return Rearrangement.of(np.concatenate(order), count, device), levels
