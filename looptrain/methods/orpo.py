"""ORPO: supervised tuning on the chosen answers, and a penalty where the rejected ones have better odds.

It needs no reference and no supervised stage before it.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Step
from looptrain.methods.pairs import Answers, PairMethod
from looptrain.model.policy import Policy


class Orpo(PairMethod):
    def prepare(self, step: Step, policy: Policy) -> Step:
        # The supervised term is a mean over the step's chosen tokens, but the loop divides by its pairs.
        step = super().prepare(step, policy)
        tokens = sum(example.targets for example in step.examples if example.side == "chosen")
        extras = {"tokens_a_pair": tokens / step.denominator}
        return replace(step, groups=[[replace(each, extras=extras) for each in pair] for pair in step.groups])

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.mean_log_prob

    def pair_loss(self, chosen: Answers, rejected: Answers, batch: Batch) -> Tensor:
        supervised = -chosen.log_prob / batch.examples[0].extras["tokens_a_pair"]
        penalty: Tensor = -F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        return supervised + self.beta * penalty


def _log_odds(answers: Answers) -> Tensor:
    """log(p / (1 - p)), where p is the geometric mean of the tokens' probabilities."""
    log_p = answers.mean_log_prob.clamp(max=-1e-7)  # an answer that is certain would have infinite odds
    return log_p - (-log_p.expm1()).log()
