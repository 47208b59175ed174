"""The decoding loop: read prompts as a prefix tree, grow their answers, and refill the rows that end."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.batching.tree import tree_of_sequences
from looptrain.kernels.decode_cache import CacheShape, DecodeCache
from looptrain.kernels.graphs import Graphs
from looptrain.kernels.tree_scope import as_tensor
from looptrain.model.policy import Policy
from looptrain.rollouts.sampling import Answer, Choose, Request

MAX_READ_TOKENS = 8192  # in one pass, unless a single prompt has more
_STEPS_BETWEEN_WAITS = {"cuda": 16}  # elsewhere a wait costs less than the tokens that an ended row would get
_GRAPH_ROWS = 1, 16, 64, 128  # a step is padded to the next of these, or else to all of the cache's rows
_REFILL_SHARE = 0.25  # a read holds up every row, so it waits until this share of them is free
Drawn = list[list[list[float]]]  # for each row and step: the token, and its log-probability


class Decoder:
    """A cache, and the graphs that run on it. They serve any number of calls, while the weights change."""

    def __init__(self, policy: Policy, shape: CacheShape, use_graphs: bool) -> None:
        self._policy, device = policy, policy.device
        self.cache = DecodeCache(shape, device)
        self.graphs = Graphs(device) if use_graphs else None
        self.max_steps = _STEPS_BETWEEN_WAITS.get(device.type, 1)
        # For each row: its last token, that token's position, the limit on that position, and its noise key.
        self._rows = torch.zeros(4, shape.rows, dtype=torch.long, device=device)
        self._step_number = torch.zeros(1, dtype=torch.long, device=device)
        # Tokens are floats here, so that one copy fetches them and their log-probabilities.
        self._drawn = torch.zeros(shape.rows, max(self.max_steps, 2), 2, device=device)

    def run(
        self,
        requests: Sequence[Request],
        rows: int,
        stop_ids: Sequence[int],
        choose: Choose,
        on_token: Callable[[int], None] | None = None,
    ) -> list[Answer]:
        """Answer the requests in their order, `rows` at once. Call it in `Policy.call_model`."""
        answers, stops = [Answer([], []) for _ in requests], set(stop_ids)
        waiting = deque(zip(requests, answers, strict=True))
        active: list[tuple[Request, Answer]] = []  # in the order of the cache's rows

        def has_ended(request: Request, answer: Answer) -> bool:
            tokens, log_probs = answer
            return len(tokens) == request.room or tokens[-1] in stops or math.isnan(log_probs[-1])

        self.cache.begin_prompts(shared_length(requests))
        while waiting or active:
            free = rows - len(active)
            if waiting and free >= min(len(waiting), rows * _REFILL_SHARE):
                grown = _next_to_read(waiting, free)
                drawn = self._read([request for request, _ in grown], len(active), choose)
                active += grown
            else:
                grown, drawn = active, self._steps(active, choose)
            for (request, answer), of_row in zip(grown, drawn, strict=True):
                for token, log_prob in of_row:
                    answer.tokens.append(int(token))
                    answer.log_probs.append(log_prob)
                    if on_token and not math.isnan(log_prob):
                        on_token(int(token))
                    if has_ended(request, answer):
                        break
            order = _filling_gaps([not has_ended(*each) for each in active])
            self.cache.move([(place, row) for place, row in enumerate(order) if place != row])
            active = [active[row] for row in order]
        return answers

    def _read(self, requests: list[Request], first_row: int, choose: Choose) -> Drawn:
        """Put the prompts into the cache, and choose the first token of each answer."""
        tree = tree_of_sequences([np.array(each.prompt, np.int32) for each in requests])
        self.cache.begin_read(tree.paths, first_row)
        self._tree, skipped, ends = as_tensor(tree), self.cache.skipped, self.cache.prompt_ends
        tokens, positions = self._on_device([tree.tokens[skipped:], tree.positions[skipped:]])
        of_rows = [ends - skipped, [each.key for each in requests], tree.positions[ends]]
        wanted, keys, last_positions = self._on_device(of_rows)
        logits = self._policy.next_logits(tokens, positions, wanted, self._tree, self.cache)
        return torch.stack(choose(logits, keys, last_positions), 1)[:, None].tolist()

    def _steps(self, active: list[tuple[Request, Answer]], choose: Choose) -> Drawn:
        """Take several steps without waiting for the device. A row that ends meanwhile runs on, unheeded."""
        rows, shared = len(active), self.cache.shared
        if self.graphs:
            rows = min(size for size in (*_GRAPH_ROWS, self.cache.shape.rows) if size >= rows)
        table = np.tile([0, shared, shared, 0], (self.cache.shape.rows, 1))  # as the padding rows have it
        for row, ((prompt, room, key), answer) in enumerate(active):
            table[row] = answer.tokens[-1], len(prompt) + len(answer.tokens) - 1, len(prompt) + room - 2, key
        self._rows.copy_(self._on_device(table.T))
        self._step_number.zero_()
        _, positions, limits, _ = table.T
        steps = min(self.max_steps, int((limits - positions).max()) + 1)
        for number in range(steps):
            if self.graphs:
                self.graphs.run((rows, bool(shared), choose), partial(self._step, rows, choose, None))
            else:
                self._step(rows, choose, int(np.minimum(positions + number, limits).max()))
        return self._drawn[: len(active), :steps].tolist()

    def _step(self, rows: int, choose: Choose, highest: int | None) -> None:
        """One token for each of the first rows. It reads and writes only tensors that stay in place."""
        tokens, positions, limits, keys = self._rows[:, :rows]
        self.cache.begin_step(positions, highest)
        wanted = torch.arange(rows, device=tokens.device)
        logits = self._policy.next_logits(tokens, positions, wanted, self._tree, self.cache)
        chosen, log_probs = choose(logits, keys, positions)
        self._drawn[:rows].index_copy_(1, self._step_number, torch.stack([chosen, log_probs], 1)[:, None])
        self._step_number += 1
        tokens.copy_(chosen)
        positions.copy_(torch.minimum(positions + 1, limits))

    def _on_device(self, table: Any) -> Tensor:
        return to_device(torch.from_numpy(np.array(table, np.int64, order="C")), self._policy.device)


def shared_length(requests: Sequence[Request]) -> int:
    """How many first tokens the prompts share. Each keeps its last one, whose logits begin its answer."""
    return len(commonprefix([each.prompt[:-1] for each in requests])) if len(requests) > 1 else 0


def _next_to_read(waiting: deque[tuple[Request, Answer]], most: int) -> list[tuple[Request, Answer]]:
    """Take as many from the queue as one pass may read."""
    taken, tokens = [waiting.popleft()], 0
    while waiting and len(taken) < most:
        prompt = waiting[0][0].prompt
        tokens += len(prompt) - len(commonprefix([prompt, taken[-1][0].prompt]))
        if len(taken[0][0].prompt) + tokens > MAX_READ_TOKENS and tokens:
            break
        taken.append(waiting.popleft())
    return taken


def _filling_gaps(goes_on: list[bool]) -> list[int]:
    """The places of the rows that go on. The last ones fill the gaps, so that few rows have to be moved."""
    count = sum(goes_on)
    late = (place for place in range(count, len(goes_on)) if goes_on[place])
    return [place if goes_on[place] else next(late) for place in range(count)]
