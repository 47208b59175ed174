"""Dialogues that are between two turns: what they keep of the cache, and when they go on.

A model's arithmetic rounds differently in another batch. So that a run repeats bit for bit, tokens decide
when a dialogue rejoins the batch, and the clock does not. Only one that is slow is left behind.
"""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any, NamedTuple

from torch import Tensor

from looptrain.kernels.decode_cache import DecodeCache
from looptrain.rollouts.sampling import Dialogue, Request, Rollout

_PAUSED_STEPS = 8  # the others decode at least this long meanwhile, which hides a quick tool's time
_SLOW_SECONDS = 0.5


class Past(NamedTuple):
    """A copy of a cache row."""

    content: list[int]  # its tokens, as `Request.content` has them
    tensors: list[Tensor]
    bytes: int


@dataclass
class Turn:
    """A request, while it is being answered."""

    request: Request
    past: Past | None = None
    cached: int = 0  # how many of the prompt's tokens the past has
    offset: int = 0  # what its images add to the positions in the rotary embedding
    answer: Rollout = field(default_factory=lambda: Rollout([], []))

    @property
    def position(self) -> int:
        """That of its last token."""
        return len(self.request.prompt) + len(self.answer.tokens) - 1


class _Pause(NamedTuple):
    dialogue: Dialogue
    work: Future[Any]
    step: int
    is_slow_from: float
    past: Past | None
    offset: int


class Pauses:
    """The paused dialogues of one batch of requests."""

    def __init__(self, cache: DecodeCache, requests: Sequence[Request], max_bytes: int) -> None:
        self._cache, self._max_bytes, self._prefix = cache, max_bytes, requests[0].content[: cache.shared]
        self._shortest = min(len(each.prompt) for each in requests)
        self._longest = max(len(each.prompt) + each.max_tokens for each in requests)
        self._pauses: list[_Pause] = []
        self.steps = 0  # the decode steps so far

    def __bool__(self) -> bool:
        return bool(self._pauses)

    def end(self, turns: Sequence[Turn], row: int) -> None:
        """Give the answers that have ended in this row of the cache to their dialogues, if they have any."""
        past = None
        for turn in turns:
            request, tokens = turn.request, turn.answer.tokens
            if not (request.dialogue and (work := request.dialogue.add(turn.answer))):
                continue
            # A row that runs on at its limit overwrites its last token, so that one is not kept.
            if len(tokens) < request.max_tokens and not past and self._bytes < self._max_bytes:
                content = request.content + tokens[:-1]
                tensors = self._cache.copy_of(row, len(content))
                past = Past(content, tensors, sum(each.nbytes for each in tensors))
            is_slow_from = time.monotonic() + _SLOW_SECONDS
            self._pauses.append(_Pause(request.dialogue, work, self.steps, is_slow_from, past, turn.offset))

    @property
    def _bytes(self) -> int:
        return sum({id(each.past): each.past.bytes for each in self._pauses if each.past}.values())

    def resumed(self, active: int, waiting: int) -> list[Turn]:
        """The turns that go on now, beside `active` that are decoding and `waiting` that have no row yet."""
        is_idle = not (active or waiting)
        due = [each for each in self._pauses if is_idle or self.steps - each.step >= _PAUSED_STEPS]
        if len(due) < active:  # reading their results holds the others up
            return []
        for each in due:
            wait([each.work], max(each.is_slow_from - time.monotonic(), 0))
        if is_idle:
            wait([each.work for each in due], return_when=FIRST_COMPLETED)
        ready = {each.work: each for each in due if each.work.done()}
        self._pauses = [each for each in self._pauses if each.work not in ready]
        turns = [turn for each in ready.values() if (turn := self._next_turn(each))]
        return sorted(turns, key=lambda turn: not turn.past)

    def _next_turn(self, pause: _Pause) -> Turn | None:
        """None if the dialogue has ended, or must go on in another batch."""
        if not (request := pause.dialogue.next_request()):
            return None
        content, past = request.content, pause.past
        is_within = self._shortest <= len(content) <= self._longest - request.max_tokens
        if not is_within or content[: len(self._prefix)] != self._prefix:
            return None
        cached = len(commonprefix([past.content, content[:-1]])) if past else 0
        if not past or any(each.end > cached for each in request.images):
            return Turn(request)
        if cached < len(past.content) and not self._cache.can_rewind:
            return Turn(request)
        return Turn(request, past, cached, pause.offset)
