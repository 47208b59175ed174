"""Attention over packed sequences, in fp32: the arithmetic that the flash and efficient kernels share.

States are [tokens, heads, width], and log-sum-exps are [heads, tokens]. What no sequence covers is NaN.
"""

from typing import NamedTuple

import torch

from tests.simulated_gpu.state import require

_TILE = 128  # queries
_BATCH = 2**16  # pairs of a query and a key. Short sequences are padded and computed together.


class Sequence(NamedTuple):
    first: int
    queries: int
    first_key: int
    keys: int


class Mask(NamedTuple):
    """How many keys a query sees on each side of its own. None is all."""

    left: int | None
    right: int | None
    from_the_end: bool  # whether the last query lines up with the last key, or the first with the first


def sequences(starts_q, starts_k, used_k, query, key):
    """With `used_k`, a sequence's keys start at its offset, and the next offset is ignored."""
    offsets = [starts_q, starts_k] + ([] if used_k is None else [used_k])
    require(all(each.dtype == torch.int32 for each in offsets), "offsets and lengths must be int32")
    require(
        all(each.dim() == 1 and each.is_contiguous() for each in offsets),
        "offsets and lengths must be contiguous vectors",
    )
    require(len(starts_q) == len(starts_k) > 1, "queries and keys need one offset more than sequences")
    require(used_k is None or len(used_k) == len(starts_k) - 1, "each sequence needs one length of keys")
    columns = starts_q[:-1], starts_q.diff(), starts_k[:-1], starts_k.diff() if used_k is None else used_k
    found = [Sequence(*each) for each in zip(*(column.tolist() for column in columns), strict=True)]
    require(
        all(
            min(each) >= 0
            and each.first + each.queries <= len(query)
            and each.first_key + each.keys <= len(key)
            for each in found
        ),
        "a sequence lies outside its tensor: the real kernel would read other memory",
    )
    return found


def _tiles(found, mask):
    """Blocks of queries, each with the keys that it may see and the key on its first query's diagonal."""
    for first, queries, first_key, keys in found:
        for start in range(0, queries, _TILE):
            rows, own = min(_TILE, queries - start), start + (keys - queries) * mask.from_the_end
            low = 0 if mask.left is None else max(0, own - mask.left)
            high = keys if mask.right is None else min(keys, own + rows + mask.right)
            if low < high:
                yield rows, high - low, first + start, first_key + low, own - low


def _batches(found, mask):
    """Yields the indices of queries and keys, which of the queries are no padding, and what is hidden."""
    groups, most_q, most_k = [], 0, 0
    for tile in sorted(_tiles(found, mask)):
        most_q, most_k = max(most_q, tile[0]), max(most_k, tile[1])
        if not groups or (len(groups[-1]) + 1) * most_q * most_k > _BATCH:
            groups.append([])
            most_q, most_k = tile[:2]
        groups[-1].append(tile)
    for group in groups:
        queries, keys, first, first_key, own = torch.tensor(group).T[..., None]
        row, column = torch.arange(int(queries.max())), torch.arange(int(keys.max()))
        ahead = column - (row + own)[..., None]
        hidden = (row >= queries)[:, :, None] | (column >= keys)[:, None]
        if mask.left is not None:
            hidden |= ahead < -mask.left
        if mask.right is not None:
            hidden |= ahead > mask.right
        # Padding repeats the tile's last entry, so that nothing outside the sequence is read.
        rows, columns = first + row.minimum(queries - 1), first_key + column.minimum(keys - 1)
        yield rows, columns, ~hidden.all(-1), hidden[:, None, None]


def _grouped(states, index, key_heads):
    """[tiles, key heads, heads for each of them, tokens, width]"""
    return states[index].float().unflatten(2, (key_heads, -1)).permute(0, 2, 3, 1, 4)


def _by_token(grouped):
    return grouped.flatten(1, 2).transpose(1, 2)


def forward(query, key, value, found, mask, scale, without_keys):
    """`without_keys` is the output and the log-sum-exp of a query that sees no key."""
    output = torch.full((*query.shape[:2], value.shape[2]), torch.nan)
    sums, heads = torch.full(query.shape[:2], torch.nan), key.shape[1]
    covered = slice(found[0].first, found[-1].first + found[-1].queries)
    output[covered], sums[covered] = without_keys
    for rows, columns, real, hidden in _batches(found, mask):
        scores = _grouped(query, rows, heads) @ _grouped(key, columns, heads).mT * scale
        totals = scores.masked_fill_(hidden, -torch.inf).logsumexp(-1, keepdim=True)
        mixed = scores.sub_(totals).exp_() @ _grouped(value, columns, heads)
        output[rows[real]], sums[rows[real]] = _by_token(mixed)[real], _by_token(totals)[real][..., 0]
    return output.to(query.dtype), sums.T.contiguous()


def backward(grad, query, key, value, output, sums, found, mask, scale):
    """Like the real kernels, it trusts `output` and `sums`, which may cover more keys than it is given."""
    grads, heads = [torch.full(each.shape, torch.nan) for each in (query, key, value)], key.shape[1]
    grads[0][found[0].first : found[-1].first + found[-1].queries] = 0
    for total in grads[1:]:
        total[found[0].first_key : found[-1].first_key + found[-1].keys] = 0
    for rows, columns, real, hidden in _batches(found, mask):
        queries, upstream, outputs, totals = (
            _grouped(each, rows, heads) for each in (query, grad, output, sums.T[..., None])
        )
        keys, values = (_grouped(each, columns, heads) for each in (key, value))
        shares = (queries @ keys.mT * scale - totals).exp_().masked_fill_(hidden, 0)
        of_scores = shares * (upstream @ values.mT - (upstream * outputs).sum(-1, keepdim=True)) * scale
        grads[0][rows[real]] = _by_token(of_scores @ keys)[real]
        for total, weights, states in (grads[1], of_scores, queries), (grads[2], shares, upstream):
            total.index_add_(0, columns.flatten(), (weights.mT @ states).sum(2).transpose(1, 2).flatten(0, 1))
    return tuple(each.to(query.dtype) for each in grads)


def is_aligned(states, elements):
    """Whether each head of each token starts at a multiple of so many elements."""
    steps = [step for step, size in zip(states.stride()[:-1], states.shape[:-1], strict=True) if size > 1]
    return all(each % elements == 0 for each in (states.storage_offset(), states.shape[-1], *steps))
