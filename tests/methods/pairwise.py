"""A new method in one file: DPO on neighbouring examples, with the base model as the reference."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from looptrain.batching.collators import collate
from looptrain.methods.method import Loss, Method

BETA = 0.1


class Pairwise(Method):
    def prepare(self, step, policy):
        examples = []
        for example in step.examples:
            reference = policy.log_probs(collate([example], policy.packing), adapter=False).sum().item()
            examples.append(replace(example, extras={"reference": reference}))
        pairs = list(zip(examples[::2], examples[1::2], strict=False))
        return replace(step, groups=pairs, denominator=len(pairs))

    def loss(self, policy, batch):
        log_probs = batch.sum_by_example(policy.log_probs(batch))
        references = log_probs.new_tensor([example.extras["reference"] for example in batch.examples])
        chosen, rejected = (log_probs - references).view(-1, 2).unbind(1)
        losses = -F.logsigmoid(BETA * (chosen - rejected))
        return Loss(losses.sum(), {"loss": losses, "accuracy": torch.gt(chosen, rejected).float()})
