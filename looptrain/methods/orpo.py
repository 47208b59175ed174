"""ORPO: supervised tuning on the chosen answers, and a penalty where the rejected ones have better odds.

It needs no reference and no supervised stage before it.
"""

from typing import ClassVar

import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from looptrain.batching.plan import Step
from looptrain.methods.loss import weight_of
from looptrain.methods.pairs import Answers, PairMethod
from looptrain.model.policy import Policy


class Orpo(PairMethod):
    class Settings(PairMethod.Settings):
        beta: PositiveFloat = 0.1
        """The weight of the penalty."""

        learning_rate_share: ClassVar[float] = 0.5

    _chosen_tokens_per_pair = 1.0  # the mean over the current step

    def prepare(self, step: Step, policy: Policy) -> Step:
        # The supervised term is a mean over the step's chosen tokens, but the loop divides by its pairs.
        step = super().prepare(step, policy)
        tokens = sum(
            weight_of(pair) * sum(each.targets for each in pair if each.side == "chosen")
            for pair in step.groups
        )
        self._chosen_tokens_per_pair = tokens / step.denominator
        return step

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        supervised = -chosen.log_prob / self._chosen_tokens_per_pair
        penalty = -F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        return supervised + self.settings.beta * penalty


def _log_odds(answers: Answers) -> Tensor:
    """log(p / (1 - p)), where p is the geometric mean of the tokens' probabilities."""
    log_p = answers.mean_log_prob.clamp(max=-1e-7)  # an answer that is certain would have infinite odds
    return log_p - (-log_p.expm1()).log()
