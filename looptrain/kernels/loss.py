"""The exact cross-entropy of the targets, a chunk at a time, so that all the logits never exist at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from looptrain.kernels.compilation import compiled
from looptrain.kernels.linear import compute_dtype, linear

# In logits. A chunk is one call of the head; a slice of it is held in fp32, within a CPU's cache.
CHUNK = {"cpu": 2**24, "mps": 2**25, "cuda": 2**27}
_SLICE = {"cpu": 2**19, "mps": 2**23, "cuda": 2**24}
_UNDERFLOW = 80  # a loss whose probability is near the least that fp32 holds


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
    """The weighted fp32 sum; each target's loss; and, without gradients, whether it was the best guess."""
    trainable = [parameter for parameter in head.parameters() if parameter.requires_grad]
    learn = torch.is_grad_enabled()
    results: tuple[Tensor, Tensor, Tensor]
    results = _ChunkedLoss.apply(hidden, head, transform, target_ids, weights, learn, compile, *trainable)
    return results


class _ChunkedLoss(torch.autograd.Function):
    """The loss is the graph's last node, so each chunk's gradient is taken while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: nn.Module,
        transform: LogitTransform,
        target_ids: Tensor,
        weights: Tensor,
        learn: bool,
        compile: bool,
        *trainable: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        losses, correct = torch.empty_like(weights), torch.zeros_like(weights)
        grad_hidden = torch.empty_like(hidden)
        projection = (_PlainHead if type(head) is nn.Linear else _AnyHead)(head, trainable if learn else ())
        chunk_rows = max(1, CHUNK[hidden.device.type] // transform.vocabulary)
        for rows in _even_slices(len(hidden), chunk_rows):
            logits = projection.logits(hidden[rows], learn)
            if not learn:
                correct[rows] = logits.max(-1).indices == target_ids[rows]
            arguments = logits, transform, target_ids[rows], weights[rows] if learn else None
            if compile and learn and len(logits) > 1:  # fused, it holds nothing in fp32 and needs no slices
                losses[rows] = compiled(_cross_entropy, arguments, varying=1)(*arguments)
            else:
                losses[rows] = _in_slices(*arguments)
            del arguments
            if learn:
                grad_hidden[rows] = projection.backward(logits)
            del logits
        ctx.gradients = [grad_hidden, *projection.gradients]
        ctx.mark_non_differentiable(losses, correct)
        return (losses * weights).sum(), losses, correct

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *grad_trainable = (gradient.mul_(grads[0]) for gradient in ctx.gradients)
        del ctx.gradients
        return grad_hidden, None, None, None, None, None, None, *grad_trainable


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
    if torch.compiler.is_compiling():  # a gather and a scatter would not fuse with the rest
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
    if scores.is_cpu:  # this takes each exponential once, not twice; a GPU would have to wait for the test
        probabilities = scores.softmax(-1)
        losses = -probabilities.gather(1, targets).log_()
        if losses.max() < _UNDERFLOW:
            return losses, probabilities
    log_probabilities = scores.log_softmax(-1)
    return -log_probabilities.gather(1, targets), log_probabilities.exp_()


class _AnyHead:
    """A head that PEFT has wrapped, through its own forward pass and autograd."""

    def __init__(self, head: Any, trainable: tuple[Tensor, ...]) -> None:
        self.head, self.trainable = head, trainable
        # In fp32 even under FSDP, where the weights come in 16 bits, or each chunk's sum would be rounded.
        self.gradients = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in trainable]

    def logits(self, hidden: Tensor, learn: bool) -> Tensor:
        self.hidden = hidden.detach().requires_grad_(learn)
        with torch.set_grad_enabled(learn):
            self.output: Tensor = self.head(self.hidden)
        return self.output.detach()

    def backward(self, grad_logits: Tensor) -> Tensor:
        grad_hidden, *parts = torch.autograd.grad(self.output, [self.hidden, *self.trainable], grad_logits)
        del self.output
        for total, part in zip(self.gradients, parts, strict=True):
            total += part
        return grad_hidden


class _PlainHead(_AnyHead):
    """A linear head. Autograd would make a whole new weight gradient for each chunk; this adds in place."""

    def logits(self, hidden: Tensor, learn: bool) -> Tensor:
        if not hasattr(self, "weight"):
            self.weight = self.head.weight.to(compute_dtype(hidden))
        self.hidden = hidden.to(self.weight.dtype)
        return linear(self.hidden, self.weight, self.head.bias)

    def backward(self, grad_logits: Tensor) -> Tensor:
        for parameter, total in zip(self.trainable, self.gradients, strict=True):
            if parameter is self.head.bias:
                total += grad_logits.sum(0, dtype=total.dtype)
                continue
            for words in _even_slices(len(total), _SLICE[total.device.type] * 4 // total.shape[1]):
                total[words].add_(grad_logits[:, words].T @ self.hidden)
        return linear(grad_logits, self.weight.T)


def _even_slices(count: int, most: int) -> list[slice]:
    size = -(-count // -(-count // most))
    return [slice(start, start + size) for start in range(0, count, size)]
