"""SimPO: DPO without a reference. The mean over an answer's tokens takes its place in cancelling length."""

import torch.nn.functional as F
from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.methods.pairs import Answers, PairMethod


class Simpo(PairMethod):
    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.mean_log_prob

    def pair_loss(self, chosen: Answers, rejected: Answers, batch: Batch) -> Tensor:
        return -F.logsigmoid(self.reward(chosen) - self.reward(rejected) - (self.settings.gamma or 0))
