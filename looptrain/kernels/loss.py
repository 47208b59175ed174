"""Exact cross-entropy and log-probabilities, a chunk of targets at a time, so that all logits never exist."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from looptrain.kernels.compilation import compiled
from looptrain.kernels.linear import compute_dtype, linear
from looptrain.runtime.torch_settings import random_state, using_random_state

CHUNK = {"cpu": 2**24, "mps": 2**25, "cuda": 2**27}  # the logits that one call of the head computes
_SLICE = {
    "cpu": 2**19,
    "mps": 2**23,
    "cuda": 2**24,
}  # the logits held in fp32 at once; they fit a CPU's cache
_UNDERFLOW = 80  # at a larger loss, the target's probability is too small for fp32


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its head: `cap * tanh(scale * logits / cap)`, or the scale alone."""

    vocabulary: int
    scale: float = 1.0
    cap: float | None = None


def chunked_loss(
    hidden: Tensor,
    head: nn.Module,
    transform: LogitTransform,
    target_ids: Tensor,
    weights: Tensor,
    compile: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum in fp32, each target's loss, and whether each target was the likeliest token.

    The last is found only while gradients are off.
    """
    task = _Task(head, transform, target_ids, compile)
    results: tuple[Tensor, Tensor, Tensor]
    results = _ChunkedLoss.apply(hidden, task, weights, torch.is_grad_enabled(), *_trainable(head))
    return results


def chunked_log_probs(
    hidden: Tensor, head: nn.Module, transform: LogitTransform, target_ids: Tensor, compile: bool = False
) -> Tensor:
    """Each target's log-probability in fp32, with a gradient."""
    task = _Task(head, transform, target_ids, compile)
    log_probs: Tensor = _ChunkedLogProbs.apply(hidden, task, *_trainable(head))
    return log_probs


class _Task(NamedTuple):
    head: nn.Module
    transform: LogitTransform
    target_ids: Tensor
    compile: bool


class _ChunkedLoss(torch.autograd.Function):
    """Each target's weight is known beforehand, so forward takes the gradient while it has the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, task: _Task, weights: Tensor, needs_grad: bool, *trainable: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        losses, correct, ctx.gradients = _sweep(hidden, task, weights if needs_grad else None, trainable)
        ctx.mark_non_differentiable(losses, correct)
        return (losses * weights).sum(), losses, correct

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *grad_trainable = (gradient.mul_(grads[0]) for gradient in ctx.gradients)
        del ctx.gradients
        return grad_hidden, None, None, None, *grad_trainable


class _ChunkedLogProbs(torch.autograd.Function):
    """Each target's weight is known only in backward, which therefore computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, task: _Task, *trainable: Tensor) -> Tensor:
        device = hidden.device.type
        ctx.save_for_backward(hidden)
        ctx.task, ctx.trainable = task, trainable
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.random_state = random_state(hidden.device)  # an adapter on the head may have dropout
        return -_sweep(hidden, task, None, ())[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,) = ctx.saved_tensors
        with torch.autocast(*ctx.autocast), using_random_state(hidden.device, ctx.random_state):
            grad_hidden, *grad_trainable = _sweep(hidden, ctx.task, -grads[0], ctx.trainable)[2]
        return grad_hidden, None, *grad_trainable


def _trainable(head: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in head.parameters() if parameter.requires_grad]


def _sweep(
    hidden: Tensor, task: _Task, weights: Tensor | None, trainable: Sequence[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Run the head over all rows. Returns each target's loss, whether it was the likeliest, and gradients.

    With `weights`, the gradients are those of the weighted sum of the losses, for `hidden` and `trainable`.
    Without them there are no gradients, and the likeliest tokens are found instead.
    """
    head, transform, target_ids, compile = task
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    correct, grad_hidden = torch.zeros_like(losses), torch.empty_like(hidden)
    projection = (_PlainHead if type(head) is nn.Linear else _AnyHead)(
        head, () if weights is None else trainable
    )
    for rows in _even_slices(len(hidden), max(1, CHUNK[hidden.device.type] // transform.vocabulary)):
        logits = projection.logits(hidden[rows], needs_grad=weights is not None)
        if weights is None:
            correct[rows] = logits.max(-1).indices == target_ids[rows]
            losses[rows] = _in_slices(logits, transform, target_ids[rows], None)
        else:
            arguments = logits, transform, target_ids[rows], weights[rows]
            # The compiled kernel holds nothing in fp32, so it needs no slices.
            function = compiled(_cross_entropy, arguments, 1) if compile and len(logits) > 1 else _in_slices
            losses[rows] = function(*arguments)
            grad_hidden[rows] = projection.backward(logits)
            del arguments
        del logits  # before the next chunk's are computed
    return losses, correct, [] if weights is None else [grad_hidden, *projection.gradients]


def _in_slices(
    logits: Tensor, transform: LogitTransform, target_ids: Tensor, weights: Tensor | None
) -> Tensor:
    losses = [
        _cross_entropy(logits[rows], transform, target_ids[rows], None if weights is None else weights[rows])
        for rows in _even_slices(len(logits), max(1, _SLICE[logits.device.type] // logits.shape[1]))
    ]
    return torch.cat(losses)


def _cross_entropy(
    logits: Tensor, transform: LogitTransform, target_ids: Tensor, weights: Tensor | None
) -> Tensor:
    """Each row's loss. Given weights, it overwrites the logits with the gradient of the weighted sum."""
    scores, targets = logits.float(), target_ids[:, None]
    if transform.scale != 1:
        scores = scores * transform.scale
    if transform.cap:
        scores = (scores / transform.cap).tanh_().mul_(transform.cap)
    # The gradient is the softmax, less 1 at the target. `expm1` keeps that exact where the target is likely.
    if torch.compiler.is_compiling():  # written without `scatter`, which the compiler cannot fuse
        log_sum = scores.logsumexp(-1, keepdim=True)
        losses = log_sum - scores.gather(1, targets)
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        gradient = torch.where(is_target, (-losses).expm1(), (scores - log_sum).exp())
    else:
        losses, gradient = _losses_and_probabilities(scores, targets)
        gradient.scatter_(1, targets, (-losses).expm1())
    if weights is not None:
        if transform.cap:
            gradient *= 1 - (scores / transform.cap).square_()
        logits.copy_(gradient.mul_(weights[:, None] * transform.scale))
    return losses[:, 0]


def _losses_and_probabilities(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    # A plain softmax needs half the exponentials. Its check for underflow would stall a GPU.
    if scores.is_cpu:
        probabilities = scores.softmax(-1)
        losses = -probabilities.gather(1, targets).log_()
        if losses.max() < _UNDERFLOW:
            return losses, probabilities
    log_probabilities = scores.log_softmax(-1)
    return -log_probabilities.gather(1, targets), log_probabilities.exp_()


class _AnyHead:
    """Runs a head that PEFT has wrapped through its own forward pass and autograd."""

    def __init__(self, head: Any, trainable: Sequence[Tensor]) -> None:
        self.head, self.trainable = head, trainable
        # Summed in fp32 even where FSDP gives 16-bit weights, which would round after every chunk.
        self.gradients = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in trainable]

    def logits(self, hidden: Tensor, needs_grad: bool) -> Tensor:
        self.hidden = hidden.detach().requires_grad_(needs_grad)
        with torch.set_grad_enabled(needs_grad):
            self.output: Tensor = self.head(self.hidden)
        return self.output.detach()

    def backward(self, grad_logits: Tensor) -> Tensor:
        """Add the last chunk's share to `gradients`, and return the gradient of its hidden states."""
        grad_hidden, *parts = torch.autograd.grad(self.output, [self.hidden, *self.trainable], grad_logits)
        del self.output
        for total, part in zip(self.gradients, parts, strict=True):
            total += part
        return grad_hidden


class _PlainHead(_AnyHead):
    """Runs a linear head by hand, since autograd would allocate a new weight gradient for each chunk."""

    def logits(self, hidden: Tensor, needs_grad: bool) -> Tensor:
        if not hasattr(self, "weight"):
            self.weight = self.head.weight.to(compute_dtype(hidden))
        self.hidden = hidden.to(self.weight.dtype)
        return linear(self.hidden, self.weight, self.head.bias)

    def backward(self, grad_logits: Tensor) -> Tensor:
        for parameter, total in zip(self.trainable, self.gradients, strict=True):
            if parameter is self.head.bias:
                total += grad_logits.sum(0, dtype=total.dtype)
                continue
            for tokens in _even_slices(len(total), _SLICE[total.device.type] * 4 // total.shape[1]):
                total[tokens].add_(grad_logits[:, tokens].T @ self.hidden)
        return linear(grad_logits, self.weight.T)


def _even_slices(count: int, max_size: int) -> list[slice]:
    """As few slices of at most `max_size` as cover `count`, all about equally long."""
    size = -(-count // -(-count // max_size))
    return [slice(start, start + size) for start in range(0, count, size)]
