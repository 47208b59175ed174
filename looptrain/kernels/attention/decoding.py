"""Attention from one new token of each row to the keys in the sampler's cache.

How many keys a row has is a tensor on the device, so that a CUDA graph serves every length.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from looptrain.kernels.attention.blocks import KernelOptions
from looptrain.kernels.attention.varlen import VARLEN_KERNELS, Efficient, Flash
from looptrain.kernels.linear import product_in_fp32


@dataclass
class Lengths:
    """The number of keys that each row has in one decode step. Its masks and offsets serve all layers."""

    counts: Tensor
    bound: int  # no count is larger
    _calls: dict[tuple[object, ...], Flash | Efficient] = field(default_factory=dict)

    @cached_property
    def mask(self) -> Tensor:
        """To be added to scores of [rows, heads, queries, bound]."""
        is_unused = torch.arange(self.bound, device=self.counts.device) >= self.counts[:, None, None, None]
        return torch.zeros_like(is_unused, dtype=torch.float32).masked_fill_(is_unused, -torch.inf)

    def call(self, kernel: str, heads: int, queries: int, columns: int) -> Flash | Efficient:
        """One attention sequence for each row and key head, with that head's query heads as queries."""
        if (key := (kernel, heads, queries, columns)) not in self._calls:
            counts = self.counts.int().repeat_interleave(heads)
            numbers = torch.arange(len(counts) + 1, dtype=torch.int32, device=counts.device)
            bounds = numbers * queries, numbers * columns, queries, columns
            self._calls[key] = VARLEN_KERNELS[kernel](len(counts) * queries, slice(None), bounds, 0, counts)
        return self._calls[key]


class Cached(NamedTuple):
    """Keys and values as [rows, heads, columns, width]. Those that all rows share are a single row."""

    keys: Tensor
    values: Tensor
    lengths: Lengths


def attend_to_cache(
    query: Tensor,
    own: Cached,
    shared: Cached | None,
    kernel: str,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Attend from queries of [rows, heads, width]. The keys that all rows share are read only once."""
    grouped = query.unflatten(1, (own.keys.shape[1], -1))
    sinks = None if sinks is None else sinks.float().view(grouped.shape[1:3])
    with torch.autocast(query.device.type, enabled=False):
        if kernel in VARLEN_KERNELS:
            output = _by_kernel(grouped, own, shared, kernel, scale, sinks)
        else:
            output = _by_products(grouped, own, shared, scale, softcap, sinks)
    return output.flatten(1, 2).to(query.dtype)


def _by_kernel(
    query: Tensor, own: Cached, shared: Cached | None, kernel: str, scale: float, sinks: Tensor | None
) -> Tensor:
    def attend(query: Tensor, cached: Cached) -> tuple[Tensor, Tensor]:
        call = cached.lengths.call(kernel, query.shape[1], query.shape[2], cached.keys.shape[2])
        qkv = [each.reshape(-1, 1, each.shape[3]) for each in (query, cached.keys, cached.values)]
        output, log_sum_exp = call.forward(qkv, KernelOptions(scale))
        return output.view(*query.shape[:3], -1), log_sum_exp.view(*query.shape[:3], 1)

    # To merge two softmaxes, weight each output by its share of the summed denominators.
    output, log_sum_exp = attend(query.contiguous(), own)
    if shared:
        other, other_log_sum = (_by_row(each, len(query)) for each in attend(_as_one_row(query), shared))
        output = torch.lerp(output.float(), other.float(), (other_log_sum - log_sum_exp).sigmoid())
        log_sum_exp = log_sum_exp if sinks is None else torch.logaddexp(log_sum_exp, other_log_sum)
    return output if sinks is None else output * (log_sum_exp - sinks[..., None]).sigmoid()


def _by_products(
    query: Tensor, own: Cached, shared: Cached | None, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    def scores_of(query: Tensor, cached: Cached) -> Tensor:
        keys = cached.keys[:, :, : cached.lengths.bound]
        scores = product_in_fp32(query.flatten(0, 1), keys.flatten(0, 1), scale / (softcap or 1))
        scores = scores.tanh_().mul_(softcap) if softcap else scores
        return scores.unflatten(0, query.shape[:2]).add_(cached.lengths.mask)

    rows, scores = len(query), [scores_of(query, own)]
    if shared:
        scores.append(_by_row(scores_of(_as_one_row(query), shared), rows))
    if sinks is not None:
        scores.append(sinks[..., None].expand(rows, -1, -1, -1))
    weights = torch.cat(scores, -1).softmax(-1).to(query.dtype).split([each.shape[3] for each in scores], -1)
    output = weights[0] @ own.values[:, :, : own.lengths.bound]
    if shared:
        output += _by_row(_as_one_row(weights[1]) @ shared.values[:, :, : shared.lengths.bound], rows)
    return output


def _as_one_row(states: Tensor) -> Tensor:
    """From [rows, heads, group, width] to [1, heads, rows * group, width]."""
    return states.transpose(0, 1).flatten(1, 2).contiguous()[None]


def _by_row(states: Tensor, rows: int) -> Tensor:
    """The reverse of `_as_one_row`."""
    return states[0].unflatten(1, (rows, -1)).transpose(0, 1)
