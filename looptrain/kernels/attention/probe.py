"""Checks an attention kernel against the textbook formula, on rows longer than its blocks and window."""

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import Tree, build_tree
from looptrain.data.example import Example
from looptrain.kernels.attention.blocks import BLOCK_QUERIES
from looptrain.kernels.attention.tree_attention import AttentionKind, tree_attention
from looptrain.kernels.tree_scope import as_tensor

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.03}  # relative error
_EXTRA_TOKENS = 333  # beyond the block or window: two tiles of 128, and part of a third
_BRANCHES = 37, 1, 5  # lengths of the branches on one long prefix; three need several flash calls
# Only this many of a row's last queries are compared, which keeps the formula's memory linear.
_CHECKED_QUERIES = 48
_KEY_HEADS = 2


def kernel_fault(kind: AttentionKind, longest: int, device: torch.device, dtype: torch.dtype) -> str | None:
    """How the kernel differs from the formula, or None. A window is tested only if below `longest` tokens."""
    limit = max(BLOCK_QUERIES[device.type], kind.window if kind.window < longest else 0)
    # With a window, trees with shared prefixes bypass the efficient kernel, so unshared rows are tried too.
    sharing = [True, False] if kind.kernel == "efficient" and kind.window else [True]
    trees = (_forked_tree(limit + _EXTRA_TOKENS, share) for share in sharing)
    return next(filter(None, (_fault_on(tree, kind, device, dtype) for tree in trees)), None)


def _fault_on(tree: Tree, kind: AttentionKind, device: torch.device, dtype: torch.dtype) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def drawn(heads: int, width: int) -> Tensor:
        return torch.randn(len(tree.tokens), heads, width, generator=generator).to(device, dtype)

    heads = _KEY_HEADS * min(kind.group, 4)
    states = [drawn(heads, kind.width), drawn(_KEY_HEADS, kind.width), drawn(_KEY_HEADS, kind.value_width)]
    if kind.has_sinks:  # large enough to get a clear share of the softmax in a row of hundreds of tokens
        states.append((5 + torch.randn(heads, generator=generator)).to(device, dtype))
    states = [each.requires_grad_() for each in states]
    exact = [each.detach().float().cpu().requires_grad_() for each in states]
    expected = torch.cat(
        [_by_formula(kind, *(each[path] for each in exact[:3]), *exact[3:]) for path in tree.paths]
    )
    settings = kind.kernel, kind.window, kind.width**-0.5, 0.0, kind.softcap
    sinks = states[3] if kind.has_sinks else None
    output = tree_attention(*states[:3], as_tensor(tree), None, *settings, sinks)[0]
    checked_nodes = np.concatenate([path[-_CHECKED_QUERIES:] for path in tree.paths])
    found = output[torch.from_numpy(checked_nodes)].float().cpu()
    direction = torch.randn(expected.shape, generator=generator)
    gradients = [each.float().cpu() for each in torch.autograd.grad(found, states, direction)]
    wanted_gradients = torch.autograd.grad(expected, exact, direction)

    pairs = zip([found.detach(), *gradients], [expected.detach(), *wanted_gradients], strict=True)
    errors = [(given - wanted).norm() / wanted.norm().clamp(min=0.1) for given, wanted in pairs]
    error = float(torch.stack(errors).max())
    where = f"on rows of {len(tree.paths[0])} tokens, the {kind.kernel} kernel"
    if not np.isfinite(error):
        return f"{where} gave NaN or infinity"
    if error > _TOLERANCE[dtype]:
        return f"{where} differed from plain attention by {error:.1%}"
    # A window that is off by one token hardly changes the numbers, but it changes which gradients are zero.
    if not torch.equal(gradients[2].flatten(1).any(1), wanted_gradients[2].flatten(1).any(1)):
        return f"{where} attended to other tokens than plain attention does"
    return None


def _forked_tree(trunk: int, share: bool) -> Tree:
    """A prefix of `trunk` tokens with several branches, and one row that shares nothing."""
    rows = [[0] * trunk + [number] * length for number, length in enumerate(_BRANCHES, 1)] + [[9] * 150]
    examples = [Example(np.array([*row, 0], np.int32), np.arange(len(row) + 1) > 0) for row in rows]
    return build_tree(examples, share)


def _by_formula(
    kind: AttentionKind, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """The last outputs of one row. States are [tokens, heads, width]."""
    key, value = (each.repeat_interleave(query.shape[1] // _KEY_HEADS, 1) for each in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query[-_CHECKED_QUERIES:], key) * kind.width**-0.5
    if kind.softcap:
        scores = kind.softcap * torch.tanh(scores / kind.softcap)
    positions = torch.arange(len(key))
    distance = positions[-_CHECKED_QUERIES:, None] - positions
    hidden = (distance < 0) | (distance >= (kind.window or len(key)))
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], -1)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., : len(key)], value)
