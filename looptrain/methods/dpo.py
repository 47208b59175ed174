"""DPO and IPO: make the chosen answer gain on the rejected one, each measured against the starting model.

Dividing by the reference's probability cancels whatever made one answer likelier to begin with, such as
being short. A larger beta is content with a smaller gain, and so keeps the model nearer its start.
"""

import torch.nn.functional as F
from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.methods.pairs import Answers, PairMethod


class Dpo(PairMethod):
    """Logistic regression on the difference of the rewards. It is ln 2 before any training."""

    uses_reference = True

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.log_ratio

    def pair_loss(self, chosen: Answers, rejected: Answers, batch: Batch) -> Tensor:
        return -F.logsigmoid(self.reward(chosen) - self.reward(rejected))


class Ipo(Dpo):
    """DPO gains from an ever wider margin. IPO aims at a fixed one for each token, and so overfits less."""

    def pair_loss(self, chosen: Answers, rejected: Answers, batch: Batch) -> Tensor:
        margin = chosen.log_ratio / chosen.tokens - rejected.log_ratio / rejected.tokens
        return (margin - 1 / (2 * self.beta)) ** 2
