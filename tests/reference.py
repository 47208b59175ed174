"""The naive way: one example at a time, through the model's own forward pass and its own loss."""

import numpy as np
import torch

from looptrain.data.example import Example


def example(ids, first_target=1):
    return Example(np.array(ids, np.int32), np.arange(len(ids)) >= first_target)


def branching_examples():
    """Shared prefixes, a duplicate, a prefix of another, a stranger, and a gap between targets."""
    draw = np.random.default_rng(0)
    trunk, limb = draw.integers(3, 250, 9).tolist(), draw.integers(3, 250, 5).tolist()
    tails = [draw.integers(3, 250, length).tolist() for length in (7, 3, 11, 14)]
    gap = example(trunk + tails[2], 4)
    gap.is_target[8:13] = False
    whole = trunk + limb + tails[0]
    rows = [(whole, 10), (whole, 10), (trunk + limb + tails[1], 12), (trunk + limb, 2), (tails[3], 5)]
    return [gap, *(example(*row) for row in rows)]


def summed_loss(model, examples, backward=True):
    total = 0.0
    for each in examples:
        ids, labels = (
            torch.tensor(array, device=model.device)[None].long() for array in (each.input_ids, each.labels)
        )
        with torch.set_grad_enabled(backward):
            loss = model(input_ids=ids, labels=labels).loss * each.targets
        if backward:
            loss.backward()
        total += loss.item()
    return total


def log_probs(model, example):
    """Of each target."""
    ids = torch.tensor(example.input_ids, device=model.device).long()
    logits = model(input_ids=ids[None]).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, ids[1:, None])[torch.from_numpy(example.is_target[1:]), 0]


def mean_loss(model, examples):
    return summed_loss(model, examples, backward=False) / sum(each.targets for each in examples)


def take_gradient(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradient = torch.cat(
        [(weight.grad if weight.grad is not None else 0 * weight).flatten() for weight in trained]
    )
    model.zero_grad()
    return gradient.detach()


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def wake_adapter(model):
    """LoRA's B starts at zero, where any path would pass."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.copy_(0.05 * torch.randn(weight.shape, generator=generator))
    return model


def naive_training(model, steps, rate, clip=1.0, optimizers=None):
    """The loss and the gradient's norm at each step, at a constant rate. The default is plain AdamW."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizers, history = optimizers or [torch.optim.AdamW(trained, rate, weight_decay=0)], []
    for examples in steps:
        targets = sum(each.targets for each in examples)
        loss = summed_loss(model, examples) / targets
        for weight in trained:
            weight.grad /= targets
        history.append((loss, torch.nn.utils.clip_grad_norm_(trained, clip).item()))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return history


def plain_attention(query, key, value, scale, left=None, softcap=None, sinks=None):
    """[heads, tokens, width]. The last query lines up with the last key, and sees `left` keys before it."""
    key, value = (each.repeat_interleave(len(query) // len(each), 0) for each in (key, value))
    scores, count = query @ key.mT * scale, key.shape[1]
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.arange(count - query.shape[1], count)[:, None] - torch.arange(count)
    hidden = (distance < 0) | (distance > (count if left is None else left))
    scores = scores.masked_fill(hidden.to(scores.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, query.shape[1], 1)], -1)
    return scores.softmax(-1)[..., :count] @ value
