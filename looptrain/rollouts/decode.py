"""The decoding loop, which answers a batch of prompts.

It prefills the prompts as a prefix tree, so it needs no padding and caches a shared prefix once. When an
answer ends, a waiting prompt takes its row. A dialogue takes its cache along, and brings it back for its next
turn. Where each step ends in a sync anyway, as on a CPU, answers share a row for as long as they are equal.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain, filterfalse
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.tree import build_tree
from looptrain.data.example import without_targets
from looptrain.kernels.decode_cache import CacheShape, DecodeCache
from looptrain.kernels.graphs import Graphs
from looptrain.kernels.tree_scope import on_device
from looptrain.model.policy import Policy
from looptrain.rollouts.json_schema import masked
from looptrain.rollouts.pauses import Pauses, Turn
from looptrain.rollouts.sampling import Choose, OnToken, Request, Rollout

MAX_PREFILL_TOKENS = 8192  # in one pass, unless a single prompt has more
_MAX_CONTINUED_TOKENS = 2**16  # in the rows of one continuation, whose keys a layer copies
_REWRITTEN_TOKENS = 16  # a template may write the end of a prompt differently once it has its answer
# On other devices, a sync costs less than the tokens wasted on finished rows.
_STEPS_BETWEEN_SYNCS = {"cuda": 16}
_GRAPH_ROWS = 1, 16, 64, 128  # a step is padded to the next of these, or else to all of the cache's rows
_REFILL_SHARE = 0.25  # a prefill holds up every row, so it waits until this share of the rows is free
Row = list[Turn]  # the turns that share a row of the cache, since their tokens are equal so far
Drawn = list[list[list[float]]]  # for each turn and step: the token, and its log-probability


class Decoder:
    """A cache and the CUDA graphs that run on it. They can be reused, even after the weights change."""

    def __init__(self, policy: Policy, shape: CacheShape, use_graphs: bool) -> None:
        self._policy, device = policy, policy.device
        self.cache = DecodeCache(shape, device)
        self.graphs = Graphs(device) if use_graphs else None
        self.max_steps = _STEPS_BETWEEN_SYNCS.get(device.type, 1)
        # For each row: its last token, that token's position, the limit on that position, its noise key, and
        # the offset that its images give to the positions in the rotary embedding.
        self._rows = torch.zeros(5, shape.rows, dtype=torch.long, device=device)
        self._step_number = torch.zeros(1, dtype=torch.long, device=device)
        # Tokens are floats here, so that one copy fetches them and their log-probabilities.
        self._drawn = torch.zeros(shape.rows, max(self.max_steps, 2), 2, device=device)
        self._allowed: Tensor | None = None  # under a schema, each row's bits from `Guide.allowed`

    def run(
        self,
        requests: Sequence[Request],
        rows: int,
        stop_ids: Sequence[int],
        choose: Choose,
        on_token: OnToken = None,
        paused_bytes: int = 0,
    ) -> list[Rollout]:
        """Answer the requests in their order, `rows` at once. Call it in `Policy.call_model`.

        Their dialogues go on for as long as their requests suit this cache. Between turns, those keep
        `paused_bytes` of it in all, and any others are prefilled again.
        """
        waiting, stops = deque(map(Turn, requests)), set(stop_ids)
        answers = [turn.answer for turn in waiting]
        active: list[Row] = []  # in the order of the cache's rows

        def has_ended(turn: Turn) -> bool:
            tokens, log_probs = turn.answer
            return len(tokens) == turn.request.max_tokens or tokens[-1] in stops or math.isnan(log_probs[-1])

        self.cache.begin_prompts(shared_length(requests))
        pauses = Pauses(self.cache, requests, paused_bytes)
        while waiting or active or pauses:
            decoding = sum(map(len, active))
            waiting.extendleft(reversed(pauses.resumed(decoding, len(waiting))))
            if waiting and rows - decoding >= min(len(waiting), rows * _REFILL_SHARE):
                has_past = bool(waiting[0].past)
                advanced = self._in_rows(
                    (_next_to_continue if has_past else _next_to_prefill)(waiting, rows - decoding)
                )
                logits = (self._continue if has_past else self._prefill)(advanced, len(active))
                drawn = self._chosen(logits, advanced, choose)
                active += advanced
            elif active:
                advanced, drawn = active, self._steps(active, choose)
                pauses.steps += len(drawn[0])
            else:
                continue
            for turn, own in zip(chain(*advanced), drawn, strict=True):
                for token, log_prob in own:
                    turn.answer.tokens.append(int(token))
                    turn.answer.log_probs.append(log_prob)
                    if on_token and not math.isnan(log_prob):
                        on_token(int(token))
                    if has_ended(turn):
                        break
            for place, row in enumerate(active):
                pauses.end(list(filter(has_ended, row)), place)
            active = self._rearranged([list(filterfalse(has_ended, row)) for row in active])
        return answers

    @property
    def _shares_rows(self) -> bool:
        return self.max_steps == 1 and not self.graphs

    def _in_rows(self, turns: list[Turn]) -> list[Row]:
        return _grouped(turns, lambda turn: tuple(turn.request.content) if self._shares_rows else id(turn))

    def _rearranged(self, rows: list[Row]) -> list[Row]:
        """Copy a row whose turns have chosen different tokens. Fill each empty row with one of the last."""
        parts = [_grouped(row, lambda turn: turn.answer.tokens[-1]) or [[]] for row in rows]
        placed = [(place, own[0]) for place, own in enumerate(parts)]
        placed += [(place, row) for place, own in enumerate(parts) for row in own[1:]]
        placed = [placed[at] for at in _filling_gaps([bool(row) for _, row in placed])]
        self.cache.move([(place, source) for place, (source, _) in enumerate(placed) if place != source])
        return [row for _, row in placed]

    def _prefill(self, rows: list[Row], first_row: int) -> Tensor:
        """Put the prompts into the cache. Returns each row's logits for the first token of an answer."""
        prompts = [without_targets(row[0].request.prompt, row[0].request.images) for row in rows]
        tree = build_tree(prompts)
        self.cache.begin_prefill(tree.paths, first_row)
        skipped, ends = self.cache.skipped, self.cache.prompt_ends
        tokens, positions = self._on_device([tree.tokens[skipped:], tree.positions[skipped:]])
        with self._policy.showing(prompts, tree.paths, (1, len(tree.tokens)), tree, skipped) as shown:
            assert shown.tree is not None
            for row, offset in zip(rows, shown.offsets, strict=True):
                for turn in row:
                    turn.offset = offset
            self._tree, inputs = shown.tree, {"input_ids": tokens[None], "position_ids": positions[None]}
            wanted = self._on_device(ends - skipped)
            return self._policy.next_logits(inputs | shown.inputs, wanted, self._tree, self.cache)

    def _continue(self, rows: list[Row], first_row: int) -> Tensor:
        """Like `_prefill`, for turns that bring their past. Only what follows it goes through the model."""
        turns = [row[0] for row in rows]
        for place, turn in enumerate(turns, first_row):
            assert turn.past
            self.cache.restore(place, len(turn.past.content), turn.past.tensors)
        for turn in chain(*rows):
            turn.past = None
        added = [turn.request.prompt[turn.cached :] for turn in turns]
        counts = list(map(len, added))
        continuation = self.cache.begin_continuation([turn.cached for turn in turns], counts, first_row)
        offsets = np.repeat([turn.offset for turn in turns], counts)
        tokens, positions = self._on_device([np.concatenate(added), continuation.positions + offsets])
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        return self._policy.next_logits(
            inputs, self._on_device(np.cumsum(counts) - 1), self._tree, self.cache
        )

    def _chosen(self, logits: Tensor, rows: list[Row], choose: Choose) -> Drawn:
        """One token for each turn, from the logits of its row."""
        by_turn = [(at, turn.request.key, turn.position) for at, row in enumerate(rows) for turn in row]
        places, keys, positions = self._on_device(np.transpose(by_turn))
        logits = logits if len(by_turn) == len(rows) else logits[places]
        if rows[0][0].request.guide:
            logits = masked(logits, self._allowed_tokens(rows))
        return torch.stack(choose(logits, keys, positions), 1)[:, None].tolist()

    def _steps(self, active: list[Row], choose: Choose) -> Drawn:
        """Take several steps without a sync. A row that ends meanwhile runs on, and is cut afterwards."""
        rows, shared = len(active), self.cache.shared
        if self.graphs:
            rows = min(size for size in (*_GRAPH_ROWS, self.cache.shape.rows) if size >= rows)
        # A row that only pads a graph keeps these values.
        table = np.tile([0, shared, shared, 0, 0], (self.cache.shape.rows, 1))
        for place, (turn, *_) in enumerate(active):
            prompt, budget, key, *_ = turn.request
            table[place] = turn.answer.tokens[-1], turn.position, len(prompt) + budget - 2, key, turn.offset
        self._rows.copy_(self._on_device(table.T))
        _, positions, limits, *_ = table.T
        if self._shares_rows:
            return self._chosen(self._logits(rows, int(positions.max())), active, choose)
        self._step_number.zero_()
        may_run_on = self.cache.can_rewind or not active[0][0].request.dialogue
        if is_guided := bool(active[0][0].request.guide):  # the host must see each token before the next
            may_run_on, bits = False, self._allowed_tokens(active)
            if self._allowed is None:
                self._allowed = bits.new_full((self.cache.shape.rows, bits.shape[1]), 255)
            self._allowed[: len(active)] = bits
        steps = min(self.max_steps if may_run_on else 1, int((limits - positions).max()) + 1)
        for number in range(steps):
            if self.graphs:
                step = partial(self._step, rows, choose, is_guided, None)
                self.graphs.run((rows, bool(shared), choose, is_guided), step)
            else:
                self._step(rows, choose, is_guided, int(np.minimum(positions + number, limits).max()))
        return self._drawn[: len(active), :steps].tolist()

    def _step(self, rows: int, choose: Choose, is_guided: bool, highest: int | None) -> None:
        """One token for each of the first rows. It reads and writes only tensors that stay in place."""
        tokens, positions, limits, keys, _ = self._rows[:, :rows]
        logits = self._logits(rows, highest)
        if is_guided and self._allowed is not None:
            logits = masked(logits, self._allowed[:rows])
        chosen, log_probs = choose(logits, keys, positions)
        self._drawn[:rows].index_copy_(1, self._step_number, torch.stack([chosen, log_probs], 1)[:, None])
        self._step_number += 1
        tokens.copy_(chosen)
        positions.copy_(torch.minimum(positions + 1, limits))

    def _logits(self, rows: int, highest: int | None) -> Tensor:
        tokens, positions, _, _, offsets = self._rows[:, :rows]
        self.cache.begin_step(positions, highest)
        wanted = torch.arange(rows, device=tokens.device)
        rotated_by = positions + offsets if self._policy.vision else positions
        inputs = {"input_ids": tokens[None], "position_ids": rotated_by[None]}
        return self._policy.next_logits(inputs, wanted, self._tree, self.cache)

    def _allowed_tokens(self, rows: list[Row]) -> Tensor:
        bits = [guide.allowed(turn.answer.tokens) for turn in chain(*rows) if (guide := turn.request.guide)]
        return on_device(np.stack(bits), self._policy.device)

    def _on_device(self, table: Any) -> Tensor:
        return on_device(np.array(table, np.int64, order="C"), self._policy.device)


