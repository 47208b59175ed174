"""DPO and IPO: make the chosen answer gain on the rejected one, each measured against the starting model.

Dividing by the reference's probability cancels whatever made one answer likelier to begin with, such as
being short.
"""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from looptrain.methods.pairs import Answers, PairMethod


class Dpo(PairMethod):
    """Logistic regression on the difference of the rewards. It is ln 2 before any training."""

    class Settings(PairMethod.Settings):
        cost_per_token: ClassVar[float] = 1.4

    uses_reference = True

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return -F.logsigmoid(self.reward(chosen) - self.reward(rejected))


class Ipo(Dpo):
    """DPO rewards an ever wider margin. IPO aims at a fixed margin per token, and so overfits less."""

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        margin = chosen.log_ratio / chosen.tokens - rejected.log_ratio / rejected.tokens
        return (margin - 1 / (2 * self.settings.beta)) ** 2
