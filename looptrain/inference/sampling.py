"""Choosing each row's next token: the likeliest, or a draw that depends on the row's own seed alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looptrain.batching.collators import to_device
from looptrain.errors import InputError

Seed = Sequence[int]
# Takes the logits as [rows, vocabulary], the prompt that each row answers, and how many tokens the answers
# have so far. Gives a token for each row.
Choose = Callable[[Tensor, list[int], int], Tensor]


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. The model's own generation config plays no part."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError("Give a temperature and a top-k of 0 or more, and a top-p above 0 and up to 1.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError("Top-k and top-p do nothing in greedy decoding. Give a temperature above 0 too.")

    def chooser(self, seeds: Sequence[Seed]) -> Choose:
        """`seeds` has one for each prompt. Greedy decoding needs none."""

        def choose(logits: Tensor, rows: list[int], position: int) -> Tensor:
            if not self.temperature:
                return logits.argmax(-1)
            return _draw(self._filtered(logits / self.temperature), [(*seeds[row], position) for row in rows])

        return choose

    def _filtered(self, logits: Tensor) -> Tensor:
        """Rule out all but the `top_k` likeliest, then all but the fewest that hold `top_p` of those."""
        if not self.top_k and self.top_p == 1:
            return logits
        top = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
        probabilities = top.softmax(-1)
        kept = (probabilities.cumsum(-1) - probabilities < self.top_p).sum(-1, keepdim=True)
        return logits.masked_fill(logits < top.gather(1, kept.clamp(min=1) - 1), -math.inf)


GREEDY = Sampling()


def _draw(logits: Tensor, seeds: list[Seed]) -> Tensor:
    """Draw from each row's softmax: the largest logit, once Gumbel noise is added.

    Rounding changes such a draw only in a near tie. Drawing a block of tokens first, and then a token in it,
    takes so little noise that the host can make it, and so it is the same on every device.
    """
    width = math.isqrt(logits.shape[1] - 1) + 1
    blocks = F.pad(logits, (0, width**2 - logits.shape[1]), value=-math.inf).view(-1, width, width)
    drawn = np.stack([np.random.default_rng(seed).gumbel(size=(2, width)) for seed in seeds])
    noise = to_device(torch.from_numpy(drawn).float(), logits.device)
    block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
    return block * width + (blocks.take_along_dim(block[:, None, None], 1)[:, 0] + noise[:, 1]).argmax(-1)