def shared_length(requests: Sequence[Request]) -> int:
    """How many first tokens the prompts share. Each keeps its last one, whose logits begin its answer."""
    starts = [each.content[: -_REWRITTEN_TOKENS if each.dialogue else -1] for each in requests]
    return len(commonprefix(starts)) if len(requests) > 1 else 0


def _next_to_prefill(waiting: deque[Turn], max_rows: int) -> list[Turn]:
    """Take as many turns from the queue as fit into one prefill."""
    taken, tokens = [waiting.popleft()], 0
    while waiting and len(taken) < max_rows and not waiting[0].past:
        prompt = waiting[0].request.content
        tokens += len(prompt) - len(commonprefix([prompt, taken[-1].request.content]))
        if len(taken[0].request.prompt) + tokens > MAX_PREFILL_TOKENS and tokens:
            break
        taken.append(waiting.popleft())
    return taken


def _next_to_continue(waiting: deque[Turn], max_rows: int) -> list[Turn]:
    """Take as many turns from the queue as fit into one continuation."""
    taken: list[Turn] = []
    tokens = added = 0
    while waiting and len(taken) < max_rows and waiting[0].past:
        length = len(waiting[0].request.prompt)
        tokens, added = tokens + length, added + length - waiting[0].cached
        if taken and (tokens > _MAX_CONTINUED_TOKENS or added > MAX_PREFILL_TOKENS):
            break
        taken.append(waiting.popleft())
    return taken


def _grouped(turns: list[Turn], key: Callable[[Turn], Hashable]) -> list[Row]:
    rows: dict[Hashable, Row] = {}
    for turn in turns:
        rows.setdefault(key(turn), []).append(turn)
    return [*rows.values()]


def _filling_gaps(is_active: list[bool]) -> list[int]:
    """The new order of the active rows. The last ones fill the gaps, so that few have to be moved."""
    count = sum(is_active)
    late = (place for place in range(count, len(is_active)) if is_active[place])
    return [place if is_active[place] else next(late) for place in range(count)]
