"""SimPO: DPO without a reference model. It compares the answers' mean log-probability per token."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from looptrain.methods.pairs import Answers, PairMethod


class Simpo(PairMethod):
    class Settings(PairMethod.Settings):
        beta: PositiveFloat = 2.0
        """Scales the rewards."""
        gamma: NonNegativeFloat = 1.0
        """The margin by which the chosen answer should win."""

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return -F.logsigmoid(self.reward(chosen) - self.reward(rejected) - self.settings.gamma)
