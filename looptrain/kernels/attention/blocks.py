"""Tree attention on any device: each block of queries attends to the keys that it may see, under a mask.

States are [tokens, heads, width].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looptrain.batching.tree import TreeShape
from looptrain.kernels.linear import product_in_fp32
from looptrain.kernels.tree_scope import on_device

BLOCK_QUERIES = {"cpu": 176, "mps": 256, "cuda": 1024}
_KEY_MULTIPLE = 32  # a CPU's bf16 softmax is twice as fast when the row length is a multiple of this
_KEPT_MASK_BYTES = 2**26  # masks are cached up to this total; further ones are rebuilt for each layer
KEPT_PROBABILITIES = 256  # the probabilities that are saved for each token and head, on average
Qkv = Sequence[Tensor]  # the queries, keys and values


class KernelOptions(NamedTuple):
    scale: float
    dropout: float = 0.0
    softcap: float = 0.0
    seed: int = 0  # for dropout's mask, so that backward can draw the same one
    has_sinks: bool = False  # then forward must return the log-sum-exp, and backward must use it
    kept: Tensor | None = None  # from `space_for_probabilities`


def space_for_probabilities(query: Tensor, softcap: float, has_sinks: bool) -> Tensor:
    """Where forward leaves probabilities for backward. It is empty unless the scores are slow to compute."""
    is_worth_it = query.is_cpu and query.dtype == torch.bfloat16 and not (softcap or has_sinks)
    return query.new_empty(query.shape[0] * KEPT_PROBABILITIES if is_worth_it else 0, query.shape[1])


@dataclass
class Block:
    """Neighbouring nodes that attend by matrix products. Only this kernel supports soft caps and dropout."""

    number: int
    queries: int  # how many it has
    keys: Tensor  # the first query's ancestors, the block itself, any nodes ahead, and padding
    query_places: Tensor  # as [4, nodes]: each one's index, position, subtree end and `ahead`
    key_places: Tensor  # the same for the keys that the mask covers, without the padding
    padding: int  # this many keys at the end only round the count up
    window: int
    kept: slice | None  # its part of the space for probabilities, if they fit
    mask: Tensor | None = None

    def forward(self, qkv: Qkv, options: KernelOptions) -> tuple[Tensor, Tensor]:
        """The output, and the scores' log-sum-exp as [heads, tokens] if there are sinks."""
        query, key, value = _by_key_head(qkv, qkv[1].shape[1])
        scores, _ = self._scores(query, key, options)
        log_sum_exp = scores.logsumexp(-1) if options.has_sinks else scores.new_zeros(scores.shape[:2])
        weights, kept = scores.softmax(-1), self._kept_weights(options, len(key))
        weights = weights.to(value.dtype) if kept is None else kept.copy_(weights)
        if options.dropout:
            weights = weights * _dropout_mask(weights, options.dropout, options.seed + self.number)
        return self._by_token(weights.bmm(value)).to(qkv[0].dtype), log_sum_exp.view(-1, self.queries)

    def backward(
        self, grad: Tensor, output: Tensor, log_sum_exp: Tensor, qkv: Qkv, options: KernelOptions
    ) -> Any:
        """The gradients of the queries, keys and values."""
        grad, query, key, value = _by_key_head([grad, *qkv], qkv[1].shape[1])
        weights, capped = self._kept_weights(options, len(key)), None
        if weights is None:
            scores, capped = self._scores(query, key, options)
            if options.has_sinks:
                weights = scores.sub_(log_sum_exp.reshape(len(key), -1, 1)).exp_().to(value.dtype)
            else:
                weights = scores.softmax(-1).to(value.dtype)
        after_dropout, grad_weights = weights, grad.bmm(value.mT)
        if options.dropout:
            keep = _dropout_mask(weights, options.dropout, options.seed + self.number)
            after_dropout, grad_weights = weights * keep, grad_weights.mul_(keep)
        grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
        if capped is not None:
            grad_scores *= 1 - capped.square()
        return (
            self._by_token(grad_scores.bmm(key).mul_(options.scale)),
            grad_scores.mT.bmm(query).mul_(options.scale).transpose(0, 1),
            after_dropout.mT.bmm(grad).transpose(0, 1),
        )

    def get_mask(self) -> Tensor:
        """To be added to the last scores of each query."""
        if self.mask is not None:
            return self.mask
        query, query_position, _, ahead = self.query_places[:, :, None]
        key, key_position, subtree_end, _ = self.key_places
        is_seen = (key <= query + ahead) & (query < subtree_end)
        if self.window:
            is_seen &= key_position > query_position - self.window
        mask = torch.full((self.queries, len(key) + self.padding), -torch.inf, device=key.device)
        mask[:, : len(key)].masked_fill_(is_seen, 0)
        return mask

    def _scores(self, query: Tensor, key: Tensor, options: KernelOptions) -> tuple[Tensor, Any]:
        """The masked scores in fp32; and, under a soft cap, the tanh that its derivative needs."""
        scores, capped = product_in_fp32(query, key, options.scale / (options.softcap or 1)), None
        if options.softcap:
            capped = scores.tanh_()
            scores = capped * options.softcap
        mask = self.get_mask()
        scores.view(-1, self.queries, scores.shape[2])[..., -mask.shape[1] :].add_(mask)
        return scores, capped

    def _kept_weights(self, options: KernelOptions, key_heads: int) -> Tensor | None:
        if self.kept is None or options.kept is None or not len(options.kept):
            return None
        return options.kept[self.kept].view(key_heads, -1, len(self.keys))

    def _by_token(self, states: Tensor) -> Tensor:
        """The reverse of `_by_key_head`, for the queries."""
        return states.view(-1, self.queries, states.shape[2]).transpose(0, 1)


