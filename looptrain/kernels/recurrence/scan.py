"""Linear attention with a decaying state, along a tree, in plain PyTorch.

A node's state is its parent's, decayed, plus the outer product of its key and what it writes. Its output is
its query times that state. Mamba-2 writes the value. The delta rule writes beta times the part of the value
that the decayed state does not already give for the key.

Within a chunk this is attention under a mask of ancestors. Only the chunks' entry states are ever formed.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from looptrain.batching.tree import Indices
from looptrain.kernels.decode_cache import Continuation, DecodeCache
from looptrain.kernels.recurrence import chunks as chunking
from looptrain.kernels.recurrence.chunks import Chunks, Level
from looptrain.kernels.tree_scope import as_key


def tree_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    tree: Tensor,
    nodes: Indices | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the state at each of `nodes` as [nodes, heads, key width, value width].

    States are [tokens, heads, width]; `log_decay` and the delta rule's `beta` are [tokens, heads].
    """
    chunks = chunking.chunks_of(as_key(tree), chunking.CHUNK_NODES, value.device)
    # fp16 could overflow here. Decays, states and the delta rule's inverse are in fp32 in any case.
    dtype = value.dtype if value.dtype in (torch.bfloat16, torch.float64) else torch.float32
    exact = torch.promote_types(dtype, torch.float32)
    with torch.autocast(value.device.type, enabled=False):
        queries, keys, values = (chunks.gather(each.to(dtype)) for each in (query, key, value))
        if (group := values.shape[1] // keys.shape[1]) > 1:
            queries, keys = (each.repeat_interleave(group, 1) for each in (queries, keys))
        from_entry, between = _decays(chunks.gather(log_decay.to(exact)[..., None]), chunks)
        scores = ((queries @ keys.mT) * between).to(dtype)
        correction = None
        if beta is not None:
            correction = _delta_correction(keys, chunks.gather(beta.to(exact)[..., None]), between).to(dtype)
        count, located = (0, []) if nodes is None else (len(nodes), chunks.locate(nodes))
        states = value.new_empty(count, value.shape[1], key.shape[2], value.shape[2], dtype=exact)
        outputs = []
        by_level = _by_level(chunks.levels, queries, keys, values, scores, from_entry, between, correction)
        for depth, (output, of_level) in enumerate(by_level):
            outputs.append(output)
            if located and located[depth][1].count:
                indices, level = located[depth]
                states[indices] = _entry_states(level, *of_level).to(exact)
        return chunks.scatter(torch.cat(outputs)).to(value.dtype), states


def cached_scan(cache: DecodeCache, tree: Tensor, *inputs: Any) -> Tensor:
    """`tree_scan` during generation. A row's state is [heads, key width, value width] in fp32."""
    query, key, value, log_decay, beta = inputs
    if cache.is_prefill:
        whole: Any = [None if each is None else cache.with_prefix(each) for each in inputs]
        output, states = tree_scan(*whole, tree, cache.prompt_ends)  # type: ignore[call-arg]
        cache.keep_states(states.float())
        return output[cache.skipped :]
    state = cache.states(prefixes=sum(each is not None for each in inputs))
    if cache.continuation:
        return _continued_scan(cache.continuation, state, *inputs)
    group = value.shape[1] // key.shape[1]
    query, key = (each.float().repeat_interleave(group, 1)[:, :, None] for each in (query, key))
    with torch.autocast(value.device.type, enabled=False):
        state.mul_(log_decay.float().exp()[..., None, None])
        written = value.float()[:, :, None]
        if beta is not None:
            written = (written - key @ state) * beta[..., None, None]
        return (query @ state.addcmul_(key.mT, written))[:, :, 0].to(value.dtype)


def _continued_scan(continuation: Continuation, state: Tensor, *inputs: Any) -> Tensor:
    """Scan on from each row's state, and update it.

    A scan starts from zero. So each row begins with made-up tokens that write its state, a line at a time:
    their keys are the unit vectors, and nothing decays.
    """
    _, key, value, _, _ = inputs
    rows, heads, width, _ = state.shape
    units = torch.eye(width, device=state.device)[None, :, None].expand(rows, -1, key.shape[1], -1)
    zeros, chains = state.new_zeros(rows, width, heads), continuation.chains(width)
    leading = units, units, state.transpose(1, 2), zeros, zeros + 1
    whole: Any = [
        None if each is None else chains.joined(first.flatten(0, 1), each.float())
        for first, each in zip(leading, inputs, strict=True)
    ]
    output, states = tree_scan(*whole, chains.tree, chains.ends)  # type: ignore[call-arg]
    state.copy_(states)
    return output[chains.new].to(value.dtype)


def _decays(log_decay: Tensor, chunks: Chunks) -> tuple[Tensor, Tensor]:
    """The decay from a chunk's entry to each node, and from each ancestor in the chunk to each node."""
    summed = (chunks.reaches * log_decay.mT).sum(-1, keepdim=True)  # a matrix product might run in TF32
    return summed.exp(), (summed - summed.mT).masked_fill(~chunks.reaches, -torch.inf).exp()


def _delta_correction(keys: Tensor, beta: Tensor, between: Tensor) -> Tensor:
    """The matrix that takes each node's value to what it writes, given what its ancestors have written."""
    overlaps = (keys @ keys.mT) * between * beta
    identity = torch.eye(keys.shape[2], dtype=beta.dtype, device=beta.device)
    inverse: Tensor = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    return inverse * beta.mT


def _by_level(levels: list[Level], *tensors: Tensor | None) -> Iterator[tuple[Tensor, Any]]:
    """Yield each level's output, and what `_entry_states` needs of that level."""
    counts = [level.count for level in levels]
    parts = [[None] * len(levels) if each is None else each.split(counts) for each in tensors]
    before: Any = None
    for level, queries, keys, values, scores, from_entry, between, correction in zip(
        levels, *parts, strict=True
    ):
        state = None if before is None else _entry_states(level, *before)
        if state is not None:
            rounded, decay = state.to(values.dtype), from_entry.to(values.dtype)
            if correction is not None:
                values = torch.addcmul(values, keys @ rounded, decay, value=-1)
        written = values if correction is None else correction @ values
        output = scores @ written
        before = state, keys, written, from_entry, between
        yield output if state is None else torch.addcmul(output, queries @ rounded, decay), before


def _entry_states(
    level: Level, state: Tensor | None, keys: Tensor, written: Tensor, from_entry: Tensor, between: Tensor
) -> Tensor:
    """The state at each entry node of this level. The other arguments are of the level before."""

    def of_parents(tensor: Tensor) -> Tensor:
        return tensor if level.parents is None else tensor.index_select(0, level.parents)

    def at_entries(tensor: Tensor) -> Tensor:
        return of_parents(tensor).take_along_dim(level.entries[:, None, None, None], 2)

    added = (of_parents(keys) * at_entries(between).mT.to(keys.dtype)).mT @ of_parents(written)
    return added if state is None else torch.addcmul(added, of_parents(state), at_entries(from_entry))
