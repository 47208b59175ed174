"""Each method's loss on a step, one example at a time, through the model's own forward pass."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from looptrain.batching.plan import by_rows
from tests.methods.cases import EPSILON, RATE
from tests.reference import example, log_probs, take_gradient
from tests.runs import curve, final_weights


def assert_same_training(folder, model, step_losses):
    """Train `model` on each loss in turn, and compare the losses, gradients and weights with the run's."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    before = {name: weight.detach().clone() for name, weight in trained.items()}
    optimizer, losses, norms = torch.optim.AdamW(trained.values(), RATE, eps=EPSILON, weight_decay=0), [], []
    for loss in step_losses:
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        norms.append(take_gradient(model).norm().item())
    assert curve(folder) == pytest.approx(losses, rel=1e-4, abs=1e-6)
    assert curve(folder, "train/grad_norm") == pytest.approx(norms, rel=1e-4)
    stored = final_weights(folder)
    ours = torch.cat([(stored[name.replace(".default", "")] - before[name]).flatten() for name in trained])
    right = torch.cat([(weight.detach() - before[name]).flatten() for name, weight in trained.items()])
    assert (ours - right).norm() < 1e-3 * right.norm()


def pair_loss(name, model, reference, examples):
    beta, gamma = 2.0 if name == "simpo" else 0.1, 1.0

    def summed(scorer, side):
        return torch.cat([log_probs(scorer, each) for each in side]).sum()

    pairs = [
        [[each for each in row if each.side == side] for side in ("chosen", "rejected")]
        for row in by_rows(examples)
    ]
    own = torch.stack([torch.stack([summed(model, side) for side in pair]) for pair in pairs])
    start = torch.tensor([[summed(reference, side).item() for side in pair] for pair in pairs])
    tokens = torch.tensor([[sum(each.targets for each in side) for side in pair] for pair in pairs])

    def lead(values):
        return values[:, 0] - values[:, 1]

    if name == "dpo":
        return -F.logsigmoid(beta * lead(own - start)).mean()
    if name == "ipo":
        return (lead((own - start) / tokens) - 1 / (2 * beta)).square().mean()
    if name == "simpo":
        return -F.logsigmoid(beta * lead(own / tokens) - gamma).mean()
    odds = F.logsigmoid(lead((own / tokens).exp().logit())).mean()
    return -own[:, 0].sum() / tokens[:, 0].sum() - beta * odds


def kto_loss(model, reference, examples, beta=0.1, weights=None):
    """Each prompt's other answer is that of the row before it in the step."""

    def ratio(each):
        return log_probs(model, each).sum() - log_probs(reference, each).sum().detach()

    mismatched = [
        example(
            np.r_[own.input_ids[: own.first_target], other.input_ids[other.first_target :]],
            own.first_target,
        )
        for own, other in zip(examples, [examples[-1], *examples[:-1]], strict=True)
    ]
    baseline = torch.stack(list(map(ratio, mismatched))).mean().clamp(min=0).detach()
    signs = torch.tensor([1 if each.side == "chosen" else -1 for each in examples])
    losses = 1 - (beta * signs * (torch.stack(list(map(ratio, examples))) - baseline)).sigmoid()
    return losses.mean() if weights is None else (weights * losses).sum() / weights.sum()


def predictions(model, each, temperature=1.0, width=None):
    logits = model(input_ids=torch.tensor(each.input_ids)[None].long()).logits[0, :-1, :width]
    return (logits[torch.from_numpy(each.is_target[1:])] / temperature).log_softmax(-1)


def distill_loss(model, teacher, examples, divergence="forward_kl", temperature=1.0):
    width = min(each.config.vocab_size for each in (model, teacher))
    ours, theirs = (
        torch.cat([predictions(one, each, temperature, width) for each in examples])
        for one in (model, teacher)
    )

    def kl(first, second):
        return F.kl_div(second, first, log_target=True, reduction="batchmean")

    theirs, mixture = theirs.detach(), ((ours.exp() + theirs.detach().exp()) / 2).log()
    if divergence == "jensen_shannon":
        return (kl(ours, mixture) + kl(theirs, mixture)) / 2
    return kl(theirs, ours) if divergence == "forward_kl" else kl(ours, theirs)


def grpo_loss(
    model,
    reference,
    samples,
    rewards,
    group_size,
    beta=0.0,
    temperature=1.0,
    weighting="advantage",
    weights=None,
):
    def chosen(one, each):
        ids = torch.tensor(each.input_ids[each.is_target]).long()
        return predictions(one, each, temperature).gather(1, ids[:, None])[:, 0]

    groups = torch.tensor(rewards).view(-1, group_size)
    if weighting == "rejection":
        is_best = (groups == groups.amax(1, keepdim=True)) & (groups.std(1, keepdim=True) > 0)
        kept = [each for each, best in zip(samples, is_best.flatten(), strict=True) if best]
        return -torch.cat([chosen(model, each) for each in kept]).mean()
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    losses = []
    for each, advantage in zip(samples, advantages.flatten(), strict=True):
        own, start = chosen(model, each), chosen(reference, each).detach()
        ratio = (own - own.detach()).exp()
        losses.append(ratio * (beta * ((start - own).exp() - (start - own) - 1) - advantage))
    if weights is None:
        return torch.cat(losses).mean()
    of_tokens = weights.repeat_interleave(group_size).repeat_interleave(torch.tensor(list(map(len, losses))))
    return (of_tokens * torch.cat(losses)).sum() / of_tokens.sum()