class FusedCpuBlock(Block):
    """A block that runs the kernel behind SDPA on a CPU, in fp32. Its mask covers every key."""

    def forward(self, qkv: Qkv, options: KernelOptions) -> tuple[Tensor, Tensor]:
        output, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_as_batch, qkv), attn_mask=self.get_mask(), scale=options.scale
        )
        return output[0].transpose(0, 1).to(qkv[0].dtype), log_sum_exp[0].contiguous()

    def backward(
        self, grad: Tensor, output: Tensor, log_sum_exp: Tensor, qkv: Qkv, options: KernelOptions
    ) -> Any:
        tensors = *map(_as_batch, (grad, *qkv, output)), log_sum_exp[None]
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, False, attn_mask=self.get_mask(), scale=options.scale
        )
        return [each[0].transpose(0, 1) for each in gradients]


class SdpaBlock(Block):
    """A block that runs SDPA, for MPS and for a GPU without varlen kernels. Its mask covers every key."""

    def forward(self, qkv: Qkv, options: KernelOptions) -> tuple[Tensor, Tensor]:
        query, key, value = (each.transpose(0, 1)[None] for each in qkv)
        # SDPA cannot take a mask and grouped heads together, so the keys are repeated.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        mask = self.get_mask().to(query.dtype)
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=options.scale)
        return output[0].transpose(0, 1), query.new_zeros(query.shape[1:3], dtype=torch.float32)

    def backward(
        self, grad: Tensor, output: Tensor, log_sum_exp: Tensor, qkv: Qkv, options: KernelOptions
    ) -> Any:
        # Autograd does not record inside a custom operator, but `torch.func` does.
        return torch.func.vjp(lambda *states: self.forward(states, options)[0], *qkv)[1](grad)


_KINDS = {"matmul": Block, "fused_cpu": FusedCpuBlock, "sdpa": SdpaBlock}


def _as_batch(states: Tensor) -> Tensor:
    return states.float().transpose(0, 1)[None]


def blocks_for(
    shape: TreeShape, chains: list[slice], window: int, device: torch.device, kernel: str
) -> list[Block]:
    """Cut these chains of the tree into blocks. To save memory, few keep their mask or probabilities."""
    places = np.stack([np.arange(len(shape.positions)), shape.positions, shape.subtree_ends, shape.ahead])
    space = KEPT_PROBABILITIES * sum(chain.stop - chain.start for chain in chains)
    kind, blocks, used_space, mask_bytes = _KINDS[kernel], [], 0, 0
    for number, nodes in enumerate(_cut(chains, BLOCK_QUERIES[device.type])):
        queries, keys = nodes.stop - nodes.start, shape.keys(nodes, window)
        padding = -len(keys) % _KEY_MULTIPLE
        kept, size = None, queries * (len(keys) + padding)
        if used_space + size <= space:
            kept, used_space = slice(used_space, used_space + size), used_space + size

        seen_by_all = (keys < nodes.start) & (shape.subtree_ends[keys] >= nodes.stop)
        if window:
            seen_by_all &= shape.positions[keys] > shape.positions[nodes].max() - window
        masked = keys[seen_by_all.argmin() :] if kind is Block else keys
        arrays = np.pad(keys, (0, padding)), places[:, nodes], places[:, masked]
        indices, query_places, key_places = (on_device(each.copy(), device) for each in arrays)
        blocks.append(kind(number, queries, indices, query_places, key_places, padding, window, kept))
        if (mask_bytes := mask_bytes + 4 * queries * (len(masked) + padding)) <= _KEPT_MASK_BYTES:
            blocks[-1].mask = blocks[-1].get_mask()
    return blocks


def _cut(chains: list[slice], size: int) -> list[slice]:
    """Blocks of at most `size` nodes. They end where chains do if they can, which masks least."""
    blocks: list[slice] = []
    for chain in chains:
        if blocks and blocks[-1].stop == chain.start and chain.stop - blocks[-1].start <= size:
            blocks[-1] = slice(blocks[-1].start, chain.stop)
            continue
        length = chain.stop - chain.start
        parts = -(-length // size)
        bounds = [chain.start + length * part // parts for part in range(parts + 1)]
        blocks += [slice(start, stop) for start, stop in pairwise(bounds)]
    return blocks


def _by_key_head(states: Sequence[Tensor], key_heads: int) -> list[Tensor]:
    """One matrix for each key head, in which the query heads that share it are stacked."""
    if states[0].is_cpu and states[0].dtype == torch.float16:  # a CPU is faster in fp32
        states = [each.float() for each in states]
    return [each.transpose(0, 1).reshape(key_heads, -1, each.shape[2]) for each in states]


def _dropout_mask(like: Tensor, rate: float, seed: int) -> Tensor:
    """A mask to multiply by: 0 for a dropped value, and 1 / (1 - rate) for the others.

    It comes from a seed, so that backward can make it again and need not save it.
    """
    if like.device.type == "cpu":
        # PyTorch's CPU generator is slow. NumPy's gives four 16-bit values with each draw.
        bits = np.random.SFC64(seed).random_raw(like.numel() // 4 + 1).view(np.uint16)[: like.numel()]
        kept = torch.from_numpy((bits >= round(rate * 2**16)).view(np.uint8)).view(like.shape)
    else:
        generator = torch.Generator(like.device).manual_seed(seed)
        kept = torch.rand(like.shape, generator=generator, device=like.device) >= rate
    return kept.to(like.dtype).mul_(1 / (1 - rate))
