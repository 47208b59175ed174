"""Choosing each row's next token: the likeliest, or a draw that depends on its seed and position alone."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looptrain.data.example import PlacedImages, content_ids
from looptrain.errors import InputError
from looptrain.rollouts.json_schema import Guide

Seed = Sequence[int]
# Takes the logits as [rows, vocabulary], and each row's noise key and the position of its last token. Gives
# each row's next token, and its log-probability. It runs inside a CUDA graph, so it must stay on the device.
Choose = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
OnToken = Callable[[int], None] | None  # gets each token as it is chosen, for streaming
# SplitMix64's constants, as the signed integers that a tensor holds.
_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = (
    each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_UNIFORM_BITS = 23  # with half a step added, fp32 still holds them exactly


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int  # in the answer
    key: int = 0  # seeds the sampling noise
    images: PlacedImages = ()
    dialogue: "Dialogue | None" = None  # takes the answer, and may then ask for another
    guide: Guide | None = (
        None  # keeps the answer to a schema; either all requests of a call have one, or none
    )

    @property
    def content(self) -> list[int]:
        """The prompt as `content_ids` gives it, for finding what prompts share."""
        return content_ids(self.prompt, self.images).tolist() if self.images else self.prompt


class Rollout(NamedTuple):
    tokens: list[int]  # with the stop token, if it reached one
    log_probs: list[float]  # of each token under the sampling settings; NaN where the logits were not finite


class Dialogue(Protocol):
    """Requests that each follow from the answer before. The sampler keeps the cache from one to the next."""

    @property
    def answers(self) -> Sequence[Rollout]:
        """Those that it has been given."""

    def next_request(self) -> Request | None:
        """The request that is not answered yet, or None at the end. It waits for what `add` has begun."""

    def add(self, answer: Rollout) -> Future[Any] | None:
        """Take the answer. Returns what the next request has to wait for, or None if there will be none."""


def noise_key(seed: Seed) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)[0])


@dataclass(frozen=True)
class Sampling:
    """The settings that choose each next token. The model's own generation config plays no part."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError("Give a temperature and a top-k of 0 or more, and a top-p above 0 and up to 1.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError("Top-k and top-p do nothing in greedy decoding. Give a temperature above 0 too.")

    def __call__(self, logits: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Choose a block of tokens, then a token in it. That needs far less noise than one flat draw.

        A draw is the largest score once Gumbel noise is added, so rounding changes it only in a near tie.
        """
        if self.temperature:
            logits = self._filtered(logits if self.temperature == 1 else logits / self.temperature)
        width = math.isqrt(logits.shape[1] - 1) + 1
        blocks = F.pad(logits, (0, width**2 - logits.shape[1]), value=-math.inf).view(-1, width, width)
        block_scores = blocks.logsumexp(-1) if self.temperature else blocks.amax(-1)
        noise = gumbel_noise(keys, positions, 2 * width).chunk(2, 1) if self.temperature else (0, 0)
        block = (block_scores + noise[0]).argmax(-1, keepdim=True)
        inside = blocks.take_along_dim(block[..., None], 1)[:, 0]
        place = (inside + noise[1]).argmax(-1, keepdim=True)
        total = block_scores.logsumexp(-1) if self.temperature else block_scores.amax(-1)
        return (block * width + place)[:, 0], inside.gather(1, place)[:, 0] - total

    def _filtered(self, logits: Tensor) -> Tensor:
        """Keep the `top_k` likeliest tokens, and of those the fewest whose probability reaches `top_p`."""
        if not self.top_k and self.top_p == 1:
            return logits
        top = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
        probabilities = top.softmax(-1)
        kept = (probabilities.cumsum(-1) - probabilities < self.top_p).sum(-1, keepdim=True)
        return logits.masked_fill(logits < top.gather(1, kept.clamp(min=1) - 1), -math.inf)


GREEDY = Sampling()


def gumbel_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """Noise as [rows, count], from a hash. It needs no generator in a graph, and is equal on all devices."""
    numbers = positions[:, None] * count + torch.arange(count, device=keys.device)
    bits = keys[:, None] + numbers * _INCREMENT
    bits = (bits ^ _top_bits(bits, 34)) * _FIRST_FACTOR
    bits = (bits ^ _top_bits(bits, 37)) * _SECOND_FACTOR
    uniform = (_top_bits(bits, _UNIFORM_BITS).float() + 0.5) / 2**_UNIFORM_BITS
    return -(-uniform.log()).log()


def _top_bits(integers: Tensor, count: int) -> Tensor:
    return (integers >> (64 - count)) & (2**count - 1)  # the mask removes the copies of the sign
