"""The fast way to answer a batch: read the prompts as one prefix tree, then grow each unfinished answer."""

from collections.abc import Sequence

import numpy as np

from looptrain.batching.tree import tree_of_sequences
from looptrain.inference.sampling import Choose
from looptrain.kernels.decode_cache import DecodeCache
from looptrain.kernels.tree_scope import as_tensor
from looptrain.model.policy import Policy


def decode(
    policy: Policy, prompts: Sequence[list[int]], rooms: Sequence[int], stop_ids: list[int], choose: Choose
) -> list[list[int]]:
    """Each answer ends with a stop token, or has as many tokens as its room. Call it in `call_model`."""
    tree = tree_of_sequences([np.array(prompt, np.int32) for prompt in prompts])
    cache, shape = DecodeCache(tree.paths, max(rooms), policy.device), as_tensor(tree)
    answers: list[list[int]] = [[] for _ in prompts]
    rows = list(range(len(prompts)))  # the prompts whose answers go on, in the cache's order
    logits = policy.next_logits(tree.tokens, tree.positions, cache.prompt_ends, shape, cache)
    while True:
        tokens = choose(logits, rows, len(answers[rows[0]])).tolist()
        for row, token in zip(rows, tokens, strict=True):
            answers[row].append(token)
        goes_on = [answers[row][-1] not in stop_ids and len(answers[row]) < rooms[row] for row in rows]
        if not any(goes_on):
            return answers
        order = _filling_gaps(goes_on)
        cache.next_pass(order)
        rows = [rows[place] for place in order]
        last_tokens = np.array([answers[row][-1] for row in rows])
        positions = np.array([len(prompts[row]) + len(answers[row]) - 1 for row in rows])
        logits = policy.next_logits(last_tokens, positions, np.arange(len(rows)), shape, cache)


def _filling_gaps(goes_on: list[bool]) -> list[int]:
    """The places of the rows that go on. The last ones fill the gaps, so that few rows have to be moved."""
    count = sum(goes_on)
    late = (place for place in range(count, len(goes_on)) if goes_on[place])
    return [place if goes_on[place] else next(late) for place in range(count)]
